"""What drafting and verifying cost on this hardware, timed on idle rows."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np

from specdec.engine.runner import ModelRunner
from specdec.support.hardware import synchronize

TURNS = 5
COSTLIEST = 3
"""Once a draft costs this many plain steps, the costs of longer ones are extrapolated."""


class Costs(NamedTuple):
    """Each list is indexed by a draft's length."""

    step: float
    """The seconds of a plain step, which is the unit of the rest."""
    verify: list[float]
    draft: dict[int, list[float]]
    """The cost of drafting, for each drafter on the device."""

    def towards(self, other: "Costs", share: float) -> "Costs":
        """Interpolate, in seconds, for a number of rows that lies this `share` of the way to the other's."""
        step = self.step + share * (other.step - self.step)
        ours, theirs = (1 - share) * self.step / step, share * other.step / step

        def between(first: list[float], second: list[float]) -> list[float]:
            return [ours * one + theirs * two for one, two in zip(first, second, strict=True)]

        draft = {part: between(own, other.draft[part]) for part, own in self.draft.items()}
        return Costs(step, between(self.verify, other.verify), draft)


def costs_at(measured: Mapping[int, Costs], rows: int) -> Costs:
    """The costs for a batch of `rows`, given those that were measured at 1 row and at some other sizes."""
    sizes = sorted(measured)
    if rows in measured or rows > sizes[-1]:
        return measured[min(rows, sizes[-1])]
    above = bisect_left(sizes, rows)
    low, high = sizes[above - 1 : above + 1]
    return measured[low].towards(measured[high], (rows - low) / (high - low))


def coarse_lengths(longest: int) -> list[int]:
    """The few draft lengths that are timed, and that get a graph."""
    return [*(length for length in (0, 1, 3, 5, 7, 15, 31) if length < longest), longest]


def measure_costs(runner: ModelRunner) -> Costs:
    """Time rounds on the runner's rows, which must be idle, so that no round changes anything."""
    target, shape = runner.target, runner.shape
    # Distinct tokens, since those reach more of a target's experts.
    tokens = (
        np.random.default_rng(0).integers(target.info.vocab_size, size=(len(runner.running), shape.widest)).tolist()
    )

    def seconds(work: Callable[[], object]) -> float:
        start = perf_counter()
        work()
        synchronize(target.device)
        return perf_counter() - start

    def verifying(size: int) -> None:
        runner.verify(runner.as_draft(tokens, size))

    works: dict[tuple[int | None, int], Callable[[], object]] = {}
    first: dict[int, float] = {}
    for size in coarse_lengths(shape.widest):
        work = works[None, size] = partial(verifying, size)
        first[size] = min(seconds(work), seconds(work))  # A shape's first run builds its kernels.
        if first[size] > COSTLIEST * first[0]:
            break
    for part, params in shape.params.items():
        for size in (1, min(params.size, 5)):
            works[part, size] = partial(runner.propose, part, params._replace(size=size, backlog=2))
            works[part, size]()
    # The works take turns, and each is divided by its own turn's plain step, so a drifting clock speed cancels out.
    turns = np.array([[seconds(work) for work in works.values()] for _ in range(TURNS)])
    steps = dict(zip(works, np.median(turns / turns[:, :1], 0).tolist(), strict=True))
    draft = {}
    for part, params in shape.params.items():
        size = min(params.size, 5)
        slope = max(0.0, steps[part, size] - steps[part, 1]) / max(1, size - 1)
        draft[part] = [0.0, *(steps[part, 1] + slope * done for done in range(params.size))]
    verify = _rising({size: steps[None, size] for size in first}, shape.widest)
    return Costs(float(np.median(turns[:, 0])), verify, draft)


def _rising(timed: dict[int, float], widest: int) -> list[float]:
    """A cost for every length. Where a shorter draft was timed as slower than a longer one, the two meet halfway."""
    last = max(timed)
    timed = {widest: 1 + (timed[last] - 1) * widest / last} | timed
    sizes = sorted(timed)
    costs = np.array([timed[size] for size in sizes]).clip(min=1)
    rising = (np.maximum.accumulate(costs) + np.minimum.accumulate(costs[::-1])[::-1]) / 2
    return np.interp(range(widest + 1), sizes, rising).tolist()
