"""Which requests run in the next step, and in which blocks. The scheduler touches no tensor."""

from collections import deque
from typing import NamedTuple

import numpy as np

from specdec.engine.blocks import BlockPool, KVCacheBlock, Match
from specdec.engine.forecast import UsageForecast
from specdec.engine.requests import DraftPlan, Request
from specdec.engine.running import RunningRequest
from specdec.ops.kv_cache import BLOCK_SIZE, blocks_for

PREFILL_TOKENS = 4096
"""The most new tokens in one prefill. Short prompts are packed up to it, and a longer one is read in chunks."""
PREFILL_CONTEXT = 4 * PREFILL_TOKENS
"""The most tokens in one prefill with the cached ones counted, since each prompt attends to a copy of those."""
WORTH_WAITING = 16
"""A prompt waits for the next prefill, if another in this one is about to cache this many of its tokens."""
REFILL_SHARE = 16
"""A prefill reads all the weights, so a full batch first lets one in this many of its rows fall free."""


class Prefill(NamedTuple):
    chunks: list[tuple[RunningRequest, int]]
    """Each request, and the position up to which it is read."""
    copies: list[tuple[int, int]]
    """The blocks to copy first, as pairs of ids."""


class Scheduler:
    """First come, first served. Prefills go before rounds, except that a chunked prompt takes turns with them.

    A `bounded` pool keeps its size, and when it is full the youngest request is preempted: it gives up its blocks,
    and waits to be read again. Any other pool doubles.
    """

    def __init__(self, pool: BlockPool, bounded: bool, context: int, caches_prefixes: bool) -> None:
        self.pool, self._bounded, self._context, self._caches_prefixes = pool, bounded, context, caches_prefixes
        self.forecast = UsageForecast()
        self.waiting: deque[tuple[Request, DraftPlan]] = deque()
        self.running: list[RunningRequest] = []
        """In the order of their rows, with no gaps."""
        self.chunked: RunningRequest | None = None
        """A request whose prefill has chunks left. It has no row in rounds yet."""
        self.plan, self.rows, self.scratch = DraftPlan(), 0, 0
        """What the runner is set up for. `scratch` is how many slots past a row's length a round may write."""
        self._admitted: dict[Request, RunningRequest] = {}
        """The oldest come first."""
        self._departures_awaited = 0
        self._round_is_due = False

    def set_up(self, plan: DraftPlan, rows: int, scratch: int) -> None:
        """Follow a runner whose rows have been built anew."""
        assert self.idle
        self.plan, self.rows, self.scratch = plan, rows, scratch

    @property
    def idle(self) -> bool:
        return not self._admitted

    def schedule_prefill(self) -> Prefill | None:
        """The next step's prefill, or None if the next step is a round."""
        if self._round_is_due and self.running:
            return None
        prefill = Prefill([], [])
        if self.chunked is not None:
            self._add_chunk(prefill, self.chunked)
        elif self._departures_awaited <= 0 or self.idle:
            self._admit(prefill)
        self._round_is_due = self.chunked is not None
        return prefill if prefill.chunks else None

    def schedule_round(self) -> None:
        """Give every running request the blocks that its next round may write."""
        self._round_is_due = False
        while True:
            lacks = [blocks_for(each.length + self.scratch) - len(each.blocks) for each in self.running]
            if self._make_room(sum(lack for lack in lacks if lack > 0), forced=len(self._admitted) == 1):
                break
            self.preempt(next(reversed(self._admitted.values())))
            self._await_departures()
        for each, lack in zip(self.running, lacks, strict=True):
            if lack > 0:
                each.blocks += self.pool.allocate(lack)

    def publish(self, running: RunningRequest) -> None:
        """Put what has been computed for a request into the prefix cache."""
        if self._caches_prefixes:
            drafted = min(running.drafted.values(), default=0)
            self.pool.publish(running.blocks, running.request.cache_keys(), running.length, drafted)

    def remove(self, request: Request) -> None:
        """Free all that a finished or aborted request holds."""
        if request in self._admitted:
            self._release(self._admitted[request])
            self._departures_awaited -= 1
        else:
            self.waiting = deque(entry for entry in self.waiting if entry[0] is not request)

    def preempt(self, running: RunningRequest) -> None:
        self._release(running)
        self.waiting.appendleft((running.request, self.plan))

    def preempt_all(self) -> None:
        for running in reversed(list(self._admitted.values())):
            self.preempt(running)

    def borrow(self, count: int) -> list[KVCacheBlock]:
        """Up to `count` blocks, for timing rounds on. The caller releases them."""
        self._make_room(count, forced=False)
        return self.pool.allocate(min(count, self.pool.available))

    def _release(self, running: RunningRequest) -> None:
        self.publish(running)
        self.pool.release(running.blocks)
        del self._admitted[running.request]
        if running is self.chunked:
            self.chunked = None
            return
        # The last row fills the gap, so that only one row's state has to move.
        row, last = self.running.index(running), self.running.pop()
        if last is not running:
            self.running[row] = last

    def _admit(self, prefill: Prefill) -> None:
        """Move waiting requests into the prefill, for as long as there are rows, blocks and tokens left."""
        deferred: list[tuple[Request, DraftPlan]] = []
        coming, new_tokens, all_tokens = set(), 0, 0
        self._departures_awaited = 0
        while self.waiting and self.waiting[0][1] == self.plan and self.chunked is None:
            if len(self.running) + len(deferred) >= self.rows:
                if not deferred:
                    self._await_departures()
                break
            request = self.waiting[0][0]
            tokens = request.cache_keys()[: -1 if request.answer.token_ids else None]
            match = self.pool.match(tokens)
            start = hash(tuple(tokens[: match.length + WORTH_WAITING]))
            if self._caches_prefixes and start in coming and len(tokens) - match.length >= WORTH_WAITING:
                deferred.append(self.waiting.popleft())
                continue
            new_tokens, all_tokens = new_tokens + len(tokens) - match.length, all_tokens + len(tokens)
            if prefill.chunks and (new_tokens > PREFILL_TOKENS or all_tokens > PREFILL_CONTEXT):
                break
            if not self._take_blocks(prefill, request, match, len(tokens)):
                self._await_departures()
                break
            self.waiting.popleft()
            coming.add(start)
        self.waiting.extendleft(reversed(deferred))

    def _take_blocks(self, prefill: Prefill, request: Request, match: Match, length: int) -> bool:
        """Admit a request whose prefill covers `length` positions. Returns False if the cache has no room for it."""
        shared = len(match.shared)
        running = RunningRequest(request, list(match.shared), match.length, length, shared, match.drafted)
        lack = blocks_for(length + self.scratch) - shared
        self.pool.hold(match)
        if not (self.idle or self._will_fit(running)) or not self._make_room(lack, forced=self.idle):
            self.pool.release(match.shared)
            return False
        running.blocks += self.pool.allocate(lack)
        if match.partial is not None:
            prefill.copies.append((match.partial.id, running.blocks[shared].id))
        self._admitted[request] = running
        self._add_chunk(prefill, running)
        return True

    def _add_chunk(self, prefill: Prefill, running: RunningRequest) -> None:
        end = min(running.prefill_length, running.length + PREFILL_TOKENS)
        # The tokens of an image may all see each other, so no chunk ends inside one.
        end = next((image.end for image in running.request.images if image.start < end < image.end), end)
        prefill.chunks.append((running, end))
        self.chunked = running if end < running.prefill_length else None
        if self.chunked is None:
            self.running.append(running)

    def _will_fit(self, newcomer: RunningRequest) -> bool:
        """Whether the cache is expected to hold every answer to its end, with this one among them."""
        if not self._bounded:
            return True
        every = [*self._admitted.values(), newcomer]
        held = [max(each.length, each.prefill_length) + self.scratch - BLOCK_SIZE * each.shared for each in every]
        remaining = [each.request.limit(self._context) - len(each.request.answer.token_ids) for each in every]
        # These are the blocks of cached prefixes whose first owner has left.
        common = self.pool.held - sum(len(each.blocks) - each.shared for each in every)
        return common + self.forecast.peak(np.array(held), np.array(remaining)) <= self.pool.size

    def _make_room(self, count: int, forced: bool) -> bool:
        """Whether `count` blocks are available. Even a bounded pool grows by a lone request's scratch, if `forced`."""
        needed = self.pool.held + count
        if needed > self.pool.size and (forced or not self._bounded):
            self.pool.grow(needed if self._bounded else max(needed, 2 * self.pool.size))
        return needed <= self.pool.size

    def _await_departures(self) -> None:
        self._departures_awaited = max(1, min(len(self.running) // REFILL_SHARE, len(self.waiting)))
