"""Heads built and saved by the real speculators package, whose environment SPECULATORS_PYTHON names."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from specdec.api import Setup
from specdec.train.data.shards import new_sample
from tests.heads.parity import training_logits
from tests.tiny import open_target, stock_model

PYTHON = os.environ.get("SPECULATORS_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="set SPECULATORS_PYTHON to a Python that has speculators")


def block(layers, style, window=2048, full=()):
    return {"num_layers": layers, "draft_arch": style, "sliding_window": window, "full_attention_indices": full}


CASES = [
    ("eagle3", {"block": block(1, "llama"), "norm_before_residual": True, "norm_before_fc": True, "norm_output": True}),
    ("eagle3", {"block": block(2, "qwen3"), "norm_before_residual": False, "fc_norm": True}),
    ("peagle", {"block": block(3, "llama"), "norm_before_residual": False, "fc_norm": True, "mask_token_id": 9}),
    ("dflash", {"block": block(3, "qwen3", window=6, full=[1]), "block_size": 5, "mask_token_id": 9}),
    ("dspark", {"block": block(2, "qwen3", full=[0, 1]), "block_size": 4, "mask_token_id": 9, "markov_rank": 8}),
    ("dflash2", {"block": block(2, "qwen3", window=6, full=[1]), "block_size": 5, "mask_token_id": 9}),
    ("dflash2", {"block": block(1, "qwen3", full=[0]), "block_size": 5, "mask_token_id": 9, "conv_kernel_size": 3}),
]


@pytest.mark.parametrize(("kind", "options"), CASES)
def test_its_head_gives_its_logits_at_every_depth(target_folder, tmp_path, kind, options):
    script = Path(__file__).with_name("build_head.py")
    subprocess.run([PYTHON, script, target_folder(), tmp_path, kind, json.dumps(options)], check=True)
    expected, target = load_file(tmp_path / "expected.safetensors"), open_target(target_folder())
    ((source,),) = (drafter.heads for drafter in Setup.of(None, [tmp_path]).drafters)
    head, tokens = source.load(target), expected["tokens"].tolist()
    samples = [new_sample(tokens[:1], tokens[1:])]
    for name in expected.keys() - {"tokens"}:
        if name == "confidence":
            head.output_layer = lambda readout: head.confidence(readout)[:, None].expand(-1, 100)
        (ours,) = training_logits(head, target, stock_model(target_folder()), samples)
        vars(head).pop("output_layer", None)
        theirs = expected[name][:, : ours.shape[1]].expand_as(ours)
        shared = ~(ours + theirs).isnan().any(-1)
        assert shared.sum(1).min() >= 15
        print(f"{kind} {name}: largest difference {(ours - theirs)[shared].nan_to_num().abs().max():.1e}")
        torch.testing.assert_close(ours[shared], theirs[shared], atol=1e-3, rtol=1e-4)
