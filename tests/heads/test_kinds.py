"""What must hold for every kind of head."""

import json
from collections import defaultdict
from functools import partial

import pytest
import torch

import specdec
from specdec.drafters.load import drafter_for
from specdec.engine.engine import Engine
from specdec.engine.requests import RequestParams
from specdec.engine.runner import ModelRunner
from specdec.heads.io import find_head, save_head
from specdec.train.objectives import block, unrolled_attention
from tests.heads.parity import assert_parity, drafted_probs
from tests.tiny import KINDS, open_target, random_head, random_prompts, run_python, training_prompts

VARIANTS = [
    {},
    {"fc_norm": False, "norm_output": False},
    {"layers": 2, "taps": (1, 3)},
    {"kind": "peagle"},
    {"kind": "peagle", "layers": 1},
    {"kind": "mtp"},
    {"kind": "dflash"},
    {"kind": "dspark"},
    {"kind": "dflash2"},
    {"kind": "eagle1", "layers": 2},
]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(unrolled_attention, "QUERY_BLOCK", 3)
    monkeypatch.setattr(block, "CPU_QUERY_BLOCK", 16)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi", "qwen3_5_text"])
@pytest.mark.parametrize("keys", VARIANTS, ids=str)
def test_training_logits_equal_drafting_logits_at_every_depth(target_folder, family, keys):
    target = open_target(target_folder(family))
    answer = assert_parity(random_head(target, 4, **keys), target, random_prompts([7])[0])
    assert len(answer.rounds) > 3


@pytest.mark.parametrize("kind", KINDS)
def test_they_stay_equal_after_accepted_drafts(trained_kind, target_folder, kind):
    target, source = open_target(target_folder()), find_head(trained_kind(kind) / "head")
    prompt = training_prompts(trained_kind(kind))[0]
    answer = assert_parity(source.load(target), target, prompt, 3, temperature=0.02)
    assert max(round_.accepted for round_ in answer.rounds) >= 3


@pytest.mark.parametrize("kind", KINDS)
def test_200_steps_memorise_8_answers_after_reloading(cli, trained_kind, tmp_path, kind):
    run = trained_kind(kind)
    arguments = ["--prompts", run.parent / "prompts.jsonl", "--draft-tokens", 3, "--max-new-tokens", 33]
    arguments += ["--dtype", "float32", "--device", "cpu", "--json", tmp_path / "report.json"]
    # A new process shows that the files are all that a head needs. It takes seconds to start, so one kind gets it.
    start = partial(run_python, "-m", "specdec") if kind == "dspark" else cli
    start("eval", "--drafter", run / "head", *arguments)
    (result,) = json.loads((tmp_path / "report.json").read_text())["results"]
    assert (result["prompt_count"], result["identical_outputs"]) == (8, 1)
    assert result["accept_length"] >= 3.5
    assert json.loads((run / "report.json").read_text())["training"]["steps"] == 200


@pytest.mark.parametrize("kind", KINDS)
def test_a_trained_head_accepts_the_same_drafts_in_any_batch(trained_kind, target_folder, kind):
    target, prompts = open_target(target_folder()), training_prompts(trained_kind(kind)) * 2
    engine = Engine(target, drafter_for(find_head(trained_kind(kind) / "head").load(target), target))
    stops = (engine.generate(prompts[:1], RequestParams(14))[0].token_ids[-1],)
    alone = [engine.generate([prompt], RequestParams(40, 5, stop_tokens=stops))[0] for prompt in prompts]
    assert engine.generate(prompts, RequestParams(40, 5, stop_tokens=stops, batch_size=4)) == alone
    assert len({round_.accepted for answer in alone for round_ in answer.rounds}) > 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_head_drafts_the_same_after_saving_and_loading(target_folder, tmp_path, kind):
    target = open_target(target_folder("qwen3"))
    save_head(random_head(target, kind=kind), tmp_path, torch.float32)
    before, after = (
        drafted_probs(head, target, [5, 6, 7])
        for head in (random_head(target, kind=kind), find_head(tmp_path).load(target))
    )
    assert torch.equal(before, after)


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_that_is_reused_moved_or_restored_drafts_as_a_fresh_one_does(target_folder, monkeypatch, kind):
    """A random head, since a trained one drafts its answers even from a stale cache."""
    target, drafts, rows = open_target(target_folder()), {}, defaultdict(set)
    drafter, verify = drafter_for(random_head(target, kind=kind), target), ModelRunner.verify

    def recording(runner, draft):
        for running, tokens in zip(runner.running, draft.tokens.tolist(), strict=True):
            drafts[*running.tokens()] = tokens
            rows[running].add(running.row)
        return verify(runner, draft)

    monkeypatch.setattr(ModelRunner, "verify", recording)
    (stem, *ends), stops = random_prompts([66, 9, 5, 14, 7, 11, 6, 12, 8]), tuple(range(30))
    prompts = [stem[:cut] + end for cut, end in zip((66, 0, 64, 65, 32, 33, 20, 66), ends, strict=True)]
    for prompt in prompts:
        Engine(target, drafter).generate([prompt], RequestParams(16, 3, stop_tokens=stops))
    alone, drafts, engine = drafts, {}, Engine(target, drafter)
    for _ in range(2):
        engine.generate(prompts, RequestParams(16, 3, batch_size=4, stop_tokens=stops))
        assert drafts == alone
    assert max(map(len, rows.values())) > 1, "a request moved to another row"


@pytest.mark.parametrize("kind", ["eagle3", "peagle"])
def test_a_window_is_trained_as_it_drafts_and_is_saved_for_engines(recipe, kind):
    keys = {"head.kind": kind, "head.layers": 2, "head.sliding_window": 5}
    assert specdec.check_parity(recipe, keys) < 1e-3
    specdec.run_recipe(recipe, keys)
    config = json.loads((recipe.parent / "run" / "head" / "config.json").read_text())
    assert (config["sliding_window"], config["layer_types"]) == (5, ["sliding_attention"] * 2)
    with pytest.raises(specdec.SpecdecError, match=r"head\.sliding_window" if kind == "eagle3" else r"head\.kind"):
        specdec.export_head(recipe.parent / "run" / "head", recipe.parent / "out", "sglang")
