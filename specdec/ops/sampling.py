"""Logits to probabilities, and a draw that needs neither a host sync nor a random generator.

Shapes: B rows, T positions, V vocabulary.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.ops.indexing import take
from specdec.ops.native.library import MODEL_TYPES, kernel

BLOCK = 256
COLDEST, HOTTEST = 1e-5, 1e30
"""A lower temperature is greedy, as in vLLM. Past either, dividing by it would leave the range of float32."""
EVERY_TOKEN = 2**31 - 1
"""As a count of tokens: the whole vocabulary, whatever its size."""


@dataclass(frozen=True)
class Sampling:
    """How one request's tokens are chosen. Temperature 0 is greedy; min-p applies first, then top-k, then top-p."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float = 0.0

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            raise SpecdecError(
                f"The temperature is {self.temperature!r}. Use 0 for greedy, or a positive number."
            )
        if self.top_k is not None and not (isinstance(self.top_k, Integral) and self.top_k >= 1):
            raise SpecdecError(
                f"top-k is {self.top_k!r}. Use a whole number, 1 or more, or leave it out to keep every token."
            )
        if self.top_p is not None and not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise SpecdecError(f"top-p is {self.top_p!r}. Use a number above 0 and at most 1.")
        if not (isinstance(self.min_p, Real) and 0 <= self.min_p <= 1):
            raise SpecdecError(f"min-p is {self.min_p!r}. Use a number from 0 to 1.")

    @property
    def greedy(self) -> bool:
        return self.temperature < COLDEST

    @property
    def nucleus(self) -> float:
        """`top_p` if it can leave a token out, and otherwise 0. It is never so small that float32 would make it 0."""
        return 0.0 if self.greedy or self.top_p in (None, 1) else max(self.top_p or 0, 1e-30)

    @property
    def ranked(self) -> int:
        """How many of the likeliest tokens must be put in order to apply top-k and top-p."""
        if self.greedy:
            return 0
        return min(self.top_k or (EVERY_TOKEN if self.nucleus else 0), EVERY_TOKEN)


class SamplingWork(NamedTuple):
    """Which parts of the sampler a batch needs. The host knows this, so that the others can be left out."""

    some_greedy: bool
    some_sampled: bool
    some_top_p: bool
    ranked: int
    """The largest `Sampling.ranked`."""
    backend: str = "gather"
    """`triton` has a kernel that finds the cutoffs of top-k and top-p, and `native` one that finds the best token."""
    some_min_p: bool = False

    @classmethod
    def of(cls, samplings: Collection[Sampling], backend: str = "gather") -> "SamplingWork":
        greedy = [each.greedy for each in samplings]
        return cls(
            any(greedy),
            not all(greedy),
            any(each.nucleus for each in samplings),
            max(each.ranked for each in samplings),
            backend,
            any(each.min_p and not each.greedy for each in samplings),
        )

    @classmethod
    def for_graph(cls, samplings: Collection[Sampling], backend: str) -> "SamplingWork":
        """Return the sampler steps to capture in a CUDA graph that serves `samplings`.

        Greedy rows, sampled rows, top-k and top-p are always included, so that one graph serves
        any mix of them. Rarer steps, such as min-p, are included only if a request needs them.
        """
        needed = cls.of(samplings, backend)
        return needed._replace(
            some_greedy=True, some_sampled=True, some_top_p=True, ranked=EVERY_TOKEN
        )


