"""Heads built and saved by SpecForge's and DeepSpec's own code, whose checkouts TRAINER_SOURCES lists."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from specdec.api import Setup
from specdec.train.checks import parity
from specdec.train.data.shards import new_sample
from tests.heads.parity import assert_parity
from tests.peer.other_trainers import CASES
from tests.tiny import open_target, recipe_for

SOURCES = os.environ.get("TRAINER_SOURCES")
pytestmark = pytest.mark.skipif(not SOURCES, reason="set TRAINER_SOURCES to SpecForge's and DeepSpec's checkouts")


@pytest.mark.parametrize("case", CASES)
def test_its_head_gives_its_logits(target_folder, tmp_path, case):
    command = [sys.executable, Path(__file__).with_name("other_trainers.py"), target_folder(), tmp_path, case]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": SOURCES, "TORCHDYNAMO_DISABLE": "1"})
    expected, target = load_file(tmp_path / "expected.safetensors"), open_target(target_folder())
    head = Setup.of(target_folder(), [tmp_path]).drafters[0].heads[0].load(target)
    *prompt, root = expected["prompt"].tolist()
    sample = new_sample(prompt, [root, *expected["following"].tolist()])
    states = [parity._hidden_states(target, sample, head.config.taps)]
    (ours,) = parity.training_logits(head, target, recipe_for(target, 4), [sample], states)
    torch.testing.assert_close(ours[: len(expected["logits"]), 0], expected["logits"], atol=1e-3, rtol=1e-4)
    assert_parity(head, target, prompt)
