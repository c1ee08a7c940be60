"""Shuffle the samples, and divide them between steps and processes."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count

import numpy as np


def bin_by_tokens(numbers: Iterable[int], lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Split `numbers`, in order, into groups whose `lengths[number]` add up to at most `budget`.

    An item that is longer than the budget gets a group of its own.
    """
    groups: list[list[int]] = []
    used_tokens = 0
    for number in numbers:
        if not groups or used_tokens + lengths[number] > budget:
            groups.append([])
            used_tokens = 0
        groups[-1].append(number)
        used_tokens += lengths[number]
    return groups


def steps_per_epoch(tokens: float, samples: int, batch_tokens: int) -> int:
    """Return how many steps of about `batch_tokens` cover `tokens`: from 1 up to `samples`."""
    return min(max(1, round(tokens / batch_tokens)), samples)


class BatchSampler:
    """Gives each step's sample numbers from the seed alone, so resuming needs only the step."""

    def __init__(
        self, numbers: np.ndarray, lengths: np.ndarray, batch_tokens: int, seed: int
    ) -> None:
        """Sample from `numbers`. `lengths` has every sample's tokens, indexed by its number."""
        self.numbers = numbers
        self.seed = seed
        total_tokens = int(lengths[numbers].sum())
        self.steps_per_epoch = steps_per_epoch(total_tokens, len(numbers), batch_tokens)

    def batches(self, first_step: int) -> Iterator[list[int]]:
        """Yield each step's sample numbers, from `first_step` on, reshuffled every epoch."""
        first_epoch, start_step = divmod(first_step, self.steps_per_epoch)
        for epoch in count(first_epoch):
            shuffled = np.random.default_rng([self.seed, epoch]).permutation(self.numbers)
            for step in range(start_step, self.steps_per_epoch):
                start = len(shuffled) * step // self.steps_per_epoch
                end = len(shuffled) * (step + 1) // self.steps_per_epoch
                yield shuffled[start:end].tolist()
            start_step = 0


def share_of(batch: Sequence[int], lengths: np.ndarray, rank: int, world_size: int) -> list[int]:
    """Return the sample numbers of `batch` that the process `rank` gets, balanced by tokens.

    Longest first, each sample goes to the process that has the fewest tokens so far.
    """
    tokens_by_rank = [0] * world_size
    share = []
    for number in sorted(batch, key=lambda number: -lengths[number]):
        lightest_rank = tokens_by_rank.index(min(tokens_by_rank))
        tokens_by_rank[lightest_rank] += lengths[number]
        if lightest_rank == rank:
            share.append(number)
    return share
