"""Shard files: token sequences, and the target's states for them."""

import hashlib
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from specdec.errors import SpecdecError, first_line
from specdec.formats import replacing


class Sample(NamedTuple):
    tokens: Tensor
    """[T]: prompt ids, then the sampled ids. Never re-tokenised."""
    loss_mask: Tensor
    """[T]: true on the answer's tokens."""


def new_sample(prompt: Sequence[int], answer: Sequence[int] = ()) -> Sample:
    tokens = torch.tensor([*prompt, *answer], dtype=torch.int32)
    return Sample(tokens, torch.arange(len(tokens)) >= len(prompt))


def digest(samples: Sequence[Sample]) -> str:
    hasher = hashlib.sha256()
    for sample in samples:
        hasher.update(len(sample.tokens).to_bytes(8, "little") + sample.tokens.numpy().tobytes())
    return hasher.hexdigest()[:16]


def write_samples(path: Path, samples: Sequence[Sample]) -> None:
    tensors = {
        "tokens": torch.cat([sample.tokens for sample in samples]),
        "loss_mask": torch.cat([sample.loss_mask for sample in samples]),
        "offsets": torch.tensor([0, *accumulate(len(sample.tokens) for sample in samples)]),
    }
    with replacing(path) as scratch:
        save_file(tensors, scratch)


def read_samples(path: Path) -> list[Sample]:
    try:
        tensors = load_file(path)
    except SafetensorError as error:
        raise SpecdecError(
            f"{path} is damaged: {first_line(error)}. Delete it, and rerun to write it again."
        ) from error
    spans = pairwise(tensors["offsets"].tolist())
    return [Sample(tensors["tokens"][start:end], tensors["loss_mask"][start:end]) for start, end in spans]


def write_states(path: Path, samples: Sequence[Sample], states: Sequence[Tensor]) -> None:
    """One tensor a sample, [T - 1, (taps + 1) * H]: features, then final states. The last token is never read."""
    with replacing(path) as scratch:
        tensors = {str(index): tensor.contiguous() for index, tensor in enumerate(states)}
        save_file(tensors, scratch, metadata={"samples": digest(samples)})


def has_states(path: Path, samples: Sequence[Sample]) -> bool:
    """Whether `path` holds the states of exactly these samples."""
    try:
        with safe_open(path, "pt") as file:
            return file.metadata()["samples"] == digest(samples)
    except (FileNotFoundError, SafetensorError):
        return False
