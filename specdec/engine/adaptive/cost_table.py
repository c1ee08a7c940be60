"""What rounds cost, for each plan, sampler and batch size that the engine has met. It times what it lacks."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import cycle, islice

from specdec.engine.adaptive.costs import Costs, costs_at, measure_costs
from specdec.engine.adaptive.kept_costs import kept_costs
from specdec.engine.requests import DraftPlan, Request, RequestParams
from specdec.engine.runner import ModelRunner
from specdec.engine.running import RunningRequest
from specdec.engine.scheduler import Scheduler
from specdec.ops.kv_cache import blocks_for
from specdec.ops.sampling import EVERY_TOKEN, Sampling

TIMED_ANSWER = 256
"""Costs are timed halfway through an answer, but at most this far into it."""
NEAR_ROWS = 1.5
"""Costs that were timed within this factor of a batch's size serve for it."""


class CostTable:
    def __init__(self, runner: ModelRunner, scheduler: Scheduler) -> None:
        self._runner, self._scheduler = runner, scheduler
        self.timed: dict[tuple[DraftPlan, int], dict[int, Costs]] = defaultdict(dict)
        """For each plan and sampler level, the costs at each number of rows."""

    def prepare(self, plan: DraftPlan, coming: Sequence[Request], rows: int) -> None:
        """Have costs ready for one row and for `rows`, before these requests start. Timing preempts the others."""
        context = self._runner.target.context
        length = sum(len(each.prompt_ids) + min(each.limit(context) // 2, TIMED_ANSWER) for each in coming)
        length //= len(coming)
        for sampling in dict.fromkeys(each.settings.sampling for each in coming):
            level = self._sampler_level([sampling])
            measured = self.timed[plan, level]
            for count in (1, rows):
                if not any(1 / NEAR_ROWS < count / timed < NEAR_ROWS for timed in measured):
                    measure = partial(self._measure, count, length, sampling)
                    measured[count] = kept_costs(self._runner, (plan, level, count, length.bit_length()), measure)

    def of_round(self, plan: DraftPlan) -> Costs:
        """Those of the running requests' next round."""
        level = self._sampler_level([each.request.settings.sampling for each in self._runner.running])
        return costs_at(self.timed[plan, level], len(self._runner.running))

    def _sampler_level(self, samplings: Sequence[Sampling]) -> int:
        """How much a batch's sampling costs, from 0 for greedy to 3 for a sort. Its costliest request decides."""
        work = self._runner.sampling_work(samplings)
        return work.some_sampled + (work.ranked > 0) + (work.ranked == EVERY_TOKEN)

    def _measure(self, rows: int, length: int, sampling: Sampling) -> Costs:
        scheduler, each = self._scheduler, blocks_for(length + self._scheduler.scratch)
        scheduler.preempt_all()
        blocks = scheduler.borrow(rows * each)
        # What the blocks hold does not matter here, so rows share them if a bounded cache has too few.
        dealt, request = cycle(blocks), Request([0], RequestParams(1, sampling=sampling))
        idle = [RunningRequest(request, list(islice(dealt, each)), length, length) for _ in range(rows)]
        self._runner.place(idle, None, scheduler.pool.size)
        self._runner.idle_at(length)
        costs = measure_costs(self._runner)
        scheduler.pool.release(blocks)
        return costs
