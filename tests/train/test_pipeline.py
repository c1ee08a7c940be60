import json
import shutil
from itertools import product

import pytest
import torch
from safetensors.torch import load_file

import specdec
from specdec.train import features, loop, sample
from specdec.train.objectives.unrolled import UnrolledObjective
from specdec.train.recipe_io import load_recipe, packaged_recipes
from specdec.train.shards import read_samples
from tests.heads.test_mtp import ship_mtp
from tests.tiny import KINDS, PROMPTS, run_python, save_target, stock_model, write_jsonl

CLASSES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "meta-llama/Llama-3.1-8B-Instruct": "llama",
    "Qwen/Qwen3-8B": "qwen3",
    "Qwen/Qwen3.6-27B": "qwen3_5_text",
    "openai/gpt-oss-20b": "gpt_oss",
}


def run(recipe, output="run", stage=None, **keys):
    overrides = {key.replace("__", "."): value for key, value in keys.items()}
    specdec.run_recipe(recipe, overrides | {"output": recipe.parent / output}, stage)
    return recipe.parent / output


def weights(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "head" / "model.safetensors").items()}


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def report(folder):
    return json.loads((folder / "report.json").read_text())


def interrupt(monkeypatch, owner, name, call):
    """Make the `call`-th call of a function end the run. Returns the list that counts its calls."""
    original, calls = getattr(owner, name), []

    def counted(*args, **kwargs):
        calls.append(name)
        if len(calls) == call:
            raise KeyboardInterrupt
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, counted)
    return calls


@pytest.mark.parametrize(("name", "kind"), [*product(packaged_recipes(), [None]), *product(["quickstart"], KINDS[1:])])
def test_each_packaged_recipe_runs_on_a_tiny_model_of_its_class(cli, name, kind, target_folder, tmp_path):
    family = CLASSES[load_recipe(name).target.model]
    keys = {"target.model": target_folder(family), "target.device": "cpu", "output": tmp_path / "run"}
    if family == "qwen3_5_text":
        keys["target.model"] = tmp_path / "target"
        ship_mtp(family, tmp_path / "target")
    if kind:
        keys["head.kind"] = kind
    keys |= {"data.limit": 6, "data.max_new_tokens": 8, "train.max_steps": 2, "eval.limit": 2, "eval.max_new_tokens": 4}
    if name != "quickstart":
        keys["data.prompts"] = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    status, output, _ = cli("train", name, *(f"--{key}={value}" for key, value in keys.items()))
    assert status == 0
    assert f"accept length  {report(tmp_path / 'run')['results'][0]['accept_length']:.2f}" in output
    assert "than plain decoding" in output
    assert report(tmp_path / "run")["training"]["steps"] == 2


def test_samples_are_the_served_prompt_and_the_targets_own_answer(recipe, target_folder):
    folder = run(recipe, stage="sample", data__temperature=0, data__chat_options={"enable_thinking": False})
    model, chat = stock_model(target_folder()), specdec.load(target_folder()).chat
    texts = set()
    for item in (item for path in sorted(folder.glob("samples/0*")) for item in read_samples(path)):
        prompt = item.tokens[~item.loss_mask].long()[None]
        assert model.generate(prompt, max_new_tokens=12, do_sample=False)[0].tolist() == item.tokens.tolist()
        texts.add(chat.tokenizer.decode(prompt[0]))
    assert texts == {f"<s><turn>user\n{prompt}<end><turn>assistant\n[brief]" for prompt in PROMPTS}


def test_long_and_repeated_prompts_are_skipped_and_counted(recipe):
    write_jsonl(recipe.parent / "prompts.jsonl", [{"prompt": text} for text in ("a", "b", "a", "c" * 50)])
    folder = run(recipe, stage="sample", data__max_length=40)
    skipped = json.loads((folder / "samples" / "manifest.json").read_text())["skipped"]
    assert skipped == {"repeated": 1, "longer than 40 tokens": 1}
    assert len(read_samples(folder / "samples" / "00000.safetensors")) == 2


def test_answers_are_batched_by_tokens(recipe, monkeypatch):
    stream, cached = sample.Decoder.stream, []

    def spy(self, prompts, settings, taps):
        cached.append(min(settings.batch_size, len(prompts)) * (max(map(len, prompts)) + settings.max_new_tokens))
        return stream(self, prompts, settings, taps)

    monkeypatch.setattr(sample.Decoder, "stream", spy)
    run(recipe, stage="sample", data__batch_tokens=160)
    assert 100 < max(cached) <= 160


