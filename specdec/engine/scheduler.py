"""Decide which requests run in the next step, and in which blocks. It touches no tensor."""

from collections import deque
from typing import NamedTuple

import numpy as np

from specdec.engine.blocks import BlockPool, KVCacheBlock, PrefixMatch
from specdec.engine.forecast import UsageForecast
from specdec.engine.requests import DraftPlan, Request
from specdec.engine.running import RunningRequest
from specdec.ops.kv_cache import BLOCK_SIZE, blocks_for

PREFILL_TOKENS = 4096
"""The most new tokens in one prefill. Prompts are packed up to it, and longer ones chunked."""
PREFILL_CONTEXT = 4 * PREFILL_TOKENS
"""The most tokens in one prefill, counting cached ones, since each prompt attends to a copy."""
MIN_SHARED_TO_DEFER = 16
"""A prompt waits for the next prefill if another in this one will cache this many of its tokens."""
REFILL_DIVISOR = 16
"""A prefill reads all the weights, so a full batch waits until one in this many rows is free."""


class Prefill(NamedTuple):
    """The work of one prefill step."""

    chunks: list[tuple[RunningRequest, int]]
    """Each request, and the position up to which it is prefilled."""
    copies: list[tuple[int, int]]
    """The blocks to copy first, as (source, destination) ids."""


