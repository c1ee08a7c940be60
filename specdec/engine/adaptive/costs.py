"""Measure what drafting and verifying cost on this hardware, by timing rounds on idle rows."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np

from specdec.engine.runner import ModelRunner
from specdec.support.hardware import synchronize

REPEATS = 5
MAX_TIMED_COST = 3
"""Once verifying a draft costs this many plain steps, longer drafts' costs are extrapolated."""
TIMED_DRAFT_DEPTH = 5
"""Drafting is timed at depth 1 and at up to this depth, and taken to be linear in the depth."""


class Costs(NamedTuple):
    """The time that a round takes at one batch size. Each list is indexed by the draft length."""

    step: float
    """The seconds of a plain decode step, which is the unit of the other fields."""
    verify: list[float]
    draft: dict[int, list[float]]
    """The cost of drafting, for each drafter on the device."""

    def interpolate(self, other: "Costs", fraction: float) -> "Costs":
        """Interpolate, in seconds, the costs at a batch size `fraction` of the way to `other`'s."""
        step = self.step + fraction * (other.step - self.step)
        weight = (1 - fraction) * self.step / step
        other_weight = fraction * other.step / step

        def blend(costs: list[float], other_costs: list[float]) -> list[float]:
            pairs = zip(costs, other_costs, strict=True)
            return [weight * cost + other_weight * other_cost for cost, other_cost in pairs]

        draft = {index: blend(costs, other.draft[index]) for index, costs in self.draft.items()}
        return Costs(step, blend(self.verify, other.verify), draft)


def costs_at(measured: Mapping[int, Costs], batch_size: int) -> Costs:
    """Interpolate the costs at `batch_size` from those `measured` at size 1 and some other sizes.

    A batch above the largest measured size gets that size's costs.
    """
    sizes = sorted(measured)
    if batch_size in measured or batch_size > sizes[-1]:
        return measured[min(batch_size, sizes[-1])]
    above = bisect_left(sizes, batch_size)
    low, high = sizes[above - 1 : above + 1]
    return measured[low].interpolate(measured[high], (batch_size - low) / (high - low))


def coarse_lengths(longest: int) -> list[int]:
    """Return the few draft lengths, from 0 to `longest`, that are timed and get a CUDA graph."""
    return [*(length for length in (0, 1, 3, 5, 7, 15, 31) if length < longest), longest]


def measure_costs(runner: ModelRunner) -> Costs:
    """Time drafting and verifying on the runner's rows, which must be idle, so none advances."""
    target = runner.target
    shape = runner.shape
    # Random tokens, since distinct ones reach more of a target's experts.
    rng = np.random.default_rng(0)
    tokens = rng.integers(
        target.info.vocab_size, size=(len(runner.running), shape.max_draft_tokens)
    ).tolist()

    def time_call(function: Callable[[], object]) -> float:
        start = perf_counter()
        function()
        synchronize(target.device)
        return perf_counter() - start

    def verify_random_draft(length: int) -> None:
        runner.verify(runner.draft_from_chains(tokens, length))

    # Keyed by the drafter's index, or None for verification, and by the draft length.
    tasks: dict[tuple[int | None, int], Callable[[], object]] = {}
    warmup_seconds: dict[int, float] = {}
    for length in coarse_lengths(shape.max_draft_tokens):
        task = partial(verify_random_draft, length)
        tasks[None, length] = task
        # Twice, because a shape's first run builds its kernels.
        warmup_seconds[length] = min(time_call(task), time_call(task))
        if warmup_seconds[length] > MAX_TIMED_COST * warmup_seconds[0]:
            break
    for index, params in shape.params.items():
        for length in (1, min(params.size, TIMED_DRAFT_DEPTH)):
            timed_params = params._replace(size=length, backlog=2)
            tasks[index, length] = partial(runner.propose, index, timed_params)
            tasks[index, length]()
    # The tasks are interleaved, and each time is divided by the plain step of its own repeat, so
    # that a drifting clock speed cancels out.
    seconds = np.array([[time_call(task) for task in tasks.values()] for _ in range(REPEATS)])
    relative = dict(zip(tasks, np.median(seconds / seconds[:, :1], 0).tolist(), strict=True))
    draft_costs = {}
    for index, params in shape.params.items():
        length = min(params.size, TIMED_DRAFT_DEPTH)
        first_token = relative[index, 1]
        per_token = max(0.0, relative[index, length] - first_token) / max(1, length - 1)
        draft_costs[index] = [0.0, *(first_token + per_token * n for n in range(params.size))]
    timed_verify = {length: relative[None, length] for length in warmup_seconds}
    verify_costs = _monotonic_costs(timed_verify, shape.max_draft_tokens)
    return Costs(float(np.median(seconds[:, 0])), verify_costs, draft_costs)


def _monotonic_costs(timed: dict[int, float], max_length: int) -> list[float]:
    """Return a non-decreasing cost for each draft length up to `max_length`, from the `timed` ones.

    Where a shorter draft was timed as slower than a longer one, the two meet halfway.
    """
    longest_timed = max(timed)
    extrapolated = 1 + (timed[longest_timed] - 1) * max_length / longest_timed
    timed = {max_length: extrapolated} | timed
    lengths = sorted(timed)
    costs = np.array([timed[length] for length in lengths]).clip(min=1)
    upper = np.maximum.accumulate(costs)
    lower = np.minimum.accumulate(costs[::-1])[::-1]
    return np.interp(range(max_length + 1), lengths, (upper + lower) / 2).tolist()
