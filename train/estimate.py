"""`--dry-run`: the tokens, disk and memory that a recipe needs, from the prompts and configs alone."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from specdec.heads.config import HeadConfig
from specdec.heads.io import new_head
from specdec.heads.outline import outline
from specdec.target.info import TargetInfo
from specdec.target.spread import empty_model

from .batches import steps_per_epoch
from .budget import Budget
from .loss import chunks
from .recipe import Recipe
from .store import own_layout

SELF_PROMPT_TOKENS = 64
LOSS_BYTES = 20
"""For each logit of a chunk: the labels, the logits, their gradient and two temporaries."""


class Census(NamedTuple):
    prompts: int
    tokens: int
    longest: int

    @classmethod
    def of(cls, lengths: Iterable[int]) -> "Census":
        census = cls(0, 0, 0)
        for length in lengths:
            census = cls(census.prompts + 1, census.tokens + length, max(census.longest, length))
        return census


def estimate_lines(
    recipe: Recipe, info: TargetInfo, head: HeadConfig, census: Census, dtype: torch.dtype, device: torch.device
) -> list[str]:
    data, keys = recipe.data, recipe.train
    answers = census.prompts * data.max_new_tokens
    tokens = census.tokens + answers
    steps = Budget.of(keys, steps_per_epoch(tokens * (1 - data.validation), census.prompts, keys.batch_tokens)).steps
    layers, output = _head_parameters(head, info)
    trained = layers + output * recipe.head.train_output
    moments = (4 if keys.optimizer == "muon" else 8) * layers + 8 * (trained - layers)
    states = tokens * own_layout(recipe, info, head.taps).row_bytes
    disk = {
        "samples": 0 if data.samples else 5 * (tokens + census.tokens),
        "hidden states": states if data.features == "store" else 0,
        "training state (twice while it is replaced)": 2 * (4 * (layers + output) + moments),
        "head": dtype.itemsize * (layers + output),
    }
    weights = dtype.itemsize * sum(parameter.numel() for parameter in empty_model(info).parameters())
    cache = 2 * info.layers * head.num_key_value_heads * head.head_dim * dtype.itemsize
    rows = min(keys.pack_rows, keys.depth * min(tokens, max(keys.batch_tokens, census.longest + data.max_new_tokens)))
    width = 16 * head.hidden_size + (0 if keys.checkpoint_activations else 4 * head.intermediate_size)
    vocabulary = min(recipe.head.draft_vocab or head.vocab_size, head.vocab_size)
    training = (
        4 * (layers + output)
        + 4 * trained
        + moments
        + dtype.itemsize
        * (max(rows, census.longest) * width * head.num_hidden_layers + 2 * vocabulary * head.hidden_size)
        + LOSS_BYTES * vocabulary * min(rows, chunks(rows, vocabulary, device)[0].stop)
    )
    answering = 0 if data.server or data.samples else cache * min(tokens, data.batch_tokens)
    return [
        f"Tokens: {census.prompts:,} prompts with {census.tokens:,} tokens, the longest {census.longest:,}; "
        f"up to {answers:,} answer tokens.",
        f"Steps: up to {steps:,.0f}."
        if steps < float("inf")
        else f"Steps: as many as fit in {keys.max_minutes:g} minutes.",
        f"Disk: up to {_size(sum(disk.values()))} in {recipe.output}: "
        + ", ".join(f"{name} {_size(size)}" for name, size in disk.items() if size)
        + ".",
        f"Memory for each process, estimated: {_size(weights)} for the target"
        + (" if it were not quantised" if info.quantization else "")
        + f", plus {_size(answering)} to write answers (data.batch_tokens) or {_size(training)} to train "
        "(train.pack_rows).",
    ]


def _head_parameters(config: HeadConfig, info: TargetInfo) -> tuple[int, int]:
    """Those that always train, and those of its own copy of the target's output rows."""
    target = outline(info)
    with torch.device("meta"):
        head = new_head(config, target)
    output = sum(part.numel() for part in head.output_weights()[:1])
    return sum(parameter.numel() for parameter in head.parameters()) - output, output


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{count / 1e6:.1f} MB"
