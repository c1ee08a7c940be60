"""What must hold for every kind of head."""

import json

import pytest
import torch

from specdec.decoder.loop import Decoder
from specdec.decoder.requests import Settings
from specdec.drafters.load import drafter_for
from specdec.heads.io import find_head, save_head
from specdec.train.objectives import rows
from tests.heads.parity import check_parity, drafting_logits
from tests.tiny import KINDS, open_target, random_head, random_prompts, run_python, stock_model, training_prompts

VARIANTS = [
    {},
    {"fc_norm": False, "norm_output": False},
    {"layers": 2, "taps": (1, 3)},
    {"kind": "peagle"},
    {"kind": "peagle", "layers": 1},
    {"kind": "mtp"},
]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(rows, "QUERY_BLOCK", 3)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi", "qwen3_5_text"])
@pytest.mark.parametrize("keys", VARIANTS, ids=str)
def test_training_logits_equal_drafting_logits_at_every_depth(target_folder, family, keys):
    target, model = open_target(target_folder(family)), stock_model(target_folder(family))
    answer = check_parity(lambda: random_head(target, **keys), target, model, random_prompts([7])[0])
    assert len(answer.rounds) > 5


@pytest.mark.parametrize("kind", KINDS)
def test_they_stay_equal_after_accepted_drafts(trained_kind, target_folder, kind):
    target, source = open_target(target_folder()), find_head(trained_kind(kind) / "head")
    prompt = training_prompts(trained_kind(kind))[0]
    answer = check_parity(lambda: source.load(target), target, stock_model(target_folder()), prompt)
    assert max(round_.accepted for round_ in answer.rounds) >= 3


@pytest.mark.parametrize("kind", KINDS)
def test_200_steps_memorise_8_answers_after_reloading_in_a_new_process(trained_kind, tmp_path, kind):
    run = trained_kind(kind)
    arguments = ["--prompts", run.parent / "prompts.jsonl", "--draft-tokens", 3, "--max-new-tokens", 33]
    arguments += ["--dtype", "float32", "--device", "cpu", "--json", tmp_path / "report.json"]
    run_python("-m", "specdec", "eval", "--drafter", run / "head", *arguments)
    (result,) = json.loads((tmp_path / "report.json").read_text())["results"]
    assert (result["prompt_count"], result["identical_outputs"]) == (8, 1)
    assert result["accept_length"] >= 3.5
    assert json.loads((run / "report.json").read_text())["training"]["steps"] == 200


@pytest.mark.parametrize("kind", KINDS)
def test_a_trained_head_accepts_the_same_drafts_in_any_batch(trained_kind, target_folder, kind):
    target, prompts = open_target(target_folder()), training_prompts(trained_kind(kind)) * 2
    decoder = Decoder(target, drafter_for(find_head(trained_kind(kind) / "head").load(target), target))
    stops = (decoder.generate(prompts[:1], Settings(14))[0].token_ids[-1],)
    alone = [decoder.generate([prompt], Settings(40, 5, stop_tokens=stops))[0] for prompt in prompts]
    assert decoder.generate(prompts, Settings(40, 5, stop_tokens=stops, batch_size=4)) == alone
    assert len({round_.accepted for answer in alone for round_ in answer.rounds}) > 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_head_drafts_the_same_after_saving_and_loading(target_folder, tmp_path, kind):
    target, settings = open_target(target_folder("qwen3")), Settings(6, 3, stop_tokens=())
    save_head(random_head(target, kind=kind), tmp_path, torch.float32)
    before, after = (
        drafting_logits(head, target, [5, 6, 7], settings)[1]
        for head in (random_head(target, kind=kind), find_head(tmp_path).load(target))
    )
    assert torch.equal(before, after)
