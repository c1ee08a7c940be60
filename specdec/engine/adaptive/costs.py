"""Measure what drafting and verifying cost on this hardware, by timing rounds on idle rows."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np

from specdec.drafters.expansion import tree_width
from specdec.drafters.interface import Expansion
from specdec.engine.graph_runner import GraphModelRunner
from specdec.engine.host_drafts import DraftRow
from specdec.engine.runner import ModelRunner
from specdec.support.hardware import synchronize

REPEATS = 5
MAX_TIMED_COST = 3
"""Once verifying a draft costs this many plain steps, longer drafts' costs are extrapolated."""
TIMED_DRAFT_DEPTH = 5
"""Drafting is timed at depth 1 and at up to this depth, and taken to be linear in the depth."""
TIMED_WIDTH = 4
"""Drafting is also timed with this many nodes at each depth."""


class Costs(NamedTuple):
    """The time that a round takes at one batch size. Each list is indexed by the draft length."""

    step: float
    """The seconds of a plain decode step, which is the unit of the other fields."""
    verify: list[float]
    draft: dict[int, list[float]]
    """The cost of drafting a chain, for each drafter on the device."""
    widening: dict[int, float]
    """What each further node adds to one depth's pass, for each drafter that grows trees."""

    def chain(self, drafter: int, length: int) -> float:
        """Return the cost of drafting and verifying a chain."""
        return self.draft[drafter][length] + self.verify[length]

    def further_pass(self, drafter: int) -> tuple[float, float]:
        """Return the cost of drafting one depth more, and of each further node at that depth."""
        by_depth = self.draft[drafter]
        return by_depth[-1] - by_depth[-2], self.widening.get(drafter, 0.0)

    def drafting(self, drafter: int, widths: Sequence[int]) -> float:
        """Return the cost of passes that expand this many nodes each."""
        if not widths:
            return 0.0
        extra_nodes = sum(widths) - len(widths)
        return self.draft[drafter][len(widths)] + extra_nodes * self.widening.get(drafter, 0.0)

    def interpolate(self, other: "Costs", fraction: float) -> "Costs":
        """Interpolate, in seconds, the costs at a batch size `fraction` of the way to `other`'s."""
        step = self.step + fraction * (other.step - self.step)
        weight = (1 - fraction) * self.step / step
        other_weight = fraction * other.step / step

        def blend(costs: list[float], other_costs: list[float]) -> list[float]:
            pairs = zip(costs, other_costs, strict=True)
            return [weight * cost + other_weight * other_cost for cost, other_cost in pairs]

        draft = {index: blend(costs, other.draft[index]) for index, costs in self.draft.items()}
        widening = blend(list(self.widening.values()), list(other.widening.values()))
        by_drafter = dict(zip(self.widening, widening, strict=True))
        return Costs(step, blend(self.verify, other.verify), draft, by_drafter)


def costs_at(measured: Mapping[int, Costs], batch_size: int) -> Costs:
    """Interpolate the costs at `batch_size` from those `measured` at size 1 and some other sizes.

    A batch above the largest measured size gets that size's costs.
    """
    sizes = sorted(measured)
    if batch_size in measured or batch_size > sizes[-1]:
        return measured[min(batch_size, sizes[-1])]
    above = bisect_left(sizes, batch_size)
    low, high = sizes[above - 1 : above + 1]
    fraction = (batch_size - low) / (high - low)
    costs = measured[low].interpolate(measured[high], fraction)
    # A pass's time is flat while reading the weights bounds it, and only then rises with its
    # tokens. A straight line between two batch sizes misses that bend; one row's costs show it.
    line = (1 - fraction) * _by_tokens(measured[1], low) + fraction * _by_tokens(measured[1], high)
    bend = np.minimum(_by_tokens(measured[1], batch_size) - line, 0)
    seconds = costs.step * np.array(costs.verify) + bend
    seconds = np.maximum.accumulate(seconds.clip(min=min(measured[low].step, costs.step)))
    step = float(seconds[0])
    scale = costs.step / step
    draft = {index: [cost * scale for cost in own] for index, own in costs.draft.items()}
    widening = {index: cost * scale for index, cost in costs.widening.items()}
    return Costs(step, (seconds / step).tolist(), draft, widening)


