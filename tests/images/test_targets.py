"""Answers to image prompts, against the stock multimodal model's own `generate`."""

import pytest

import specdec
from specdec.engine import scheduler
from specdec.target.vision import Vision
from tests.images.tiny import SEEING, Stock, asking, png

WORDS = "A start that is long enough to share. ", "What is this?"
PROMPTS = [
    (WORDS[0], png(0), WORDS[1]),
    (WORDS[0], png(1), WORDS[1]),
    (WORDS[0], png(0), " and ", png(2, (16, 24)), "Compare."),
    ("No image.",),
]
CPU, OPTIONS = {"dtype": "float32", "device": "cpu"}, {"max_new_tokens": 6, "stop_tokens": []}


def answers(model, prompts=PROMPTS, **options):
    return [each.token_ids for each in model.generate_batch([asking(*p) for p in prompts], **OPTIONS, **options)]


@pytest.mark.parametrize("family", SEEING)
def test_greedy_tokens_are_the_stock_models(seeing, family, monkeypatch):
    stock = Stock(seeing(family))
    expected = [stock.answer(parts, 6) for parts in PROMPTS]
    assert expected[0] != expected[1]
    model = specdec.load(seeing(family), "ngram" if family == "gemma4" else "skip:1", **CPU)
    assert answers(model, draft_tokens=2) == expected
    assert answers(model, PROMPTS[1:2], draft_tokens=2) == expected[1:2]  # This one comes from the prefix cache.
    model.engine.forget()
    monkeypatch.setattr(scheduler, "PREFILL_TOKENS", 24)
    assert answers(model, PROMPTS[2:3], draft_tokens=2) == expected[2:3]


def test_the_stock_layers_read_deepstack_and_axes_too(seeing):
    model = specdec.load(seeing("qwen3_vl"), mode="eager", **CPU)
    assert answers(model, PROMPTS[2:3]) == [Stock(seeing("qwen3_vl")).answer(PROMPTS[2], 6)]


@pytest.mark.parametrize(
    ("family", "method", "fault"),
    [("qwen2_5_vl", "shift", lambda *_: 0), ("gemma3", "attention", lambda _, attend, __: attend)],
)
def test_check_notices_a_lost_position_offset_or_image_mask(cli, seeing, monkeypatch, family, method, fault):
    command = "check", "--target", seeing(family), "--device=cpu", "--dtype=float32"
    status, output, _ = cli(*command)
    assert (status, "calls with an image match" in output) == (0, True)
    monkeypatch.setattr(Vision, method, fault)
    status, _, error = cli(*command)
    assert (status, "after an image differ" in error) == (2, True)


def test_generate_takes_a_file_and_the_processors_options(cli, seeing, target_folder, tmp_path):
    (tmp_path / "a.png").write_bytes(png(0))
    command = "generate", "Why?", "--image", tmp_path / "a.png", "--max-new-tokens=6", "--device=cpu", "--dtype=float32"
    status, output, error = cli(*command, "--target", seeing("idefics3"), "--chat-option=do_image_splitting=false")
    stock = Stock(seeing("idefics3"))
    expected = stock.answer((png(0), "Why?"), 6, do_image_splitting=False)
    model = specdec.load(seeing("idefics3"), chat_options={"do_image_splitting": False}, **CPU)
    completion = model.generate(asking(png(0), "Why?"), **OPTIONS)
    assert (status, completion.token_ids, "never reads" in error) == (0, expected, False)
    assert output.strip() == specdec.support.terminal.printable(completion.text).strip()
    status, _, error = cli(*command, "--target", target_folder())
    assert (status, "reads no images" in error) == (2, True)