class Scheduler:
    """A first-come, first-served scheduler with chunked prefill, prefix caching and preemption.

    Prefills go before rounds, except that a chunked prompt alternates with them. A `bounded` pool
    keeps its size. When it is full, the youngest request is preempted: it gives up its blocks, and
    waits to be prefilled again. Any other pool doubles.
    """

    def __init__(
        self, pool: BlockPool, bounded: bool, max_model_len: int, prefix_caching: bool
    ) -> None:
        self.pool = pool
        self.forecast = UsageForecast()
        self.waiting: deque[tuple[Request, DraftPlan]] = deque()
        self.running: list[RunningRequest] = []
        """In the order of their rows, with no gaps."""
        self.chunked: RunningRequest | None = None
        """A request whose prefill has chunks left. It does not take part in rounds yet."""
        self.plan = DraftPlan()
        """The draft plan that the runner is set up for. Only requests with this plan can run."""
        self.max_running = 0
        """The number of rows that the runner has."""
        self.scratch_slots = 0
        """How many slots past a request's length a round may write."""
        self._bounded = bounded
        self._max_model_len = max_model_len
        self._prefix_caching = prefix_caching
        self._admitted: dict[Request, RunningRequest] = {}
        """The running and the chunked requests, oldest first."""
        self._finishes_before_admitting = 0
        self._round_is_due = False

    def set_up(self, plan: DraftPlan, max_running: int, scratch_slots: int) -> None:
        """Record the plan and the sizes that the runner is being rebuilt for, while it is idle."""
        assert self.idle
        self.plan = plan
        self.max_running = max_running
        self.scratch_slots = scratch_slots

    @property
    def idle(self) -> bool:
        """Whether no request is admitted, although some may be waiting."""
        return not self._admitted

    def schedule_prefill(self) -> Prefill | None:
        """Admit requests and return the next step's prefill, or None if that step is a round."""
        if self._round_is_due and self.running:
            return None
        prefill = Prefill([], [])
        if self.chunked is not None:
            self._add_chunk(prefill, self.chunked)
        elif self._finishes_before_admitting <= 0 or self.idle:
            self._admit_waiting(prefill)
        self._round_is_due = self.chunked is not None
        return prefill if prefill.chunks else None

    def schedule_round(self) -> None:
        """Allocate the blocks that the next round may write, preempting requests if need be."""
        self._round_is_due = False
        while True:
            missing = [
                blocks_for(running.length + self.scratch_slots) - len(running.blocks)
                for running in self.running
            ]
            total = sum(count for count in missing if count > 0)
            if self._make_room(total, force=len(self._admitted) == 1):
                break
            youngest = next(reversed(self._admitted.values()))
            self.preempt(youngest)
            self._pause_admission()
        for running, count in zip(self.running, missing, strict=True):
            if count > 0:
                running.blocks += self.pool.allocate(count)

    def cache_blocks(self, running: RunningRequest) -> None:
        """Add a request's computed positions to the prefix cache, if prefix caching is on."""
        if self._prefix_caching:
            drafted = min(running.drafter_lengths.values(), default=0)
            self.pool.publish(running.blocks, running.request.cache_keys(), running.length, drafted)

    def remove(self, request: Request) -> None:
        """Remove a finished or aborted request, and free its row and blocks if it has any."""
        if request in self._admitted:
            self._release(self._admitted[request])
            self._finishes_before_admitting -= 1
        else:
            self.waiting = deque(entry for entry in self.waiting if entry[0] is not request)

    def preempt(self, running: RunningRequest) -> None:
        """Free a request's row and blocks, and put it at the front of the waiting queue."""
        self._release(running)
        self.waiting.appendleft((running.request, self.plan))

    def preempt_all(self) -> None:
        """Preempt every admitted request, so that they wait in their order of admission."""
        for running in reversed(list(self._admitted.values())):
            self.preempt(running)

    def borrow_blocks(self, count: int) -> list[KVCacheBlock]:
        """Allocate up to `count` blocks for timing dummy rounds. The caller releases them."""
        self._make_room(count, force=False)
        return self.pool.allocate(min(count, self.pool.num_available))

    def _release(self, running: RunningRequest) -> None:
        """Cache an admitted request's blocks, release them, and give up its row."""
        self.cache_blocks(running)
        self.pool.release(running.blocks)
        del self._admitted[running.request]
        if running is self.chunked:
            self.chunked = None
            return
        # The last row fills the gap, so that only one row's state has to move.
        row = self.running.index(running)
        last = self.running.pop()
        if last is not running:
            self.running[row] = last

    def _admit_waiting(self, prefill: Prefill) -> None:
        """Move waiting requests into `prefill`, as long as rows, blocks and token budget remain."""
        deferred: list[tuple[Request, DraftPlan]] = []
        scheduled_prefixes = set()
        new_tokens = 0
        total_tokens = 0
        self._finishes_before_admitting = 0
        while self.waiting and self.waiting[0][1] == self.plan and self.chunked is None:
            if len(self.running) + len(deferred) >= self.max_running:
                if not deferred:
                    self._pause_admission()
                break
            request = self.waiting[0][0]
            tokens = request.cache_keys()
            if request.output.token_ids:
                tokens = tokens[:-1]  # A resumed request's newest token is its next round's root.
            match = self.pool.match(tokens)
            num_uncached = len(tokens) - match.length
            prefix = hash(tuple(tokens[: match.length + MIN_SHARED_TO_DEFER]))
            shares_prefix = prefix in scheduled_prefixes and num_uncached >= MIN_SHARED_TO_DEFER
            if self._prefix_caching and shares_prefix:
                deferred.append(self.waiting.popleft())
                continue
            new_tokens += num_uncached
            total_tokens += len(tokens)
            if prefill.chunks and (new_tokens > PREFILL_TOKENS or total_tokens > PREFILL_CONTEXT):
                break
            if not self._try_admit(prefill, request, match, len(tokens)):
                self._pause_admission()
                break
            self.waiting.popleft()
            scheduled_prefixes.add(prefix)
        self.waiting.extendleft(reversed(deferred))

    def _try_admit(
        self, prefill: Prefill, request: Request, match: PrefixMatch, prefill_length: int
    ) -> bool:
        """Give a request its blocks and add it to `prefill`; return False if they do not fit."""
        num_shared = len(match.shared)
        running = RunningRequest(
            request, list(match.shared), match.length, prefill_length, num_shared, match.drafted
        )
        num_new = blocks_for(prefill_length + self.scratch_slots) - num_shared
        self.pool.hold(match)
        will_fit = self.idle or self._will_fit(running)
        if not (will_fit and self._make_room(num_new, force=self.idle)):
            self.pool.release(match.shared)
            return False
        running.blocks += self.pool.allocate(num_new)
        if match.partial is not None:
            prefill.copies.append((match.partial.id, running.blocks[num_shared].id))
        self._admitted[request] = running
        self._add_chunk(prefill, running)
        return True

    def _add_chunk(self, prefill: Prefill, running: RunningRequest) -> None:
        """Add a request's next chunk to `prefill`. With the last one it joins `running`."""
        end = min(running.prefill_length, running.length + PREFILL_TOKENS)
        # The tokens of an image may all attend to each other, so no chunk ends inside one.
        for image in running.request.images:
            if image.start < end < image.end:
                end = image.end
                break
        prefill.chunks.append((running, end))
        self.chunked = running if end < running.prefill_length else None
        if self.chunked is None:
            self.running.append(running)

    def _will_fit(self, candidate: RunningRequest) -> bool:
        """Forecast whether the KV cache can hold all admitted requests and `candidate`.

        This covers the time until they finish. It is always true if the pool can grow.
        """
        if not self._bounded:
            return True
        held_slots = []
        remaining_tokens = []
        private_blocks = 0
        for running in (*self._admitted.values(), candidate):
            request = running.request
            slots = max(running.length, running.prefill_length) + self.scratch_slots
            held_slots.append(slots - BLOCK_SIZE * running.num_shared_blocks)
            max_tokens = request.limit(self._max_model_len)
            remaining_tokens.append(max_tokens - len(request.output.token_ids))
            private_blocks += len(running.blocks) - running.num_shared_blocks
        # These are the blocks of cached prefixes whose first owner has left.
        shared_blocks = self.pool.num_used - private_blocks
        peak = self.forecast.peak_blocks(np.array(held_slots), np.array(remaining_tokens))
        return shared_blocks + peak <= self.pool.size

    def _make_room(self, count: int, force: bool) -> bool:
        """Grow the pool if it may grow, and return whether `count` more blocks are available.

        With `force` even a bounded pool grows, so that a lone request's scratch slots always fit.
        """
        needed = self.pool.num_used + count
        if needed > self.pool.size and (force or not self._bounded):
            self.pool.grow(needed if self._bounded else max(needed, 2 * self.pool.size))
        return needed <= self.pool.size

    def _pause_admission(self) -> None:
        """Admit no more requests until enough running ones have finished to be worth a prefill."""
        refill = min(len(self.running) // REFILL_DIVISOR, len(self.waiting))
        self._finishes_before_admitting = max(1, refill)
