"""The reference head, on its real target. A change that quietly breaks drafting shows here as a lower accept length."""

import os

import pytest
from huggingface_hub import try_to_load_from_cache

import specdec
from specdec.heads.io import find_head
from specdec.prompts.sources import read_prompts
from tests.tiny import ROOT

HEAD = ROOT / "checkpoints" / "smollm2-135m-eagle3"
TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_it_is_small_and_holds_no_local_path():
    assert find_head(HEAD).config.specdec.target == TARGET
    assert sum(path.stat().st_size for path in HEAD.iterdir()) <= 30 * 10**6
    for name in ("README.md", "config.json", "recipe.yaml", "report.json"):
        assert ".jsonl" not in (HEAD / name).read_text("utf-8")


def test_it_keeps_its_accept_length():
    revision = find_head(HEAD).config.specdec.revision
    cached = isinstance(try_to_load_from_cache(TARGET, "model.safetensors", revision=revision), str)
    if not (cached or os.environ.get("SPECDEC_REQUIRE_TARGET")):
        pytest.skip(f"needs {TARGET} in the Hub cache")
    prompts = [list(prompt.messages) for prompt in read_prompts("builtin:chat+math+code", 6).prompts]
    model = specdec.load(drafter=HEAD, dtype="float32", device="cpu")
    answers = model.generate_batch(prompts, max_new_tokens=48, draft_tokens=4)
    # The margin allows for a near-tie that another CPU rounds the other way.
    assert sum(answer.accept_length for answer in answers) / len(answers) == pytest.approx(3.01, rel=0.05)
