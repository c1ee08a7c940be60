import json
import re
import time

import pytest
import torch

import specdec
from specdec.publish.push import preview
from specdec.target import device_map
from specdec.target.describe import inspect_target
from specdec.target.hf_model import load_hf_model
from specdec.target.vision import Vision
from specdec.train.auto import probe
from specdec.train.checks.machine import Machine
from specdec.train.data.limits import PromptStats
from specdec.train.data.shards import Samples, digest
from specdec.train.pipeline import Run
from specdec.train.recipe_io import load_recipe
from specdec.train.run_estimate import count_prompts, run_sizes
from tests.images.tiny import SEEING, Stock, asking, png
from tests.tiny import write_jsonl, write_recipe

START = "One long instruction that every prompt has. "
ASKED = [(START, png(0), "Why?"), (START, png(1), "Why?"), (START, png(0), "How?"), (START, "No image.")]


def recipe_with_images(folder, target, asked=ASKED):
    recipe = write_recipe(folder, target)
    write_jsonl(folder / "prompts.jsonl", [{"messages": asking(*parts)} for parts in asked])
    return recipe


def test_shards_that_differ_only_in_an_image_have_their_own_stored_states(seeing, tmp_path):
    asked, keys = [(png(0), "Why?"), (png(1), "Why?")], {"data.shard_size": 1, "data.max_new_tokens": 2}
    run = Run(load_recipe(recipe_with_images(tmp_path, seeing("qwen3_vl"), asked), keys), ("sample",))
    run.execute()
    one, other = Samples(run.shards())
    assert digest([one]) != digest([one._replace(images=other.images)])


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_stored_and_recomputed_states_are_the_stock_models(seeing, tmp_path, family):
    keys = {"data.features": "store", "data.temperature": 0, "head.taps": [1, 3], "data.max_new_tokens": 2}
    run = Run(load_recipe(recipe_with_images(tmp_path, seeing(family)), keys), ("sample",))
    run.execute()
    samples, stock = Samples(run.shards()), Stock(seeing(family))
    stored, fresh = run.store.source(samples)(range(4)), run.reader(list(samples))
    assert run.reader.prefixes
    for parts, own, again in zip(ASKED, stored, fresh, strict=True):
        inputs = []
        layers = [stock.model.get_decoder().layers[tap] for tap in (1, 3)]
        hooks = [layer.register_forward_pre_hook(lambda _, x, to=inputs: to.append(x[0][0])) for layer in layers]
        stock.model(**stock.inputs(parts))
        for hook in hooks:
            hook.remove()
        torch.testing.assert_close(own, again, atol=0.02, rtol=0.02)
        torch.testing.assert_close(own[: len(inputs[0]), :128].float(), torch.cat(inputs, -1), atol=0.02, rtol=0.02)


def test_a_head_learns_each_images_answer_and_no_image_is_pushed(seeing, tmp_path):
    recipe, run = recipe_with_images(tmp_path, seeing("qwen2_5_vl")), tmp_path / "run"
    keys = {"data.temperature": 0, "data.validation": 0, "data.max_new_tokens": 13, "train.max_steps": 80}
    keys |= {"train.batch_tokens": 4096, "train.lr": 2e-2, "train.greedy_weight": 1, "eval.limit": 4}
    keys |= {"eval.prompts": tmp_path / "prompts.jsonl", "eval.max_new_tokens": 13, "eval.draft_tokens": 3}
    report = specdec.run_recipe(recipe, keys)
    groups = report.results[0].by_modality
    assert {name: group.prompt_count for name, group in groups.items()} == {"image": 3, "text": 1}
    assert groups["image"].accept_length >= 3.5
    assert len(list((run / "samples" / "images").iterdir())) == 2
    assert json.loads((run / "samples" / "manifest.json").read_text())["version"] == 2

    other = write_jsonl(tmp_path / "other.jsonl", [{"messages": asking(START, png(5), "Why?")}])
    unseen = specdec.evaluate(drafter=run / "head", prompts=other, max_new_tokens=4, acceptance_only=True)
    assert ["overlap" in [each.kind for each in own.findings] for own in (report, unseen)] == [True, False]
    preview(run / "head", "owner/head", out=tmp_path / "out")
    published = {"README.md", "config.json", "model.safetensors", "recipe.yaml"}  # Its figures are on training prompts.
    assert {path.name for path in (tmp_path / "out").iterdir()} == {*published, "custom_generate"}

    recipe_with_images(tmp_path, seeing("qwen2_5_vl"), [(START, png(7), "Why?"), *ASKED[1:]])
    with pytest.raises(specdec.SpecdecError, match="number 1 differs"):
        specdec.run_recipe(recipe, keys)