class BatchSampling(NamedTuple):
    """Each row's `Sampling`, as tensors [B], so that one batch mixes them. A zero turns a setting off."""

    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    work: SamplingWork

    @classmethod
    def of(cls, samplings: Sequence[Sampling]) -> "BatchSampling":
        """The settings on the host."""
        temperature = torch.tensor(
            [0 if each.greedy else min(each.temperature, HOTTEST) for each in samplings],
            dtype=torch.float32,
        )
        top_k = torch.tensor([each.ranked if each.top_k else 0 for each in samplings])
        top_p = torch.tensor([each.nucleus for each in samplings], dtype=torch.float32)
        min_p = torch.tensor(
            [0 if each.greedy else each.min_p for each in samplings], dtype=torch.float32
        )
        return cls(temperature, top_k, top_p, min_p, SamplingWork.of(samplings))

    @property
    def greedy(self) -> bool:
        """Whether every row is known to be greedy."""
        return not self.work.some_sampled

    def scaled(self, logits: Tensor) -> Tensor:
        """`logits` [B, T, V] over the temperature, in float32. A greedy row's are left as they are."""
        if self.greedy:
            return logits.float()
        return logits.float() / self.temperature.where(self.temperature > 0, 1.0)[:, None, None]

    def probs(self, logits: Tensor) -> Tensor:
        """The float32 distributions for `logits` [B, T, V]. A greedy row has all its mass on its best token."""
        probs = self._filtered(logits).softmax(-1)
        if not self.work.some_greedy:
            return probs
        is_best = (
            torch.arange(logits.shape[-1], device=logits.device) == self.best(logits)[..., None]
        )
        return probs.where(self.temperature[:, None, None] > 0, is_best.float())

    def choose(self, logits: Tensor, noise: Tensor) -> Tensor:
        """One token for each position of `logits` [B, T, V]. `noise` [B, T] is uniform on [0, 1)."""
        if self.greedy:
            return self.best(logits)
        drawn = draw(self._filtered(logits).softmax(-1), noise)
        return (
            drawn.where(self.temperature[:, None] > 0, self.best(logits))
            if self.work.some_greedy
            else drawn
        )

    def best(self, logits: Tensor) -> Tensor:
        """`argmax` over the last axis."""
        if self.work.backend != "native" or logits.dtype not in MODEL_TYPES:
            return best(logits)
        logits, tokens = logits.contiguous(), torch.empty(logits.shape[:-1], dtype=torch.long)
        kernel("best")(
            logits.dtype, logits.data_ptr(), tokens.numel(), logits.shape[-1], tokens.data_ptr()
        )
        return tokens

    def _filtered(self, logits: Tensor) -> Tensor:
        """The scaled logits, with minus infinity for the tokens that min-p, top-k and top-p leave out."""
        if self.work.some_min_p:
            scores = self.scaled(logits)
            least = scores.amax(-1, keepdim=True) + self.min_p.log()[:, None, None]
            logits = logits.masked_fill(scores < least, -math.inf)
        scores = self.scaled(logits)
        if self.work.backend == "triton":
            cutoffs = torch.ops.specdec.sampling_cutoffs(
                logits, self.temperature, self.top_k, self.top_p
            )
            return scores.masked_fill(logits < cutoffs[..., None], -math.inf)
        if not self.work.ranked:
            return scores
        size, top_k, top_p = scores.shape[-1], self.top_k[:, None, None], self.top_p[:, None, None]
        ranked = (
            scores.topk(self.work.ranked).values
            if self.work.ranked < size
            else scores.sort(-1, True).values
        )
        last = (top_k - 1).clamp(0, ranked.shape[-1] - 1).expand(-1, scores.shape[1], -1)
        floor = ranked.gather(-1, last).where((top_k > 0) & (top_k < size), -math.inf)
        if self.work.some_top_p:
            # Tokens that tie with the k-th stay, and count towards the mass, though they may lie beyond those ranked.
            shares = ranked.masked_fill(ranked < floor, -math.inf).softmax(-1)
            if ranked.shape[-1] < size:
                unranked = (scores >= floor).sum(-1, keepdim=True) - (ranked >= floor).sum(
                    -1, keepdim=True
                )
                shares = shares / (1 + unranked * shares[..., -1:])
            kept = (shares.cumsum(-1) - shares < top_p).sum(-1, keepdim=True)
            floor = floor.maximum(
                ranked.gather(-1, (kept - 1).clamp(min=0)).where(top_p > 0, -math.inf)
            )
        return scores.masked_fill(scores < floor, -math.inf)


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
    totals = weights.cumsum(
        -1, dtype=torch.float32 if weights.device.type == "mps" else torch.float64
    )
    point = noise * totals[..., -1:]
    index = (totals <= point).sum(-1, keepdim=True).clamp(max=weights.shape[-1] - 1)
    low, high = F.pad(totals, (1, 0)).gather(-1, index), totals.gather(-1, index)
    return index, ((point - low) / (high - low)).clamp(0, 1 - 2**-24)
