"""A run loses nothing to a kill, a signal, a full disk or a second job."""

import json
import resource
import signal
import threading
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import specdec
from specdec.heads.io import find_head
from specdec.train import pipeline
from specdec.train.data import generate
from specdec.train.fit import checkpoint, step
from specdec.train.guards import lock_folder
from specdec.train.objectives.unrolled import UnrolledObjective
from tests.processes import launch, signal_at
from tests.tiny import PROMPTS, save_target, write_jsonl
from tests.train.runs import command, count_calls, metrics, report, run, shard_bytes, weights

pytestmark = pytest.mark.usefixtures("undrawn_charts")
STEP = "specdec.train.fit.step", "TrainStep.step"
REHEARSED = 2
"""Steps of the throwaway head, at the start of a run that has no checkpoint."""


@pytest.mark.parametrize(
    ("source", "kind", "kill", "shards", "steps"),
    [
        ("store", "eagle3", ("specdec.train.data.corpus", "Corpus.save", 1), 3, 6),
        ("store", "eagle3", ("specdec.train.data.store", "RowFormat.encode", 8), 2, 6),
        ("store", "mtp", ("specdec.train.data.generate", "write_samples", 3), 1, 6),
        ("store", "eagle3", (*STEP, REHEARSED + 6), 0, 2),
        ("online", "peagle", (*STEP, REHEARSED + 4), 0, 4),
        ("store", "dspark", (*STEP, REHEARSED + 4), 0, 4),
        ("auto", "mtp", ("specdec.train.fit.checkpoint", "write_tensors", 3), 0, 2),
        ("auto", "eagle3", ("specdec.train.final_eval", "FinalEvaluation.run", 1), 0, 0),
    ],
)
@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(recipe, monkeypatch, source, kind, kill, shards, steps):
    keys = {"data__features": source, "head__kind": kind, "train__checkpoint_steps": 2}
    keys |= {"train__loss_vocab": 80, "train__long_context": 400} if kind == "peagle" else {}
    whole = run(recipe, "whole", **keys)
    assert launch(recipe.parent, command(recipe, **keys), hooks=[partial(signal_at, *kill)])[0] == [-signal.SIGKILL]
    answered, stepped = (
        count_calls(monkeypatch, generate, "write_samples"),
        count_calls(monkeypatch, step.TrainStep, "step"),
    )
    resumed = run(recipe, **keys)
    torch.testing.assert_close(weights(resumed), weights(whole), atol=0, rtol=0)
    assert (len(answered), sum(lr > 0 for *_, lr in stepped)) == (shards, steps), "only unsaved work is done again"
    assert report(resumed)["training"]["resumed_from_step"] == (6 - steps) % 6
    assert [line.get("loss") for line in metrics(resumed)] == [line.get("loss") for line in metrics(whole)]
    assert not list(resumed.rglob("*.partial"))


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_saves_the_step_in_hand(recipe, number, status):
    statuses, (output,) = launch(
        recipe.parent, command(recipe), hooks=[partial(signal_at, *STEP, REHEARSED + 3, number)]
    )
    assert statuses == [status]
    assert "Saved at step 3" in output
    assert report(run(recipe))["training"]["resumed_from_step"] == 3
    torch.testing.assert_close(weights(recipe.parent / "run"), weights(run(recipe, "whole")), atol=0, rtol=0)


def test_checkpoints_follow_the_clock_too(recipe, monkeypatch):
    saves = count_calls(monkeypatch, checkpoint, "write_tensors")
    run(recipe, train__checkpoint_minutes=1e-9)
    assert len(saves) == 6


