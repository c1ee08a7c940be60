"""Every export, in the releases that `tests.serving_engines.newest` has unpacked. Random heads draft as well as any."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

from specdec.heads.io import save_head
from specdec.publish.export import export_head
from specdec.serving_engines.registry import get_engine
from specdec.target.describe import inspect_target
from tests.serving_engines.servers import VLLM_ENVIRONMENT
from tests.serving_engines.subjects import DRAFTS, Subject, save_learnable_target
from tests.serving_engines.test_vllm import GREEDY, INTERPRETED, PYTHON, engine, equal_drafts
from tests.tiny import KINDS, open_target, random_head, save_target

VLLM, SGLANG = os.environ.get("VLLM_RELEASE"), os.environ.get("SGLANG_RELEASE")
pytestmark = [pytest.mark.engine, pytest.mark.skipif(not VLLM, reason="run tests.serving_engines.newest")]
CASES = {kind: {"kind": kind, "draft_vocab": None} for kind in KINDS} | {
    "eagle3": {},
    "eagle3, whole vocabulary": {"draft_vocab": None},
    "window": {"sliding_window": 6},
    "mtp, wide heads": {"kind": "mtp", "draft_vocab": None, "engines": [f"vllm=={str(VLLM).rpartition('-')[2]}"]},
}
SHARED = ("embed_tokens.weight", "lm_head.weight", "confidence_head.proj.weight", "confidence_head.proj.bias")
"""SGLang takes the first two from the target, and builds a confidence head only if it is to vary the draft's length."""


@pytest.fixture
def head(made_once, tmp_path_factory):
    def build(case):
        if case.endswith("wide heads"):
            target = made_once("wide", lambda folder: save_target("qwen3", folder, tie_word_embeddings=False))
        else:
            target = made_once("learnable", save_learnable_target)
        folder = tmp_path_factory.mktemp("head")
        save_head(random_head(open_target(target), DRAFTS, **CASES[case]), folder, torch.float32)
        return Subject(folder)

    return build


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    with engine(tmp_path_factory.mktemp("vllm"), VLLM_ENVIRONMENT | INTERPRETED | {"PYTHONPATH": VLLM}) as answer:
        yield answer


def faults(name, subject):
    config = subject.model.engine.proposers[0].head.config
    return get_engine(name).incompatibilities(config, inspect_target(subject.target))


@pytest.mark.parametrize("case", CASES)
def test_vllm_gives_our_drafts_or_refuses_as_our_rules_say(vllm, head, tmp_path_factory, case):
    subject, run = head(case), GREEDY | {"max_tokens": 12}
    subject.prompts = subject.prompts[:2]
    command = export_head(subject.head, tmp_path_factory.mktemp("out"), "vllm")
    if faults(f"vllm=={VLLM.rpartition('-')[2]}", subject):
        with pytest.raises(AssertionError, match=r"ValidationError|ValueError"):
            vllm(command, subject.prompts, run)
        return
    (theirs,), ours = vllm(command, subject.prompts, run), subject.greedy()
    assert theirs["tokens"] == [tokens[:12] for tokens in ours.tokens]
    assert equal_drafts(ours.drafts, theirs["drafts"]) == 1


def test_sglang_takes_each_command_and_fills_each_parameter(head, tmp_path_factory):
    subjects = {case: subject for case in CASES if not faults("sglang", subject := head(case))}
    commands = [export_head(each.head, tmp_path_factory.mktemp("out"), "sglang") for each in subjects.values()]
    output, worker = tmp_path_factory.mktemp("sglang") / "results", Path(__file__).with_name("sglang_worker.py")
    environment = os.environ | {"PYTHONPATH": SGLANG, "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([PYTHON, worker, output, *commands], env=environment, check=True, capture_output=True)
    results = dict(zip(subjects, map(json.loads, output.read_text().splitlines()), strict=True))
    print(*(f"\n{case}: {result}" for case, result in results.items()))
    assert {"eagle3", "mtp", "dflash", "dspark", "dflash2", "eagle1"} <= results.keys()
    for result in results.values():
        assert "error" not in result, result["error"]
        assert [name for name in result["unfilled"] + result["unused"] if not name.endswith(SHARED)] == []
