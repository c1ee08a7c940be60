"""Answers and hidden states that outlive the run that made them."""

import shutil

import pytest
import torch

import specdec
from specdec.target.describe import inspect_target
from specdec.train.data import features, store
from specdec.train.data.corpus import Corpus, extend_split
from specdec.train.data.features import StateReader, compute_states
from specdec.train.data.shards import Samples, new_sample, read_samples
from specdec.train.recipe_io import load_recipe
from tests.tiny import PROMPTS, open_target, random_prompts, save_target, write_jsonl
from tests.train.runs import count_calls, metrics, report, run, shard_bytes, weights

pytestmark = pytest.mark.usefixtures("undrawn_charts")


def losses(folder):
    return [line["loss"] for line in metrics(folder) if "loss" in line]


def test_every_source_of_states_and_any_accumulation_trains_alike(recipe):
    settings = [{"data__features": source} for source in ("online", "auto", "store")]
    settings += [{"train__pack_rows": 10}, {"train__checkpoint_activations": True}]
    first, *others = (losses(run(recipe, str(index), **keys)) for index, keys in enumerate(settings))
    assert all(other == pytest.approx(first, rel=2e-3) for other in others)
    assert not (recipe.parent / "1" / "features").exists()


def test_another_runs_answers_and_split_train_the_same_head(recipe):
    options = {"data__temperature": 0, "data__chat_options": {"enable_thinking": False}}
    first = run(recipe, "first", **options)
    second = run(recipe, data__samples=first, data__prompts="unused.jsonl")
    torch.testing.assert_close(weights(second), weights(first), atol=0, rtol=0)
    assert report(second)["training"]["validation"] == report(first)["training"]["validation"]
    assert (second / "head" / "config.json").read_text() == (first / "head" / "config.json").read_text()
    assert not shard_bytes(second)
    assert report(run(recipe, "few", data__samples=first, data__limit=4))["training"]["answers"] == 4


def test_several_runs_answers_are_pooled_but_never_swapped(recipe):
    other = write_jsonl(recipe.parent / "more.jsonl", [{"prompt": prompt * 2} for prompt in PROMPTS[:5]])
    runs = [run(recipe, "a", "sample"), run(recipe, "b", "sample", data__prompts=other)]
    assert report(run(recipe, data__samples=runs))["training"]["answers"] == 10 + 4
    with pytest.raises(specdec.SpecdecError, match=r"other settings: data\.samples"):
        run(recipe, data__samples=runs[1:])


def test_answers_of_another_target_or_of_no_run_are_refused(recipe):
    first, other = run(recipe, "first", "sample"), save_target("llama", recipe.parent / "other", seed=1)
    with pytest.raises(specdec.SpecdecError, match=r"other settings: target\.model"):
        run(recipe, data__samples=first, target__model=str(other))
    with pytest.raises(specdec.SpecdecError, match="holds no completions"):
        run(recipe, data__samples=other)
    (first / "samples" / "00001.safetensors").unlink()
    with pytest.raises(specdec.SpecdecError, match="completions left to generate"):
        run(recipe, data__samples=first)


def test_one_store_serves_every_head_whose_layers_it_has(recipe, monkeypatch):
    keys = {"data__features": "store", "data__samples": run(recipe, "first", "sample", data__features="store")}
    streams = count_calls(monkeypatch, StateReader, "stream")
    for name, own in {"mtp": {"head__kind": "mtp"}, "two": {"head__taps": [2, 5]}}.items():
        streams.clear()
        reused = run(recipe, name, **keys | own)
        assert not streams
        assert not (reused / "features").exists()
        assert losses(reused) == pytest.approx(losses(run(recipe, f"{name}-alone", **own)), rel=2e-3)
    assert len(list(run(recipe, "other", head__taps=[1], **keys).glob("features/*.bin"))) == 3


@pytest.mark.parametrize(("dtype", "error", "size"), [("bfloat16", 0.005, 512), ("fp8", 0.04, 272)])
def test_the_store_holds_the_targets_states(recipe, target_folder, dtype, error, size):
    keys = {"data.features": "store", "data.store_dtype": dtype}
    folder, target = run(recipe, stage="sample", **keys), open_target(target_folder())
    samples = Samples(Corpus(folder).shards)
    source = store.FeatureStore(load_recipe(recipe, keys), inspect_target(target_folder()), (2, 4, 5)).source(samples)
    stored, true = (
        torch.cat(each).float().view(-1, 64)
        for each in (source(range(12)), compute_states(target, list(samples), (2, 4, 5)))
    )
    assert ((stored - true).norm(dim=1) / true.norm(dim=1)).max() < error
    assert sum(path.stat().st_size for path in folder.glob("features/*.bin")) == size * len(true) // 4


def test_stages_run_alone_and_collect_restores_lost_states(recipe):
    with pytest.raises(specdec.SpecdecError, match="--stage sample first"):
        run(recipe, stage="fit")
    folder = run(recipe, stage="sample", data__features="store")
    cut = next(folder.glob("features/*.bin"))
    size = cut.stat().st_size
    cut.write_bytes(b"cut")
    run(recipe, stage="collect", data__features="store")
    assert cut.stat().st_size == size
    assert not run(recipe, stage="fit", data__features="store").joinpath("report.json").exists()
    assert report(run(recipe, stage="eval"))["training"]["steps"] == 6


def test_a_store_larger_than_the_disk_is_refused_before_any_answer(recipe, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: type("Usage", (), {"free": 1000}))
    with pytest.raises(specdec.SpecdecError, match=r"set data\.features to online"):
        run(recipe, data__features="store")
    assert not shard_bytes(recipe.parent / "run")


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_shared_system_prompts_are_read_once(target_folder, monkeypatch, family):
    target, (first, second, *own) = open_target(target_folder(family)), random_prompts([60, 40, *range(2, 12)])
    starts = [first, second, first, second, first[:30], first, second, [], first, first]
    samples = [new_sample(start + text[:1], text[1:]) for start, text in zip(starts, own, strict=True)]
    expected, reads = compute_states(target, samples, (1, 2)), count_calls(monkeypatch, features, "_read")
    reader = StateReader(target, (1, 2), samples)
    torch.testing.assert_close(reader(samples[:4]) + reader(samples[4:]), expected, atol=0.02, rtol=0.02)
    assert sorted(map(len, reader.prefixes)) == [40, 60]
    assert sum(len(text) for _, texts, *_ in reads for text in texts) <= sum(map(len, own))


def test_kept_answers_are_trained_on_as_they_are(recipe):
    rows = [{"instruction": prompt, "output": f"{prompt} Yes."} for prompt in PROMPTS]
    keys = {"data__prompts": write_jsonl(recipe.parent / "logs.jsonl", rows), "data__max_new_tokens": 40}
    folder = run(recipe, data__keep_answers=True, data__features="store", **keys)
    sample, tokenizer = (
        read_samples(folder / "samples" / "00000.safetensors")[0],
        specdec.load(drafter=folder / "head").chat.tokenizer,
    )
    assert tokenizer.decode(sample.tokens[sample.loss_mask]) == "Why tea? Yes.<end>"


def test_a_conversation_stays_on_one_side_of_the_split_as_the_data_grows():
    conversations = torch.randint(200, (1000,), generator=torch.Generator().manual_seed(0)).numpy()
    early = extend_split(conversations[:100], conversations[:0] > 0, 0.1, 0)
    late = extend_split(conversations, early, 0.1, 0)
    assert late[:100].tolist() == early.tolist()
    assert not set(conversations[late]) & set(conversations[~late])
    assert len(set(conversations[late])) == round(0.1 * len(set(conversations)))
