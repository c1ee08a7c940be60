"""The order of the samples, and their division between steps and processes."""

import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, pairwise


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
