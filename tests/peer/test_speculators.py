"""Heads built and saved by the real speculators package, whose environment SPECULATORS_PYTHON names."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from specdec.api import Setup
from specdec.train.shards import new_sample
from tests.heads.parity import training_logits
from tests.tiny import open_target, stock_model

PYTHON = os.environ.get("SPECULATORS_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="set SPECULATORS_PYTHON to a Python that has speculators")


def block(layers, style):
    return {"num_layers": layers, "draft_arch": style, "sliding_window": 2048, "full_attention_indices": []}


CASES = [
    ("eagle3", {"block": block(1, "llama"), "norm_before_residual": True, "norm_before_fc": True, "norm_output": True}),
    ("eagle3", {"block": block(2, "qwen3"), "norm_before_residual": False, "fc_norm": True}),
    ("peagle", {"block": block(3, "llama"), "norm_before_residual": False, "fc_norm": True, "mask_token_id": 9}),
]


@pytest.mark.parametrize(("kind", "options"), CASES)
def test_its_head_gives_its_logits_at_every_depth(target_folder, tmp_path, kind, options):
    script = Path(__file__).with_name("build_head.py")
    subprocess.run([PYTHON, script, target_folder(), tmp_path, kind, json.dumps(options)], check=True)
    expected, target = load_file(tmp_path / "expected.safetensors"), open_target(target_folder())
    (source,) = Setup.of(None, [tmp_path]).drafters
    tokens = expected["tokens"].tolist()
    (ours,) = training_logits(
        source.load(target), target, stock_model(target_folder()), [new_sample(tokens[:1], tokens[1:])]
    )
    theirs = expected["logits"][:, : ours.shape[1]]
    shared = ~(ours + theirs).isnan().any(-1)
    assert shared.sum(1).min() >= 15
    torch.testing.assert_close(ours[shared], theirs[shared], atol=1e-3, rtol=1e-4)