def test_held_out_prompts_keep_their_images(seeing, tmp_path):
    recipe = recipe_with_images(tmp_path, seeing("idefics3"), ASKED[:3])
    held_out = specdec.run_recipe(recipe, {"head.kind": "dspark", "train.max_steps": 1}).results[1]
    stock = Stock(seeing("idefics3"))
    assert held_out.outputs[0]["token_ids"][:3] in [stock.answer(parts, 3) for parts in ASKED[:3]]
    assert list(held_out.by_modality) == ["image"]


def test_a_plan_leaves_time_for_each_distinct_image(cli, seeing, tmp_path, monkeypatch):
    rows = [{"messages": asking(png(number // 2), f"Why {number}?")} for number in range(400)]
    keys = [f"--data.prompts={write_jsonl(tmp_path / 'log.jsonl', rows)}", "--output", tmp_path / "run", "--dry-run"]
    encode, waited = Vision._encode, [0.0]

    def slowly(*arguments):
        waited[0] += 8
        return encode(*arguments)

    monkeypatch.setattr(Vision, "_encode", slowly)
    monkeypatch.setattr("specdec.target.vision.perf_counter", lambda: time.perf_counter() + waited[0])
    monkeypatch.setattr(probe, "measure_throughput", lambda *_: probe.Throughput(1e5, 1e5))
    monkeypatch.setattr(probe, "time_training", lambda *_: 100.0)
    status, output, error = cli("train", seeing("qwen3_vl"), "--target.device=cpu", "--minutes=20", "--verbose", *keys)
    assert status == 0, error
    # Answers get 45% of the 900 to 1,050 seconds that the evaluation leaves, and two prompts share each image's 8.
    assert 90 < int(re.search(r"write about (\d+) completions", output)[1]) < 125
    assert ("All the prompts are yours" in output, "seconds to encode" in output) == (True, True)


@pytest.mark.parametrize("family", SEEING)
def test_every_family_is_sized_and_spread_as_it_is_loaded(cli, seeing, tmp_path, family, monkeypatch):
    status, output, error = cli("train", recipe_with_images(tmp_path, seeing(family)), "--dry-run")
    assert (status, "The run fits: each process needs" in output) == (0, True), error
    info, gpus = inspect_target(seeing(family)), [torch.device("cuda", index) for index in range(2)]
    monkeypatch.setattr(device_map, "_free_memory", lambda device: 10**9)
    places = device_map.device_map(info, torch.float32, gpus)
    names = [name for name, _ in load_hf_model(info, torch.float32, torch.device("cpu")).named_parameters()]
    assert all(sum(f"{name}.".startswith(f"{key}.") for key in places) == 1 for name in names)
    assert [*places.values()].count(gpus[1]) == info.layers


def test_the_dry_run_counts_the_tower_and_the_largest_image(seeing, tmp_path):
    def memory(*parts):
        run = Run(load_recipe(recipe_with_images(tmp_path, seeing("qwen3_5"), [parts])))
        count = count_prompts(run)._replace(stats=PromptStats(1, 100, 100))
        return run_sizes(run, count).footprint(Machine.here(run.dist))

    text, small, large = memory("Why?"), memory(png(0), "Why?"), memory(png(0), png(1, (64, 64)), "Why?")
    tower = Stock(seeing("qwen3_5")).model.model.visual
    assert small.target - text.target == 4 * sum(parameter.numel() for parameter in tower.parameters())
    assert text.training < small.training < large.training
