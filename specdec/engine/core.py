"""One step of the engine: set the runner up for the waiting requests, run a prefill or a round, and hand out tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

from specdec.drafters.lookup import Lookup
from specdec.drafters.parse import Proposer
from specdec.engine.adaptive.controller import DraftController
from specdec.engine.adaptive.cost_table import CostTable
from specdec.engine.adaptive.costs import coarse_lengths
from specdec.engine.adaptive.policy import DraftPolicy
from specdec.engine.blocks import BlockPool
from specdec.engine.forecast import UsageForecast
from specdec.engine.graph_runner import GraphModelRunner
from specdec.engine.requests import DRAWING_RULES, DraftPlan, Request, RequestParams, Round, Update
from specdec.engine.rows import RoundShape
from specdec.engine.runner import ModelRunner
from specdec.engine.running import RunningRequest
from specdec.engine.scheduler import Prefill, Scheduler
from specdec.engine.storage import BlockStorage
from specdec.engine.variants import RoundVariants, fixed_length
from specdec.support.hardware import Stopwatch, synchronize
from specdec.target.model import STATES_DTYPE, Target

SHORTEST_ROW = 4096
"""Rows take 12 bytes a position, so they start long enough that few requests have them built again."""


class EngineOptions(NamedTuple):
    cache_tokens: int | None = None
    """The size of the KV cache. With None it grows whenever the running requests need more."""
    keep_taps: tuple[int, ...] | None = None
    """Finished answers then carry the target's features at these taps, and its final states."""
    greedy_graphs: bool = False
    """Whether batches that are all greedy get CUDA graphs of their own."""
    sparse_verify: int = 0
    """If not 0, verification attends to only so many tokens of the context, and the text is not the target's."""


@dataclass
class Timing:
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    draft_seconds: float = 0.0
    """The part of `decode_seconds` that went into drafting."""
    captured: bool = False
    """Whether the time includes capturing a graph, and so says nothing of speed."""


def plan_for(settings: RequestParams, parts: Sequence[Proposer]) -> DraftPlan:
    """The settings that shape a round, without those that these drafters ignore."""
    on_device = not all(isinstance(part, Lookup) for part in parts)
    draws = on_device and settings.rule(len(parts)) in DRAWING_RULES
    length, nodes = settings.draft_tokens if parts else None, settings.tree_nodes if on_device else None
    length = length or fixed_length(parts)
    thresholds = (settings.draft_p_min, settings.draft_n_min) if on_device else (0.0, 0)
    return DraftPlan(length, nodes, draws, settings.probe, draws and settings.draft_rule == "block", *thresholds)