def _by_tokens(one_row: Costs, batch_size: int) -> np.ndarray:
    """Return, for each draft length, one row's seconds for as many tokens as the batch has."""
    longest = len(one_row.verify) - 1
    lengths = batch_size * np.arange(1, longest + 2) - 1
    slope = (one_row.verify[-1] - one_row.verify[longest // 2]) / (longest - longest // 2)
    within = np.interp(lengths, range(longest + 1), one_row.verify)
    return one_row.step * (within + slope * (lengths - longest).clip(min=0))


def coarse_lengths(longest: int) -> list[int]:
    """Return the few draft lengths, from 0 to `longest`, that get a CUDA graph."""
    return [*(length for length in (0, 1, 3, 5, 7, 15, 31) if length < longest), longest]


def _timed_lengths(runner: ModelRunner) -> list[int]:
    """Return the draft lengths to time. On a CPU, more lie where the costs start to rise."""
    longest = runner.shape.max_draft_tokens
    between = () if isinstance(runner, GraphModelRunner) else (6, 9, 11, 17)
    return sorted({*coarse_lengths(longest), *(length for length in between if length < longest)})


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
        rows = [DraftRow.chain(row[:length]) for row in tokens]
        runner.verify(runner.draft_from_host(rows, length))

    def steer(width: int, *_: object) -> Expansion:
        return Expansion([[0] * width for _ in tokens], [[0] * width for _ in tokens])

    # Keyed by the drafter's index, or None for verification, the draft length and the width.
    tasks: dict[tuple[int | None, int, int], Callable[[], object]] = {}
    warmup_seconds: dict[int, float] = {}
    for length in _timed_lengths(runner):
        task = partial(verify_random_draft, length)
        tasks[None, length, 1] = task
        # Twice, because a shape's first run builds its kernels.
        warmup_seconds[length] = min(time_call(task), time_call(task))
        if warmup_seconds[length] > MAX_TIMED_COST * warmup_seconds[0]:
            break
    for index, params in shape.params.items():
        steered = index in shape.merged and not isinstance(runner, GraphModelRunner)
        depth = min(params.size, TIMED_DRAFT_DEPTH)
        widest = min(TIMED_WIDTH, tree_width(params.nodes)) if steered else 1
        for length, width in dict.fromkeys([(1, 1), (depth, 1), (depth, widest)]):
            timed = params._replace(size=length, backlog=2, nodes=None)
            if steered:
                timed = timed._replace(nodes=params.nodes, steer=partial(steer, width))
            tasks[index, length, width] = partial(runner.propose, index, timed)
            tasks[index, length, width]()

    def time_tasks() -> list[float]:
        # A step after drafting finds the caches cold, which those of plain decoding never do.
        time_call(tasks[None, 0, 1])
        return [time_call(task) for task in tasks.values()]

    # The tasks are interleaved, and each time is divided by the plain step of its own repeat, so
    # that a drifting clock speed cancels out.
    seconds = np.array([time_tasks() for _ in range(REPEATS)])
    relative = dict(zip(tasks, np.median(seconds / seconds[:, :1], 0).tolist(), strict=True))
    draft_costs = {}
    for index, params in shape.params.items():
        length = min(params.size, TIMED_DRAFT_DEPTH)
        first_token = relative[index, 1, 1]
        per_token = max(0.0, relative[index, length, 1] - first_token) / max(1, length - 1)
        draft_costs[index] = [0.0, *(first_token + per_token * n for n in range(params.size))]
    widening = {
        index: max(0.0, cost - relative[index, length, 1]) / max(1, length - 1) / (width - 1)
        for (index, length, width), cost in relative.items()
        if index is not None and width > 1
    }
    timed_verify = {length: relative[None, length, 1] for length in warmup_seconds}
    verify_costs = _monotonic_costs(timed_verify, shape.max_draft_tokens)
    return Costs(float(np.median(seconds[:, 0])), verify_costs, draft_costs, widening)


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
