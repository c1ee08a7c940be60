"""`train_head` and `DraftHeadCallback`: the head is for the weights in memory, and the caller notices nothing else."""

import logging
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState, PartialState
from transformers import Trainer, TrainerCallback, TrainingArguments

import specdec
from specdec.heads.io import find_head
from specdec.target.describe import describe_target
from specdec.train import api, worker
from tests.processes import free_port
from tests.target.test_snapshot import CPU, lora, model_state, perturbed, random_state
from tests.tiny import PROMPTS, random_prompts, run_python, stock_model, tokenizer, write_jsonl

QUICK = {"data.max_new_tokens": 8, "data.limit": 12, "train.max_steps": 3, "eval.limit": 1, "eval.max_new_tokens": 4}
QUICK |= {"head.init": "random", "target.device": "cpu"}


def process_state():
    logger = logging.getLogger("specdec")
    return {
        "random": random_state(),
        "torch": (torch.is_grad_enabled(), torch.get_num_threads(), torch.distributed.is_initialized()),
        "signals": (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)),
        "logging": (logger.level, list(logger.handlers), list(logging.root.handlers)),
        "accelerate": (dict(PartialState._shared_state), dict(AcceleratorState._shared_state)),
        "environment": dict(os.environ),
    }


class Watch(TrainerCallback):
    def on_train_end(self, args, state, control, model, processing_class, **_):
        self.seen = model_state(model, processing_class), process_state()


def make_trainer(model, folder, callbacks, text=tokenizer, **arguments):
    rows = [{"input_ids": ids, "labels": ids} for ids in random_prompts([8] * 4)]
    arguments = {"max_steps": 2, "learning_rate": 1e-2, "save_strategy": "no", "disable_tqdm": True} | arguments
    return Trainer(
        model,
        TrainingArguments(str(folder / "tuned"), use_cpu=True, report_to=[], **arguments),
        train_dataset=rows,
        eval_dataset=rows,
        data_collator=collate,
        processing_class=text(),
        callbacks=callbacks,
    )


def collate(rows):
    return {key: torch.tensor([row[key] for row in rows]) for key in rows[0]}


@pytest.fixture
def jobs(monkeypatch):
    """Stands in for the child process: it records each job, and begins a run in its folder."""
    received = []

    def begin_run(job):
        received.append(job)
        output = Path(job.overrides["output"])
        (output / "run.json").write_text('{"format": "specdec-run"}')
        (output / "head").mkdir(exist_ok=True)

    monkeypatch.setattr(api, "run_in_child", begin_run)
    return received


def test_the_callback_leaves_a_head_for_the_best_model_and_changes_nothing(target_folder, tmp_path, caplog):
    caplog.set_level(logging.INFO, "specdec")
    prompts = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    callback = specdec.DraftHeadCallback(output=tmp_path / "draft", minutes=1, prompts=prompts, overrides=QUICK)
    before, after = Watch(), Watch()
    # The higher loss counts as better, so the best model is not the last.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    steps = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1, "eval_steps": 1}
    trainer = make_trainer(stock_model(target_folder()), tmp_path, [before, callback, after], **best, **steps)
    trainer.train()
    assert (callback.error, after.seen) == (None, before.seen)
    assert callback.report.training["steps"] == 3
    assert "The head is in" in caplog.text

    provenance = find_head(tmp_path / "draft" / "head").config.specdec
    trainer.evaluate()
    trainer.save_model()
    folders = [tmp_path / "tuned" / name for name in ("", "checkpoint-1", "checkpoint-2")] + [target_folder()]
    assert [provenance.has_same_target(describe_target(folder)) for folder in folders] == [True, True, False, False]
    assert specdec.load(drafter=tmp_path / "draft" / "head", **CPU).generate("Hi", max_new_tokens=2).token_ids


@pytest.mark.parametrize("failure", [RuntimeError("broken"), KeyboardInterrupt()])
def test_a_failed_head_lets_the_fine_tune_be_saved(target_folder, tmp_path, monkeypatch, caplog, failure):
    def fail(job):
        raise failure

    monkeypatch.setattr(api, "run_in_child", fail)
    callback = specdec.DraftHeadCallback(tmp_path / "draft")
    trainer = make_trainer(lora(stock_model(target_folder())), tmp_path, [callback])
    trainer.train()
    trainer.save_model()
    assert (callback.error, callback.report) == (failure, None)
    assert f"give {tmp_path / 'draft' / 'target'} to `specdec train`" in caplog.text


def test_a_second_training_keeps_the_first_run_and_can_start_from_its_head(target_folder, tmp_path, jobs, monkeypatch):
    monkeypatch.setattr(api, "find_head", lambda *_: None)
    folder = tmp_path / "draft"
    callback = specdec.DraftHeadCallback(folder, overrides={"head.init": folder / "head"})
    trainer = make_trainer(stock_model(target_folder()), tmp_path, [callback])
    trainer.train()
    first = describe_target(folder / "target").identity
    trainer.train()
    assert describe_target(folder / "earlier/run-1/target").identity == first
    assert describe_target(folder / "target").identity != first
    assert jobs[1].overrides["head.init"] == str(folder / "earlier/run-1/head")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"minutes": 0}, "minutes is 0"),
        ({"minutes": "5"}, "minutes is '5'"),
        ({"output": None}, "needs `output`"),
        ({"overrides": {"train.lrr": 1}}, "Did you mean `train.lr`"),
        ({"overrides": ["train.lr"]}, "takes a dictionary"),
        ({"overrides": {"target": {"model": "x"}}}, "named twice"),
        ({"prompts": "a", "overrides": {"data.prompts": "b"}}, "Give one"),
    ],
)
def test_wrong_arguments_are_refused_at_construction(arguments, message):
    with pytest.raises(specdec.SpecdecError, match=message):
        specdec.DraftHeadCallback(**{"output": "draft"} | arguments)


