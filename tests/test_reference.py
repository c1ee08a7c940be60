"""The reference head, on its real target. A change that quietly breaks drafting shows here as a lower accept length."""

import os
import re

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


@pytest.fixture(scope="module")
def model():
    cached = isinstance(try_to_load_from_cache(TARGET, "model.safetensors"), str)
    if not (cached or os.environ.get("SPECDEC_REQUIRE_TARGET")):
        pytest.skip(f"needs {TARGET} in the Hub cache")
    return specdec.load(drafter=HEAD, dtype="float32", device="cpu")


def accept_length(model, system=()):
    prompts = [[*system, *prompt.messages] for prompt in read_prompts("builtin:chat+math+code", 6).prompts]
    answers = model.generate_batch(prompts, max_new_tokens=48, draft_tokens=4)
    return sum(answer.accept_length for answer in answers) / len(answers)


def test_it_keeps_its_accept_length(model):
    # The margin allows for a near-tie that another CPU rounds the other way.
    assert accept_length(model) == pytest.approx(2.88, rel=0.05)


def test_it_holds_after_a_long_system_prompt(model):
    """A head that was trained on short contexts alone gets about 1.7 after these 2,000 tokens."""
    licence = " ".join((ROOT / "LICENSE").read_text("utf-8").split())
    assert accept_length(model, [{"role": "system", "content": licence}]) > 2.4


def test_the_readmes_python_example_runs_and_its_head_drafts(model, capsys, monkeypatch):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    shorter = example.replace("limit=7", "limit=2")
    exec(shorter.replace("checkpoints/smollm2-360m-instruct/head", str(HEAD)), {})
    assert sum(map(bool, example.splitlines())) <= 5
    assert float(capsys.readouterr().out.split()[-2]) > 1.5