def fill_the_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def test_a_full_disk_leaves_the_last_checkpoint_and_head_usable(recipe):
    folder, longer = run(recipe), {"train__max_steps": 9, "train__checkpoint_steps": 1}
    before = weights(folder), (folder / "state" / "state.safetensors").read_bytes()
    statuses, (output,) = launch(recipe.parent, command(recipe, **longer), hooks=[fill_the_disk])
    assert statuses == [2]
    assert "state.safetensors could not be written" in output
    assert "free space" in output
    assert (folder / "state" / "state.safetensors").read_bytes() == before[1]
    torch.testing.assert_close(weights(folder), before[0], atol=0, rtol=0)
    assert report(run(recipe, **longer))["training"]["resumed_from_step"] == 6


def test_a_second_job_on_one_folder_is_refused(recipe):
    with lock_folder(recipe.parent / "run"):
        statuses, (output,) = launch(recipe.parent, command(recipe))
    assert statuses == [2]
    assert "Another job is using" in output
    assert not (recipe.parent / "run" / "samples").exists()


def test_a_finished_run_is_kept_and_more_steps_continue_it(recipe, monkeypatch):
    before, calls = weights(run(recipe)), count_calls(monkeypatch, step.TrainStep, "step")
    torch.testing.assert_close(weights(run(recipe)), before, atol=0, rtol=0)
    assert not calls
    training = report(run(recipe, train__max_steps=9))["training"]
    assert (training["steps"], training["resumed_from_step"], len(calls)) == (9, 6, 3)


@pytest.mark.parametrize("prompts", [{}, {"data__prompts": "self"}])
def test_more_data_continues_a_run_with_its_answers_split_and_vocabulary(recipe, prompts):
    keys = {"train__max_steps": None, "train__epochs": 2, "head__kind": "peagle", "head__layers": 1} | prompts
    folder = run(recipe, data__limit=6, **keys)
    first, shards, before = report(folder)["training"], shard_bytes(folder), weights(folder)
    split, mask = (
        pipeline.Corpus(folder).held_out(),
        (folder / "head" / "config.json").read_text().split("mask_token_id")[1][:8],
    )
    second = report(run(recipe, data__limit=12, **keys))["training"]
    assert shard_bytes(folder)[: len(shards)] == shards
    assert second["steps"] > second["resumed_from_step"] == first["steps"]
    assert (first["answers"], second["answers"]) == (5, 10)
    assert pipeline.Corpus(folder).held_out()[:6].tolist() == split.tolist()
    assert torch.equal(weights(folder)["d2t"], before["d2t"])
    assert f"mask_token_id{mask}" in (folder / "head" / "config.json").read_text()
    with pytest.raises(specdec.SpecdecError, match=r"data\.limit"):
        run(recipe, data__limit=6, **keys)


@pytest.mark.parametrize("kind", ["eagle3", "peagle"])
def test_a_run_takes_another_vocabulary_and_keeps_what_it_has_learnt(recipe, kind):
    keys = {"head__kind": kind, "head__layers": 1, "data__validation": 0}
    folder = run(recipe, data__limit=6, train__max_steps=12, head__draft_vocab=16, **keys)
    before, mask = weights(folder), find_head(folder / "head").config.mask_token_id
    run(recipe, data__limit=12, train__max_steps=13, head__draft_vocab=64, **keys)
    after, found = weights(folder), find_head(folder / "head")
    assert (report(folder)["training"]["resumed_from_step"], found.config.mask_token_id) == (12, mask)
    rows = load_file(f"{found.config.specdec.target}/model.safetensors")["lm_head.weight"]
    assert torch.equal(after["lm_head.weight"], rows[after["d2t"] + torch.arange(64)])
    assert (after["fc.weight"] - before["fc.weight"]).norm() < 0.02 * before["fc.weight"].norm()
    run(recipe, data__limit=12, train__max_steps=14, head__draft_vocab=64, **keys)
    assert torch.equal(weights(folder)["d2t"], after["d2t"])


