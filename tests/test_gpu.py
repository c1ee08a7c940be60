"""What only a GPU can show: that compiled, captured rounds and mixed-precision training are right."""

import json
from dataclasses import replace

import pytest

import specdec
from specdec.drafters.load import drafter_for
from specdec.engine.engine import Engine
from specdec.engine.requests import RequestParams
from specdec.heads.io import find_head
from specdec.ops.sampling import Sampling
from specdec.target.check import compare_with_hf
from tests.tiny import (
    FAMILIES,
    KINDS,
    open_target,
    random_head,
    random_prompts,
    stock_greedy,
    stock_model,
    training_prompts,
)
from tests.train.runs import metrics, run

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_matches_the_stock_forward(target_folder, family, dtype):
    target = open_target(target_folder(family), dtype=dtype, device="cuda")
    assert all(comparison.passed for comparison in compare_with_hf(target))


@pytest.mark.parametrize("kind", KINDS)
def test_captured_rounds_give_the_stock_tokens_and_the_eager_acceptance(trained_kind, target_folder, kind):
    trained = trained_kind(kind)
    prompts = training_prompts(trained) + random_prompts([250])
    settings, answers = RequestParams(30, 3, batch_size=2, stop_tokens=()), {}
    for mode in ("tuned", "eager"):
        target = open_target(target_folder(), mode, device="cuda")
        engine = Engine(target, drafter_for(find_head(trained / "head").load(target), target))
        answers[engine.mode] = engine.generate(prompts, settings)
    model = stock_model(target_folder())
    assert [answer.token_ids for answer in answers["cuda-graphs"]] == [stock_greedy(model, p, 30) for p in prompts]
    assert answers["cuda-graphs"][:-1] == answers["eager"][:-1]


@pytest.mark.parametrize(("mix", "options"), [("+suffix:m=3", {}), ("", {"draft_tokens": 3, "tree_nodes": 6})])
def test_captured_mixes_auto_and_trees_give_the_stock_tokens(trained, target_folder, mix, options):
    engine = specdec.load(drafter=f"{trained / 'head'}{mix}", dtype="float32", device="cuda").engine
    prompts, model = training_prompts(trained)[:3], stock_model(target_folder())
    answers = engine.generate(prompts, RequestParams(30, stop_tokens=(), **options))
    assert engine.mode == "cuda-graphs"
    assert [answer.token_ids for answer in answers] == [stock_greedy(model, prompt, 30) for prompt in prompts]
    assert any(each.accepted for answer in answers for each in answer.rounds)


def test_captured_sampling_on_stock_layers_follows_the_seed(target_folder):
    settings, answers = RequestParams(12, 2, Sampling(1.0, 20, 0.9), stop_tokens=()), []
    for mode in ("eager", "tuned"):
        target = open_target(target_folder("phi3"), mode, device="cuda")
        engine = Engine(target, drafter_for(random_head(target), target))
        answers.append(engine.generate(random_prompts([9]), settings))
    assert engine.mode == "cuda-graphs"
    assert answers[0] == answers[1] != engine.generate(random_prompts([9]), replace(settings, seed=1))


def test_captured_rounds_keep_a_hybrids_state(target_folder):
    target, prompts = open_target(target_folder("qwen3_5_text"), device="cuda"), random_prompts([9])
    (answer,) = Engine(target, drafter_for(random_head(target), target)).generate(
        prompts, RequestParams(12, stop_tokens=())
    )
    assert answer.token_ids == stock_greedy(stock_model(target_folder("qwen3_5_text")), prompts[0], 12)


def test_experts_decode_in_bfloat16(target_folder):
    engine = Engine(open_target(target_folder("qwen3_moe"), dtype="bfloat16", device="cuda"))
    first, replayed = (engine.generate(random_prompts([9]), RequestParams(8, stop_tokens=())) for _ in range(2))
    assert first == replayed
    assert len(set(first[0].token_ids)) > 1


def test_mixed_precision_training_learns(cli, recipe):
    keys = {"target.device": "auto", "target.dtype": "bfloat16", "train.max_steps": 60}
    assert cli("train", recipe, *(f"--{key}={value}" for key, value in keys.items()))[0] == 0
    lines = [json.loads(line) for line in (recipe.parent / "run" / "metrics.jsonl").read_text().splitlines()]
    losses = [line["loss"] for line in lines if "loss" in line]
    assert losses[-1] < losses[0] / 2
    assert (
        json.loads((recipe.parent / "run" / "report.json").read_text())["environment"]["decode_mode"] == "cuda-graphs"
    )


@pytest.mark.parametrize("kind", KINDS)
def test_the_compiled_step_trains_as_the_plain_one_does(recipe, kind):
    keys = {"target__device": "auto", "head__kind": kind}
    compiled, plain = (metrics(run(recipe, str(flag), train__compile=flag, **keys))[:6] for flag in (True, False))
    assert [line["loss"] for line in compiled] == pytest.approx([line["loss"] for line in plain], rel=5e-3)