@pytest.mark.parametrize(("source", "kind"), [("store", "eagle3"), ("online", "peagle"), ("memory", "mtp")])
@pytest.mark.parametrize(
    ("owner", "name", "call", "calls_in_all", "resumed_from"),
    [(sample, "write_samples", 2, 4, 0), (loop.Trainer, "step", 6, 8, 4)],
)
def test_an_interrupted_run_resumes_to_the_same_weights(
    recipe, monkeypatch, source, kind, owner, name, call, calls_in_all, resumed_from
):
    keys = {"data__features": source, "head__kind": kind, "train__checkpoint_steps": 2}
    whole = run(recipe, "whole", **keys)
    calls = interrupt(monkeypatch, owner, name, call)
    with pytest.raises(KeyboardInterrupt):
        run(recipe, **keys)
    resumed = run(recipe, **keys)
    torch.testing.assert_close(weights(resumed), weights(whole), atol=0, rtol=0)
    assert len(calls) == calls_in_all, "only the unsaved work was done again"
    assert report(resumed)["training"]["resumed_from_step"] == resumed_from
    assert [line.get("loss") for line in metrics(resumed)] == [line.get("loss") for line in metrics(whole)]


def test_a_finished_run_is_kept_and_a_larger_budget_continues_it(recipe, monkeypatch):
    before, calls = weights(run(recipe)), interrupt(monkeypatch, loop.Trainer, "step", None)
    torch.testing.assert_close(weights(run(recipe)), before, atol=0, rtol=0)
    assert not calls
    training = report(run(recipe, train__max_steps=9))["training"]
    assert (training["steps"], training["resumed_from_step"], len(calls)) == (9, 6, 3)


def test_every_source_of_states_and_any_accumulation_trains_alike(recipe):
    settings = [{"data__features": source} for source in ("online", "memory", "store")] + [{"train__pack_rows": 10}]
    losses = [[line["loss"] for line in metrics(run(recipe, str(i), **keys))[:6]] for i, keys in enumerate(settings)]
    assert all(other == pytest.approx(losses[0], rel=2e-3) for other in losses[1:])
    assert not (recipe.parent / "1" / "features").exists()


def test_stages_run_alone_and_collect_restores_lost_states(recipe):
    with pytest.raises(specdec.SpecdecError, match="--stage sample first"):
        run(recipe, stage="fit")
    folder = run(recipe, stage="sample", data__features="store")
    kept = load_file(shutil.move(folder / "features" / "00001.safetensors", folder / "kept"))
    run(recipe, stage="collect", data__features="store")
    torch.testing.assert_close(load_file(folder / "features" / "00001.safetensors"), kept, atol=1e-3, rtol=2e-2)
    assert not run(recipe, stage="fit", data__features="store").joinpath("report.json").exists()
    assert report(run(recipe, stage="eval"))["training"]["steps"] == 6


def test_a_store_larger_than_the_disk_is_refused_before_any_answer(recipe, monkeypatch):
    monkeypatch.setattr(features.shutil, "disk_usage", lambda path: type("Usage", (), {"free": 1000}))
    with pytest.raises(specdec.SpecdecError, match=r"set data\.features to online"):
        run(recipe, data__features="store")
    assert not list(recipe.parent.glob("run/samples/0*"))


def test_changed_settings_prompts_or_weights_never_reuse_old_work(recipe):
    folder = run(recipe)
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    changes = {
        "data.temperature": 0.3,
        "train.lr": 0.5,
        "head.layers": 2,
        "data.prompts": str(write_jsonl(recipe.parent / "other.jsonl", [{"prompt": "new"}])),
        "target.model": str(save_target("llama", recipe.parent / "other", seed=1)),
    }
    for key, value in changes.items():
        with pytest.raises(specdec.SpecdecError, match=f"other settings: {key}"):
            run(recipe, **{key: value})
    assert {path: path.read_bytes() for path in before} == before


def test_validation_predicts_the_decoders_accept_length(recipe):
    folder = run(recipe, data__temperature=0, data__max_new_tokens=40, data__validation=0.4, train__max_steps=60)
    held_out = read_samples(folder / "samples" / "00000.safetensors")
    decoder = specdec.load(drafter=folder / "head", dtype="float32", device="cpu").decoder
    prompts = [item.tokens[~item.loss_mask].tolist() for item in held_out]
    answers = decoder.generate(prompts, specdec.api.make_settings(40, 3))
    measured = 1 + torch.tensor([round_.accepted for a in answers for round_ in a.rounds]).float().mean().item()
    validation = report(folder)["training"]["validation"]
    assert measured > 1.05
    assert validation["accept_length"] == pytest.approx(measured, abs=0.03)
    assert all(0 < validation[f"accuracy_{depth}"] <= validation["vocabulary_coverage"] < 1 for depth in (1, 2, 3))


