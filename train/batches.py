"""The order of the samples, and their packing into rows."""

import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, count, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .shards import Sample


class Pack(NamedTuple):
    """Samples end to end. Slot t holds the target's states at position t beside token t + 1, as a head reads them.

    An anchor is a slot from which the decoder would draft: its token is a root, and the next token is an answer's.
    Shapes: T slots, A anchors.
    """

    lengths: list[int]
    tokens: Tensor
    """[T]."""
    features: Tensor
    """[T, taps * H]."""
    final: Tensor
    """[T, H]. The target's distribution at slot t + 1 is what anchor t must predict."""
    anchors: Tensor
    """[A], ascending."""
    anchor_counts: list[int]
    """For each sample."""
    reach: Tensor
    """[A]: how many draft steps from each anchor stay inside its answer."""


def anchors_of(sample: Sample) -> Tensor:
    return (sample.loss_mask[1:-1] & sample.loss_mask[2:]).nonzero()[:, 0]


def reach_of(anchors: Tensor) -> Tensor:
    """For each anchor, the length of the unbroken run of anchors that starts at it."""
    index = torch.arange(len(anchors))
    # Within a run, the slot and the index rise together.
    run = anchors - index
    return torch.searchsorted(run, run, right=True) - index


def make_pack(samples: Sequence[Sample], states: Sequence[Tensor], width: int, device: torch.device) -> Pack:
    lengths = [len(sample.tokens) - 1 for sample in samples]
    own = [anchors_of(sample) for sample in samples]
    # A sample's last slot is never an anchor, so no run crosses into the next sample.
    anchors = torch.cat([found + start for found, start in zip(own, accumulate(lengths, initial=0), strict=False)])
    joined = torch.cat(list(states)).to(device)
    tokens = torch.cat([sample.tokens[1:] for sample in samples]).to(device, torch.long)
    counts = [len(found) for found in own]
    features, final = joined[:, :-width], joined[:, -width:]
    return Pack(lengths, tokens, features, final, anchors.to(device), counts, reach_of(anchors).to(device))


def fill(numbers: Iterable[int], lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Cut `numbers` into runs of at most `budget` tokens. A longer sample gets a run of its own."""
    runs: list[list[int]] = []
    used = 0
    for number in numbers:
        if not runs or used + lengths[number] > budget:
            runs.append([])
            used = 0
        runs[-1].append(number)
        used += lengths[number]
    return runs


class Order:
    """The batches of every step, as a function of the seed alone, so that resuming needs only the step."""

    def __init__(self, numbers: Sequence[int], lengths: Sequence[int], batch_tokens: int, seed: int) -> None:
        self.numbers, self.seed = numbers, seed
        steps = round(sum(lengths[number] for number in numbers) / batch_tokens)
        self.steps_per_epoch = min(max(1, steps), len(numbers))

    def batches(self, first_step: int) -> Iterator[list[int]]:
        first_epoch, skip = divmod(first_step, self.steps_per_epoch)
        cuts = [len(self.numbers) * step // self.steps_per_epoch for step in range(self.steps_per_epoch + 1)]
        for epoch in count(first_epoch):
            shuffled = random.Random(f"{self.seed} {epoch}").sample(self.numbers, len(self.numbers))
            yield from [shuffled[start:end] for start, end in pairwise(cuts)][skip:]
            skip = 0


def share_of(batch: Sequence[int], lengths: Sequence[int], process: int, processes: int) -> list[int]:
    """One process's part of a batch. Longest first, each sample goes to whoever has the fewest tokens."""
    loads, mine = [0] * processes, []
    for number in sorted(batch, key=lambda number: -lengths[number]):
        lightest = loads.index(min(loads))
        loads[lightest] += lengths[number]
        if lightest == process:
            mine.append(number)
    return mine