@pytest.mark.parametrize("keys", [{"head__train_output": True}, {"head__kind": "dspark", "head__layers": 1}])
def test_a_vocabulary_that_has_trained_weights_stays(recipe, keys):
    run(recipe, train__max_steps=1, head__draft_vocab=16, **keys)
    with pytest.raises(specdec.SpecdecError, match=r"head\.draft_vocab was 16"):
        run(recipe, train__max_steps=2, head__draft_vocab=64, **keys)


def test_a_time_budget_ends_the_answers_until_it_is_raised_or_steps_switch_it_off(recipe):
    keys = {"data__features": "store", "train__max_steps": None, "train__epochs": 1}
    for _ in range(2):
        assert len(shard_bytes(run(recipe, data__max_minutes=1e-9, **keys))) == 1
    assert report(run(recipe, data__max_minutes=10, **keys))["training"]["answers"] == 10
    assert len(shard_bytes(run(recipe, "steps", "sample", data__max_minutes=1e-9))) == 3


def test_a_resumed_run_keeps_the_type_that_it_began_in(recipe, monkeypatch):
    monkeypatch.setattr("specdec.support.hardware.has_native_bfloat16", lambda device: False)
    run(recipe, stage="sample", target__dtype="auto")
    monkeypatch.setattr("specdec.support.hardware.has_native_bfloat16", lambda device: True)
    assert report(run(recipe, target__dtype="auto"))["environment"]["dtype"] == "float32"


def test_changed_settings_prompts_or_weights_never_reuse_old_work(recipe, target_folder):
    folder = run(recipe, data__features="store")
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    templated = save_target("llama", recipe.parent / "templated")
    (templated / "chat_template.jinja").write_text("{{ messages[0].content }}")
    changes = [
        ("data.temperature", 0.3),
        ("data.store_dtype", "fp8"),
        ("train.lr", 0.5),
        ("head.taps", [1, 2]),
        ("data.prompts", write_jsonl(recipe.parent / "other.jsonl", [{"prompt": p} for p in ["new", *PROMPTS]])),
        ("target.model", str(save_target("llama", recipe.parent / "other", seed=1))),
        ("target.model", str(templated)),
    ]
    for key, value in changes:
        with pytest.raises(specdec.SpecdecError, match=f"other settings: {key}"):
            run(recipe, data__features="store", **{key: value})
    assert {path: path.read_bytes() for path in before} == before


def test_a_loss_that_is_not_finite_leaves_the_checkpoint_alone(recipe, monkeypatch):
    path = run(recipe) / "state" / "state.safetensors"
    before, forward = path.read_bytes(), UnrolledObjective.forward
    monkeypatch.setattr(UnrolledObjective, "forward", lambda *args: {"x": sum(forward(*args).values()) * torch.nan})
    with pytest.raises(specdec.SpecdecError, match="no longer finite"):
        run(recipe, train__max_steps=7)
    assert path.read_bytes() == before


def test_wandb_gets_the_metrics_and_resumes_as_the_same_run(recipe, monkeypatch):
    wandb = pytest.importorskip("wandb")
    logged = count_calls(monkeypatch, wandb, "init")
    log = wandb.Run.log
    monkeypatch.setattr(
        wandb.Run, "log", lambda self, data, step: (logged.append((self.id, step, data)), log(self, data, step))
    )
    run(recipe, train__wandb="heads")
    folder = run(recipe, train__wandb="heads", train__max_steps=8)
    wandb.teardown()
    logged = [entry for entry in logged if entry]
    assert [{"step": step, **data} for _, step, data in logged] == metrics(folder)
    assert len({identity for identity, _, _ in logged}) == 1
    assert json.loads((folder / "run.json").read_text())["dtype"] == "float32"
    assert list(folder.glob("wandb/offline-run-*/*.wandb"))


def test_the_loaders_thread_leaves_a_steps_cast_weights_alone(recipe, monkeypatch):
    threads = []
    monkeypatch.setattr("torch.clear_autocast_cache", lambda: threads.append(threading.current_thread()))
    run(recipe, data__features="store")
    assert set(threads) == {threading.current_thread()}
