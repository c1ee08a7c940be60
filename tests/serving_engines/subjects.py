"""The heads that real engines are tested on, and what our own decoder makes of them."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import specdec
from specdec.api import make_params
from specdec.cli import main
from specdec.heads.io import find_head
from specdec.prompts.sources import read_prompts
from tests.tiny import random_prompts, save_target, write_jsonl, write_recipe

GIVEN = os.environ.get("SPECDEC_HEAD")
"""A head to test in place of the tiny ones."""
tiny_heads_only = pytest.mark.skipif(bool(GIVEN), reason="tests the tiny heads")
DRAFTS, LENGTH, PROMPT_COUNT = 3, 64, 12


def save_learnable_target(folder, family="llama", **changes):
    """Confident, and simple enough to learn in seconds. Its heads are ones that CPU engines can run."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "initializer_range": 0.04}
    if family == "nemotron_h":
        sizes |= {"layers_block_type": ["mamba", "attention", "mlp", "attention"], "head_dim": 32, "n_groups": 1}
        sizes |= {"mamba_num_heads": 4, "mamba_head_dim": 64, "ssm_state_size": 16, "chunk_size": 16}
    save_target(family, folder, **sizes | changes)
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    weights[next(name for name in weights if "embed" in name)] *= 10
    weights["lm_head.weight"] *= 12
    weights["lm_head.weight"][:3] = 0  # It never stops early.
    if family == "nemotron_h":
        # While it speculates, vLLM's CPU build computes Mamba layers wrongly. So this one adds nothing to the stream.
        weights[next(name for name in weights if "out_proj" in name)].zero_()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def save_learnable_hybrid(folder, family):
    """With an MTP module, which starts as a copy of its attention layer."""
    rope = {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1], "rope_type": "default"}
    sizes = {
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": rope,
    }
    save_learnable_target(folder, family, **sizes, layer_types=["linear_attention"] * 3 + ["full_attention"])
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    module = {
        f"mtp.layers.0.{name.partition('.3.')[2]}": t.clone() for name, t in weights.items() if "layers.3." in name
    }
    module |= {
        f"mtp.{name}.weight": torch.zeros(128) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    module["mtp.fc.weight"] = torch.randn(128, 256) / 16
    save_file(weights | module, folder / "model.safetensors", {"format": "pt"})


def texts(count, seed):
    return ["".join(chr(97 + n) for n in ids) for ids in random_prompts([8] * count, seed, vocab=26)]


def train(target, keys, folder):
    recipe = write_recipe(folder, target)
    write_jsonl(folder / "prompts.jsonl", [{"prompt": text} for text in texts(256, seed=0)])
    data = {"temperature": 0.7, "validation": 0, "max_new_tokens": LENGTH, "shard_size": 256}
    keys = {"head.draft_vocab": 250, "train.max_steps": 250, "train.batch_tokens": 768, "train.depth": DRAFTS} | keys
    keys |= {f"data.{key}": value for key, value in data.items()}
    assert main(["train", str(recipe), *(f"--{key}={value}" for key, value in keys.items())]) == 0


class Outcome(NamedTuple):
    tokens: list
    drafts: list
    accept_length: float
    error: float
    """The standard error of the accept length, over answers."""


class Subject:
    """A head, with prompts that it was not trained on."""

    def __init__(self, head):
        self.head = Path(head)
        self.target = find_head(head).config.specdec.target
        self.model = specdec.load(drafter=head, dtype="float32", device="cpu", mode="eager")
        chat = self.model.chat
        if GIVEN:
            self.prompts = [chat.encode(prompt) for prompt in read_prompts("builtin", PROMPT_COUNT).prompts]
        else:
            rendered = [chat.render([{"role": "user", "content": text}]) for text in texts(PROMPT_COUNT, seed=1)]
            self.prompts = [chat.tokenize(text) for text in rendered]

    def greedy(self):
        drafter, drafts, answers = self.model.engine.proposers[0], [], []
        propose = drafter.propose

        def recording(*arguments, **keywords):
            draft = propose(*arguments, **keywords)
            drafts[-1].append(draft.tokens[0].tolist())
            return draft

        drafter.propose = recording
        for prompt in self.prompts:
            drafts.append([])
            answers += self.model.engine.generate([prompt], make_params(LENGTH, draft_tokens=DRAFTS))
        del drafter.propose
        return _outcome(answers, drafts)

    def sampled(self, rule, repeats):
        settings = make_params(LENGTH, draft_tokens=DRAFTS, temperature=0.7, draft_rule=rule, batch_size=16)
        with torch.inference_mode():
            return _outcome(self.model.engine.generate(self.prompts * repeats, settings), [])


def _outcome(answers, drafts):
    rounds = np.array([len(answer.rounds) for answer in answers])
    accepted = np.array([sum(each.accepted for each in answer.rounds) for answer in answers])
    mean = accepted.sum() / rounds.sum()
    error = np.sqrt(((accepted - mean * rounds) ** 2).sum()) / rounds.sum()
    return Outcome([answer.token_ids for answer in answers], drafts, 1 + mean, error)
