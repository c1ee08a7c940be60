"""Logits to probabilities, and a draw that needs neither a host sync nor a random generator."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.ops.indexing import take

BLOCK = 256


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen. Temperature 0 is greedy; top-k applies before top-p."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise SpecdecError(f"The temperature is {self.temperature}. Use 0 for greedy, or a positive number.")
        if self.top_k is not None and self.top_k < 1:
            raise SpecdecError(f"top-k is {self.top_k}. Use 1 or more, or leave it out to keep every token.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise SpecdecError(f"top-p is {self.top_p}. Use a number above 0 and at most 1.")

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    def probs(self, logits: Tensor) -> Tensor:
        """The float32 distribution over the last axis. Not defined for greedy decoding."""
        scores = logits.float() / self.temperature
        ranked = None
        if self.top_k is not None and self.top_k < scores.shape[-1]:
            ranked = scores.topk(self.top_k).values
            scores = scores.masked_fill(scores < ranked[..., -1:], -math.inf)
        if self.top_p is not None and self.top_p < 1:
            ranked = scores.sort(descending=True).values if ranked is None else ranked
            shares = ranked.softmax(-1)
            kept = (shares.cumsum(-1) - shares < self.top_p).sum(-1, keepdim=True)
            scores = scores.masked_fill(scores < ranked.gather(-1, kept - 1), -math.inf)
        return scores.softmax(-1)

    def choose(self, logits: Tensor, noise: Tensor) -> Tensor:
        """One token for each row of `logits` [..., V]; `noise` [...] is uniform on [0, 1)."""
        return best(logits) if self.greedy else draw(self.probs(logits), noise)


def best(logits: Tensor) -> Tensor:
    """`argmax` over the last axis. On a CPU that is not vectorised, so the best block is found first."""
    if logits.device.type != "cpu" or logits.shape[-1] % BLOCK:
        return logits.argmax(-1)
    blocks = logits.unflatten(-1, (-1, BLOCK))
    block = blocks.amax(-1).argmax(-1)
    return block * BLOCK + take(blocks, block[..., None])[..., 0, :].argmax(-1)


def draw(weights: Tensor, noise: Tensor) -> Tensor:
    """Sample from unnormalised `weights` [..., V] by inverting their running sum at `noise` [...].

    One number a row is far cheaper than V of them, and leaves the round a pure function of its inputs.
    """
    # A block is found first and then a token in it, since one long running sum is slow on every device.
    size = min(BLOCK, weights.shape[-1])
    blocks = F.pad(weights, (0, -weights.shape[-1] % size)).unflatten(-1, (-1, size))
    block, remainder = _invert(blocks.sum(-1), noise[..., None])
    offset, _ = _invert(take(blocks, block)[..., 0, :], remainder)
    return (block * size + offset)[..., 0].clamp(max=weights.shape[-1] - 1)


def _invert(weights: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The index that `noise` [..., 1] falls on, and where within its weight, which is again uniform."""
    # In float32, rounding in the running sum would hand mass to entries that have none. Apple GPUs lack float64.
    totals = weights.cumsum(-1, dtype=torch.float32 if weights.device.type == "mps" else torch.float64)
    point = noise * totals[..., -1:]
    index = (totals <= point).sum(-1, keepdim=True).clamp(max=weights.shape[-1] - 1)
    low, high = F.pad(totals, (1, 0)).gather(-1, index), totals.gather(-1, index)
    return index, ((point - low) / (high - low)).clamp(0, 1 - 2**-24)
