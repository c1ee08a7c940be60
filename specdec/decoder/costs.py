"""What drafting and verifying cost on this hardware, timed on idle rows."""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np

from specdec.decoder.batch import Batch
from specdec.decoder.round import Plan
from specdec.hardware import synchronize

REPEATS = 3
DEAREST = 3
"""In plain steps. Longer drafts than one that costs this much are extrapolated."""


class Costs(NamedTuple):
    """Each list is indexed by a draft's length."""

    step: float
    """The seconds of a plain step, which is the unit of the rest."""
    verify: list[float]
    draft: dict[int, list[float]]
    """For each drafter on the device."""

    def towards(self, other: "Costs", share: float) -> "Costs":
        """For a number of rows between those of the two."""
        step = self.step + share * (other.step - self.step)
        ours, theirs = (1 - share) * self.step / step, share * other.step / step

        def between(first: list[float], second: list[float]) -> list[float]:
            return [ours * one + theirs * two for one, two in zip(first, second, strict=True)]

        draft = {part: between(own, other.draft[part]) for part, own in self.draft.items()}
        return Costs(step, between(self.verify, other.verify), draft)


def coarse_lengths(longest: int) -> list[int]:
    """The few draft lengths that are timed, and that get a graph."""
    return [*(length for length in (0, 1, 3, 5, 7, 15, 31) if length < longest), longest]


def measure_costs(batch: Batch, rows: int, length: int, plan: Plan) -> Costs:
    batch.idle_at(length)
    lengths, room = dict.fromkeys(range(rows), length), batch.room
    # Distinct tokens, since those reach more of a target's experts.
    tokens = dict(enumerate(np.random.default_rng(0).integers(batch.target.info.vocab_size, size=(rows, room.widest))))

    def seconds(work: Callable[[], object]) -> float:
        timings = []
        for _ in range(REPEATS):
            start = perf_counter()
            work()
            synchronize(batch.target.device)
            timings.append(perf_counter() - start)
        return min(timings)

    def verifying(size: int) -> float:
        return seconds(lambda: batch.verify(batch.given(lengths, tokens, size), lengths, plan))

    timed: dict[int, float] = {}
    for size in coarse_lengths(room.widest):
        timed[size] = verifying(size)
        if timed[size] > DEAREST * timed[0]:
            break
    # Again, because a plain step that was timed too slow would make every draft look cheap.
    step = timed[0] = min(timed[0], verifying(0))
    timed.setdefault(room.widest, step + (timed[size] - step) * room.widest / size)
    draft = {}
    for part, ask in room.asks.items():
        sizes = dict.fromkeys([1, min(ask.size, 5)])
        own = [seconds(partial(batch.propose, part, lengths, ask._replace(size=n, backlog=2))) / step for n in sizes]
        slope = max(0.0, own[-1] - own[0]) / max(1, max(sizes) - 1)
        draft[part] = [0.0, *(own[0] + slope * done for done in range(ask.size))]
    verify = np.maximum.accumulate(np.interp(range(room.widest + 1), list(timed), list(timed.values()))) / step
    return Costs(step, verify.tolist(), draft)