@pytest.mark.parametrize(
    ("arguments", "text", "message"),
    [
        ({}, lambda: None, "processing_class"),
        ({"prompts": "missing.jsonl"}, tokenizer, "missing.jsonl"),
        ({"overrides": {"head.init": "./missing"}}, tokenizer, "missing"),
        ({"overrides": {"target.adapter": "x"}}, tokenizer, "is for a named target"),
        ({"output": "taken"}, tokenizer, "has a target of its own"),
        ({"output": "taken/target/file/below"}, tokenizer, "cannot be written"),
        ({"output": "tuned/draft"}, tokenizer, "would push"),
    ],
)
def test_other_mistakes_are_refused_before_the_first_step(
    target_folder, tmp_path, monkeypatch, arguments, text, message
):
    monkeypatch.chdir(tmp_path)
    Path("taken/target").mkdir(parents=True)
    Path("taken/target/file").touch()
    callback = specdec.DraftHeadCallback(**{"output": "draft"} | arguments)
    trainer = make_trainer(stock_model(target_folder()), tmp_path, [callback], text)
    trainer.args.push_to_hub = True  # Set this late, it makes no request.
    with pytest.raises(specdec.SpecdecError, match=message):
        trainer.train()
    assert (trainer.state.global_step, Path("draft").exists()) == (0, False)


def test_the_same_weights_resume_their_run_and_others_never_take_it(target_folder, tmp_path, monkeypatch, jobs):
    monkeypatch.chdir(tmp_path)
    model = lora(stock_model(target_folder()), lora_bias=True)
    specdec.train_head(model, tokenizer=tokenizer())
    specdec.train_head(model, tokenizer=tokenizer())
    specdec.train_head(perturbed(model), tokenizer=tokenizer())
    first, again, other = (job.overrides["output"] for job in jobs)
    assert first == again != other
    identity = describe_target(jobs[0].model).identity
    with pytest.raises(specdec.SpecdecError, match="other weights"):
        specdec.train_head(model, tokenizer=tokenizer(), output=first)
    assert (describe_target(jobs[0].model).identity, list(tmp_path.rglob(".target*"))) == (identity, [])


def test_a_child_that_is_killed_is_an_error_and_leaves_no_snapshot(target_folder, tmp_path, monkeypatch):
    (killed := tmp_path / "python").write_text("#!/bin/sh\nkill -9 $$\n")
    killed.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(killed))
    with pytest.raises(specdec.SpecdecError, match="status -9"):
        specdec.train_head(stock_model(target_folder()), tokenizer=tokenizer(), output=tmp_path / "run")
    assert list((tmp_path / "run").iterdir()) == []


@pytest.mark.slow
def test_train_head_works_off_the_main_thread_and_without_gradients(target_folder, tmp_path):
    model, text = lora(stock_model(target_folder())), tokenizer()
    before = model_state(model, text), process_state()
    train = torch.no_grad()(specdec.train_head)
    with ThreadPoolExecutor() as pool:
        report = pool.submit(train, model, tokenizer=text, minutes=1, output=tmp_path, overrides=QUICK).result()
    assert (model_state(model, text), process_state()) == before
    assert (report.training["steps"], report.target) == (3, str(tmp_path / "target"))


@pytest.mark.slow
def test_an_interrupt_stops_the_child_at_a_checkpoint(target_folder, tmp_path, monkeypatch):
    relay, calls = worker._relay, []

    def interrupted(lines):
        calls.append(lines)
        if len(calls) > 1:
            return relay(lines)
        while not ((path := tmp_path / "metrics.jsonl").exists() and path.stat().st_size):
            assert next(lines)
        raise KeyboardInterrupt

    monkeypatch.setattr(worker, "_relay", interrupted)
    with pytest.raises(KeyboardInterrupt):
        specdec.train_head(target_folder(), output=tmp_path, overrides=QUICK | {"train.max_steps": 3000})
    assert (any((tmp_path / "state").iterdir()), (tmp_path / "report.json").exists()) == (True, False)


def fine_tune_on_this_rank(target, folder):
    callback, before, after = specdec.DraftHeadCallback(folder / "draft", 1, overrides=QUICK), Watch(), Watch()
    # The Trainer's own group would time out while the head trains.
    trainer = make_trainer(stock_model(target), folder, [before, callback, after], ddp_backend="gloo", ddp_timeout=8)
    trainer.train()
    assert (trainer.args.world_size, callback.error, after.seen) == (2, None, before.seen)
    assert (folder / "draft" / "report.json").exists()
    trainer.evaluate()
    assert specdec.load(trainer.model_wrapped, tokenizer=tokenizer(), **CPU).generate("Hi", max_new_tokens=1).token_ids


@pytest.mark.slow
def test_two_processes_get_one_head_and_keep_their_process_group(target_folder, tmp_path):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    run_python(*launch, f"--master-port={free_port()}", "-m", __name__, target_folder(), tmp_path)


if __name__ == "__main__":
    fine_tune_on_this_rank(*map(Path, sys.argv[1:]))
