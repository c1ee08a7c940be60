"""The order of the samples, and their division between steps and processes."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count

import numpy as np


def bin_by_tokens(numbers: Iterable[int], lengths: Sequence[int], budget: int) -> list[list[int]]:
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


def steps_per_epoch(tokens: float, samples: int, batch_tokens: int) -> int:
    return min(max(1, round(tokens / batch_tokens)), samples)


class BatchSampler:
    """The batches of every step, as a function of the seed alone, so that resuming needs only the step."""

    def __init__(self, numbers: np.ndarray, lengths: np.ndarray, batch_tokens: int, seed: int) -> None:
        self.numbers, self.seed = numbers, seed
        self.steps_per_epoch = steps_per_epoch(int(lengths[numbers].sum()), len(numbers), batch_tokens)

    def batches(self, first_step: int) -> Iterator[list[int]]:
        first_epoch, skip = divmod(first_step, self.steps_per_epoch)
        for epoch in count(first_epoch):
            shuffled = np.random.default_rng([self.seed, epoch]).permutation(self.numbers)
            for step in range(skip, self.steps_per_epoch):
                start, end = (len(shuffled) * cut // self.steps_per_epoch for cut in (step, step + 1))
                yield shuffled[start:end].tolist()
            skip = 0


def share_of(batch: Sequence[int], lengths: np.ndarray, process: int, processes: int) -> list[int]:
    """One process's part of a batch. Longest first, each sample goes to whoever has the fewest tokens."""
    loads, mine = [0] * processes, []
    for number in sorted(batch, key=lambda number: -lengths[number]):
        lightest = loads.index(min(loads))
        loads[lightest] += lengths[number]
        if lightest == process:
            mine.append(number)
    return mine