def test_the_head_that_validates_best_is_kept(recipe, monkeypatch):
    lengths, snapshots = iter([1.1, 1.9, 1.5]), []

    def validate(objective, *_):
        snapshots.append(objective.head.fc.weight.detach().clone())
        return {"accept_length": next(lengths), "vocabulary_coverage": 1.0}

    monkeypatch.setattr(loop, "validate", validate)
    folder = run(recipe, train__validation_steps=2)
    assert torch.equal(weights(folder)["fc.weight"], snapshots[1])
    assert report(folder)["training"]["validation"]["step"] == 4


def test_a_loss_that_is_not_finite_leaves_the_checkpoint_alone(recipe, monkeypatch):
    state = run(recipe) / "state" / "state.safetensors"
    before, forward = state.read_bytes(), UnrolledObjective.forward
    monkeypatch.setattr(UnrolledObjective, "forward", lambda *args: {"x": forward(*args)["divergence"] * torch.nan})
    with pytest.raises(specdec.SpecdecError, match="no longer finite"):
        run(recipe, train__max_steps=7)
    assert state.read_bytes() == before


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_mixed_precision_keeps_float32_weights_so_small_steps_move_them_all(recipe, monkeypatch, optimizer):
    monkeypatch.setattr(loop, "has_native_bfloat16", lambda device: True)
    keys = {"target__dtype": "bfloat16", "train__lr": 1e-4, "train__optimizer": optimizer, "head__train_output": True}
    first, second = (
        load_file(run(recipe, str(steps), train__max_steps=steps, **keys) / "state" / "state.safetensors")
        for steps in (1, 4)
    )
    names = [name for name in first if name.startswith("head/") and name.endswith(".weight")]
    assert len(names) == 16
    assert all(first[name].dtype == torch.float32 and not torch.equal(first[name], second[name]) for name in names)
    assert weights(recipe.parent / "4")["fc.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize("kind", ["peagle", "mtp", "native"])
def test_the_other_kinds_learn_in_mixed_precision(recipe, monkeypatch, kind):
    monkeypatch.setattr(loop, "has_native_bfloat16", lambda device: True)
    keys = {"target__dtype": "bfloat16", "head__kind": kind, "data__limit": 3, "train__max_steps": 10}
    if kind == "native":
        ship_mtp("qwen3_next", recipe.parent / "target")
        keys |= {"head__kind": "mtp", "target__model": str(recipe.parent / "target")}
    losses = [line["loss"] for line in metrics(run(recipe, **keys)) if "loss" in line]
    assert losses[-1] < 0.8 * losses[0]


def test_a_time_budget_ends_the_answers_for_good_unless_steps_switch_it_off(recipe):
    keys = {"data__max_minutes": 1e-9, "data__features": "store"}
    for _ in range(2):
        folder = run(recipe, train__max_steps=None, train__epochs=1, **keys)
        assert [path.name for path in folder.glob("samples/0*")] == ["00000.safetensors"]
    assert len(list(run(recipe, "steps", **keys).glob("samples/0*"))) == 3


def test_a_time_budget_ends_training(recipe):
    training = report(run(recipe, train__max_steps=None, train__max_minutes=1e-9))["training"]
    assert training["steps"] == 1


def test_wandb_gets_the_metrics_when_asked(recipe, monkeypatch):
    wandb, logged = pytest.importorskip("wandb"), []
    log = wandb.Run.log
    monkeypatch.setattr(
        wandb.Run, "log", lambda self, data, step: (logged.append({"step": step, **data}), log(self, data, step))
    )
    folder = run(recipe, train__wandb="heads")
    wandb.teardown()
    assert logged == metrics(folder)
    assert list(folder.glob("wandb/offline-run-*/*.wandb"))


@pytest.mark.parametrize("kind", ["eagle3", "peagle"])
def test_two_processes_train_as_one_does(recipe, kind):
    # Nine samples in seven steps, so that in most steps one process has none.
    keys = {"train.batch_tokens": 60, "train.max_steps": 8, "data.validation": 0.25, "data.features": "store"}
    keys |= {"head.kind": kind, "train.pack_rows": 20}
    one = run(recipe, "one", **keys)
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    run_python(*launch, "-m", "specdec.train", recipe, *(f"--{key}={value}" for key, value in keys.items()))
    two = recipe.parent / "run"
    for shard in (one / "samples").glob("0*"):
        assert shard.read_bytes() == (two / "samples" / shard.name).read_bytes()
    for alone, shared in zip(metrics(one), metrics(two), strict=True):
        assert shared | {"seconds": 0} == pytest.approx(alone | {"seconds": 0}, rel=1e-3)
    torch.testing.assert_close(weights(two), weights(one), atol=1e-3, rtol=0)
