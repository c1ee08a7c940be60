"""The one decoding loop: admit prompts into free rows, run a round, hand out its tokens."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from specdec.drafters.interface import DraftParams
from specdec.drafters.lookup import Lookup
from specdec.drafters.parse import Part
from specdec.engine.adaptive.controller import Drafting
from specdec.engine.adaptive.costs import Costs, coarse_lengths, measure_costs
from specdec.engine.adaptive.policy import DraftPolicy
from specdec.engine.requests import Answer, Settings, Update, require_room
from specdec.engine.round import Plan
from specdec.engine.runner import Batch, Room, new_runners, taps_of
from specdec.engine.scheduler import Call, Timing
from specdec.engine.shared import Job, SharedCache
from specdec.errors import SpecdecError
from specdec.ops.cpu_linear import tune_linears
from specdec.target.model import Target

log = logging.getLogger(__name__)


class Engine:
    """Decodes token ids. It keeps its buffers and graphs between calls, and so serves one call at a time.

    Several drafters make a mix. `time_kernels=False` skips choosing CPU kernels by timing them, so that two runs
    agree to the last bit.
    """

    def __init__(self, target: Target, drafter: Part | Sequence[Part] | None = None, time_kernels: bool = True) -> None:
        self.target = target
        self.parts = list(drafter) if isinstance(drafter, Sequence) else [] if drafter is None else [drafter]
        self._lookups = {number: part for number, part in enumerate(self.parts) if isinstance(part, Lookup)}
        self._drafters = {number: part for number, part in enumerate(self.parts) if not isinstance(part, Lookup)}
        self.timing = Timing()
        """Of the latest call."""
        self.graphs = target.tuned and target.device.type == "cuda"
        reasons = [*filter(None, [target.host_read, *(each.host_read for each in self._drafters.values())])]
        if self.graphs and reasons:
            log.warning("Decoding without CUDA graphs, which is slower: %s.", reasons[0])
            self.graphs = False
        self._time_kernels = time_kernels
        self._batch: Batch | None = None
        self._shared: SharedCache | None = None
        self._costs: dict[tuple[int, Plan], Costs] = {}
        self._policy: DraftPolicy | None = None

    @property
    def mode(self) -> str:
        if self.graphs:
            return "cuda-graphs"
        return "tuned" if self.target.tuned else "eager"

    def generate(self, prompts: Sequence[Sequence[int]], settings: Settings) -> list[Answer]:
        answers = {update.prompt: update.answer for update in self.stream(prompts, settings)}
        return [answers[index] for index in range(len(prompts))]

    def stream(
        self, prompts: Sequence[Sequence[int]], settings: Settings, keep_taps: tuple[int, ...] | None = None
    ) -> Iterator[Update]:
        """Yield each answer whenever it grows. With `keep_taps`, answers also carry the target's states."""
        for prompt in prompts:
            require_room(len(prompt), self.target.context)
            if min(prompt) < 0 or max(prompt) >= self.target.info.vocab_size:
                raise SpecdecError(
                    f"A prompt has token ids outside the target's vocabulary of {self.target.info.vocab_size}. "
                    "Encode it with the target's own tokenizer."
                )
        return self._run([list(prompt) for prompt in prompts], settings, self._plan(settings, keep_taps))

    def _plan(self, settings: Settings, keep_taps: tuple[int, ...] | None = None) -> Plan:
        taps = taps_of(list(self._drafters.values())) or keep_taps or ()
        if keep_taps not in (None, taps):
            raise SpecdecError(f"With this drafter, only its own taps {taps} can be kept.")
        return Plan(settings.sampling, taps, keep_taps is not None, settings.probe)

    def forget(self) -> None:
        """Drop all that earlier answers have taught: the lookups' memory, and each drafter's record."""
        self._policy = None
        for lookup in self._lookups.values():
            lookup.forget()

    def draft_size(self, settings: Settings) -> int:
        """The most tokens that a round can accept."""
        return max((settings.draft_tokens or part.longest for part in self.parts), default=0)

    def share_cache(self, job: Job) -> None:
        """From now on all calls use one cache, each with as many of its batch's rows as fit. For plain decoding."""
        assert not self.parts, "a drafter's buffers are not shared"
        self._batch = self._shared = None
        with self._no_gradients():
            self._shared = SharedCache(self.target, job, self.graphs)

    def reserve(self, prompts: Sequence[Sequence[int]], settings: Settings) -> Batch:
        """Make room for any call on these prompts, so that later calls keep their buffers and graphs."""
        nodes, rated = settings.tree_nodes, settings.draft_tokens is None or len(self.parts) > 1
        if nodes and self._drafters and self.target.hybrid:
            raise SpecdecError("A target with recurrent layers cannot verify a tree. Leave out --tree-nodes.")
        asks = {
            number: DraftParams(settings.draft_tokens or part.longest, settings.sampling, settings.draws, nodes, rated)
            for number, part in self._drafters.items()
        }
        length = min(max(map(len, prompts)) + settings.max_new_tokens, self.target.context)
        widest = max(self.draft_size(settings), (nodes or 0) if asks else 0)
        room = Room(min(settings.batch_size, len(prompts)), length, widest, asks)
        with self._no_gradients():
            if self._shared is not None:
                self._batch = self._shared.batch(length)
            elif self._batch is None or not self._batch.holds(room):
                self._batch, self._costs = None, {}  # Free the old buffers before allocating the new ones.
                runners = new_runners(self.target.device) if self.graphs else None
                self._batch = Batch(self.target, self._drafters, room, runners)
        if self._time_kernels:
            for size in coarse_lengths(widest):
                tune_linears(self.target, room.rows * (size + 1))
            for part in self._drafters.values():
                tune_linears(part.network, room.rows)
        return self._batch

    def _drafting(self, batch: Batch, prompts: list[list[int]], settings: Settings, plan: Plan) -> Drafting:
        fixed = settings.draft_tokens
        lengths = [
            [fixed] if fixed else coarse_lengths(part.longest)[1:] if self.graphs else range(1, part.longest + 1)
            for part in self.parts
        ]
        if self._policy is None or (self._policy.lengths, self._policy.asks) != (lengths, batch.room.asks):
            self._policy = DraftPolicy(lengths, batch.room.asks)
        if fixed or not self.parts:
            return Drafting(batch, self._lookups, self._policy, [])
        rows = min(settings.batch_size, len(prompts))
        length = min(sum(map(len, prompts)) // len(prompts) + settings.max_new_tokens // 2, batch.room.length)
        for count in (1, rows):
            if (count, plan) not in self._costs:
                self._costs[count, plan] = measure_costs(batch, count, length, plan)
        one, full = self._costs[1, plan], self._costs[rows, plan]
        costs = [one.towards(full, min(1, row / max(1, rows - 1))) for row in range(rows)]
        return Drafting(batch, self._lookups, self._policy, costs)

    def _no_gradients(self) -> AbstractContextManager[Any]:
        # Compiled code mutates its inputs, which torch supports best outside inference mode.
        return torch.no_grad() if self.graphs else torch.inference_mode()

    def _run(self, prompts: list[list[int]], settings: Settings, plan: Plan) -> Iterator[Update]:
        if not prompts:
            return
        timing = self.timing = Timing()
        with self._no_gradients():
            drafting = self._drafting(self.reserve(prompts, settings), prompts, settings, plan)
            call = Call(drafting, prompts, settings, plan, timing)
        while call.waiting or call.active:
            if self.timing is not timing:
                raise SpecdecError("A later call has taken over this decoder. Finish one stream before the next.")
            with self._no_gradients():
                updates = call.admit() if call.should_admit() else call.advance()
            yield from updates