class EngineCore:
    """Joins the scheduler to the runner. It is for one thread at a time, and starts with a cache of `blocks`."""

    def __init__(
        self, target: Target, parts: Sequence[Proposer], options: EngineOptions, graphs: bool, blocks: int
    ) -> None:
        self.target, self.parts, self.options, self.graphs = target, parts, options, graphs
        self.lookups = {number: part for number, part in enumerate(parts) if isinstance(part, Lookup)}
        drafters = {number: part for number, part in enumerate(parts) if not isinstance(part, Lookup)}
        taps = [*(options.keep_taps or ()), *(tap for each in drafters.values() for tap in each.taps)]
        self._variants = RoundVariants(parts, options.sparse_verify, graphs)
        storage = BlockStorage(target, taps, blocks, self._variants.sparse)
        self.runner = (
            GraphModelRunner(target, drafters, storage, options.sparse_verify, options.greedy_graphs)
            if graphs
            else ModelRunner(target, drafters, storage, options.sparse_verify)
        )
        # A recurrent state cannot be cut back to a prefix, so a hybrid's blocks alone would not be enough to go on.
        self.scheduler = Scheduler(BlockPool(blocks), bool(options.cache_tokens), target.context, not target.hybrid)
        self._rows = self._length = 0
        self._arrivals = False
        self._policies: dict[DraftPlan, DraftPolicy] = {}
        self._costs = CostTable(self.runner, self.scheduler)

    def add(self, request: Request) -> None:
        self.scheduler.waiting.append((request, plan_for(request.settings, self.parts)))
        self._arrivals = True

    def forget(self) -> None:
        """Drop what answers have taught of the drafters, and of the lengths of answers."""
        self._policies.clear()
        self.scheduler.forecast = UsageForecast()

    def step(self, timing: Timing) -> list[Update]:
        scheduler = self.scheduler
        if scheduler.waiting and (self._arrivals or scheduler.idle):
            self._prepare()
        if prefill := scheduler.schedule_prefill():
            updates = self._prefill(prefill, timing)
        else:
            updates = self._round(timing) if scheduler.running else []
        stops = sum(update.finish == "stop" for update in updates)
        scheduler.forecast.observe(sum(update.end - update.start for update in updates), stops)
        return updates

    def reserve(self, plan: DraftPlan, rows: int, length: int) -> None:
        """Have the runner set up for this plan, with at least so many rows of this length."""
        scheduler, runner = self.scheduler, self.runner
        if plan != scheduler.plan or rows > self._rows or length > self._length:
            # The preempted requests come back from the prefix cache.
            scheduler.preempt_all()
            if rows > self._rows:
                self._rows = rows if scheduler.rows == 0 or self.target.hybrid else max(rows, 2 * self._rows)
            self._length = max(self._length, SHORTEST_ROW, 1 << (length - 1).bit_length())
            self._length = min(self._length, self.target.context)
            longest = max((plan.draft_tokens or part.longest for part in self.parts), default=0)
            self._variants.require_draft_length(longest)
            shape = RoundShape.of(plan, runner.drafters, longest, mixed=len(self.parts) > 1)
            scheduler.set_up(plan, self._rows, shape.scratch)
            runner.set_up(shape, self._rows, self._length, plan.probe)

    def _prepare(self) -> None:
        """Make room for the waiting requests that can join the running ones, and time their costs if `auto` must."""
        scheduler, context = self.scheduler, self.target.context
        self._arrivals = False
        plan = scheduler.waiting[0][1] if scheduler.idle else scheduler.plan
        coming = [request for request, own in scheduler.waiting if own == plan]
        if not coming:
            return
        rows = len(coming) + len(scheduler.running) + (scheduler.chunked is not None)
        self.reserve(plan, rows, max(len(each.prompt_ids) + each.limit(context) for each in coming))
        if self._is_auto(plan):
            self._costs.prepare(plan, coming, rows)

    def _is_auto(self, plan: DraftPlan) -> bool:
        return bool(self.parts) and not plan.draft_tokens

    def _place(self) -> None:
        self.runner.place(list(self.scheduler.running), self.scheduler.chunked, self.scheduler.pool.size)

    def _prefill(self, prefill: Prefill, timing: Timing) -> list[Update]:
        start = perf_counter()
        self._place()
        firsts = self.runner.prefill(prefill)
        synchronize(self.target.device)
        now = perf_counter()
        updates = {running: self._extend(running, [token], now) for running, token in firsts}
        for running, end in prefill.chunks:
            self.scheduler.publish(running)
            if end == running.prefill_length:
                running.indexes = {part: lookup.open(running.tokens()) for part, lookup in self.lookups.items()}
        self._retire(updates)
        timing.prefill_seconds += perf_counter() - start
        return list(updates.values())

    def _round(self, timing: Timing) -> list[Update]:
        start, runner, plan, captures = perf_counter(), self.runner, self.scheduler.plan, self.runner.captures
        self.scheduler.schedule_round()
        if not self.scheduler.running:
            return []
        self._place()
        self._variants.before_round(runner)
        with Stopwatch(self.target.device) as drafting:
            costs = self._costs.of_round(plan) if self._is_auto(plan) else None
            controller = DraftController(runner, self.lookups, self._policy(plan), costs, plan)
            draft = controller.draft()
        # In a plain round with one drafter and a fixed length, this is the only host read.
        outcomes = self._variants.verify(runner, draft, plan).tolist()[: len(runner.running)]
        captured = runner.captures > captures
        emitted = [tokens[: 1 if plan.probe else accepted + 1] for _, accepted, *tokens in outcomes]
        controller.learn(emitted, [outcome[1] for outcome in outcomes], timed=not captured)
        updates, now = {}, perf_counter()
        for running, (drafted, accepted, *_), tokens in zip(runner.running, outcomes, emitted, strict=True):
            update = updates[running] = self._extend(running, tokens, now)
            running.length += update.end - update.start
            # Drafts past a stop token would never be used. Those past the length limit would, and engines count them.
            accepted = min(accepted, update.end - update.start) if update.finish == "stop" else accepted
            update.answer.rounds.append(Round(drafted, accepted, controller.choice.part))
        self._retire(updates)
        timing.captured |= captured
        timing.draft_seconds += drafting.seconds
        timing.decode_seconds += perf_counter() - start
        return list(updates.values())

    def _policy(self, plan: DraftPlan) -> DraftPolicy:
        if plan not in self._policies:
            lengths: list[Sequence[int]] = [range(1, part.longest + 1) for part in self.parts]
            if plan.draft_tokens:
                lengths = [[plan.draft_tokens] for _ in self.parts]
            elif self.graphs:
                lengths = [coarse_lengths(part.longest)[1:] for part in self.parts]
            self._policies[plan] = DraftPolicy(lengths, self.runner.shape.params)
        return self._policies[plan]

    def _extend(self, running: RunningRequest, tokens: list[int], now: float) -> Update:
        """Append accepted drafts and then the bonus token to an answer, until it ends."""
        request, answer = running.request, running.request.answer
        start = len(answer.token_ids)
        for count, token in enumerate(tokens, 1):
            if answer.finish:
                break
            try:
                request.append(token, self.target.stop_tokens, self.target.context)
            except Exception as error:  # It touches nothing but this request.
                request.fail(error)
                break
            answer.arrivals.append(now - request.start)
            answer.from_draft.append(count < len(tokens))
        return Update(request, start, len(answer.token_ids), answer.finish)

    def _retire(self, updates: dict[RunningRequest, Update]) -> None:
        """Let the finished requests go, with their states if those are kept."""
        taps = self.options.keep_taps
        for running, update in updates.items():
            if update.finish is None:
                continue
            if update.answer.error is None:
                if taps is not None:
                    states = self.runner.storage.states([block.id for block in running.blocks], running.length, taps)
                    update.answer.states = states.to("cpu", STATES_DTYPE)
                for lookup in self.lookups.values():
                    lookup.remember(update.answer.token_ids)
            self.scheduler.remove(running.request)
