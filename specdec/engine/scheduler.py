"""The host's view of one call: which prompts wait, and which row each running answer is in."""

import time
from collections import deque
from dataclasses import dataclass
from itertools import takewhile

from torch import Tensor

from specdec.engine.adaptive.controller import Drafting
from specdec.engine.requests import Answer, Round, Settings, Update
from specdec.engine.round import Plan
from specdec.support.hardware import Stopwatch, synchronize
from specdec.target.model import STATES_DTYPE

PREFILL_TOKENS = 4096
"""Prompts are packed into one prefill call up to this many tokens."""
SHORTEST_SHARED_PREFIX = 8


@dataclass
class Timing:
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    draft_seconds: float = 0.0
    """The part of `decode_seconds` that went into drafting."""
    captured: bool = False
    """Whether the time includes building a graph, and so says nothing of speed."""


class Call:
    def __init__(
        self, drafting: Drafting, prompts: list[list[int]], settings: Settings, plan: Plan, timing: Timing
    ) -> None:
        self.drafting, self.settings, self.plan, self.timing = drafting, settings, plan, timing
        batch = self.batch = drafting.batch
        self.rows = min(settings.batch_size, len(prompts), batch.room.rows)
        self.stops = set(batch.target.stop_tokens if settings.stop_tokens is None else settings.stop_tokens)
        self.waiting = deque(enumerate(prompts))
        self.active: dict[int, tuple[int, Answer]] = {}
        start = self.start = time.perf_counter()
        # Decoding overwrites a recurrent state, so a row of a hybrid cannot keep a prefix for its next request.
        batch.start([] if batch.target.hybrid else _shared_prefix(prompts), settings.seed, plan)
        timing.prefill_seconds += time.perf_counter() - start

    def should_admit(self) -> bool:
        """A prefill reads all the weights, so a large batch lets a few rows fall free first."""
        return bool(self.waiting) and self.rows - len(self.active) >= min(max(1, self.rows // 16), len(self.waiting))

    def admit(self) -> list[Update]:
        start = time.perf_counter()
        prompts: dict[int, list[int]] = {}
        tokens = 0
        for row in sorted(set(range(self.rows)) - self.active.keys()):
            if not self.waiting or (prompts and tokens + len(self.waiting[0][1]) > PREFILL_TOKENS):
                break
            index, prompts[row] = self.waiting.popleft()
            self.active[row] = index, Answer(prompts[row])
            tokens += len(prompts[row])
        first, states = self.batch.admit({row: (self.active[row][0], prompts[row]) for row in prompts}, self.plan)
        updates = []
        for row, token, kept in zip(prompts, first, states, strict=True):
            if kept is not None:
                self.active[row][1].states.append(_stored(kept))
            self.drafting.open(row, [*prompts[row], token])
            updates.append(self._extend(row, [token]))
        synchronize(self.batch.target.device)
        self.timing.prefill_seconds += time.perf_counter() - start
        return updates

    def advance(self) -> list[Update]:
        start, graphs = time.perf_counter(), self.batch.graph_count
        if not self.waiting:
            self._close_gaps()
        lengths = {row: len(each.prompt_ids) + len(each.token_ids) - 1 for row, (_, each) in self.active.items()}
        with Stopwatch(self.batch.target.device) as drafting:
            draft = self.drafting.draft(lengths)
        outcome = self.batch.verify(draft, lengths, self.plan)
        summary = outcome.summary.tolist()  # With a fixed length and one drafter, the round's only host read.
        states = None if outcome.states is None else _stored(outcome.states)
        captured = self.batch.graph_count > graphs
        emitted = {row: summary[row][2 : 3 if self.plan.probe else 3 + summary[row][1]] for row in lengths}
        self.drafting.learn(emitted, [summary[row][1] for row in lengths], timed=not captured)
        updates = []
        for row, tokens in emitted.items():
            update, (drafted, accepted) = self._extend(row, tokens), summary[row][:2]
            # Drafts past a stop token would never be used. Those past the length limit would, and engines count them.
            accepted = min(accepted, update.added) if update.answer.finish == "stop" else accepted
            update.answer.rounds.append(Round(drafted, accepted, self.drafting.choice.part))
            if states is not None:
                update.answer.states.append(states[row, : update.added])
            updates.append(update)
        self.timing.captured |= captured
        self.timing.draft_seconds += drafting.seconds
        self.timing.decode_seconds += time.perf_counter() - start
        return updates

    def _close_gaps(self) -> None:
        """With nothing left to admit, move the last rows into idle ones so that the round shrinks."""
        for row in range(len(self.active)):
            if row not in self.active:
                last = max(self.active)
                self.batch.move(last, row)
                self.drafting.move(last, row)
                self.active[row] = self.active.pop(last)

    def _extend(self, row: int, tokens: list[int]) -> Update:
        """Append accepted drafts and the target's own token, up to a stop token or the limit."""
        index, answer = self.active[row]
        limit = min(self.settings.max_new_tokens, self.batch.target.context - len(answer.prompt_ids))
        now = time.perf_counter() - self.start
        for added, token in enumerate(tokens, 1):
            answer.token_ids.append(token)
            answer.arrivals.append(now)
            answer.from_draft.append(added < len(tokens))
            if token in self.stops or len(answer.token_ids) == limit:
                answer.finish = "stop" if token in self.stops else "length"
                self.batch.release(row)
                self.drafting.close(row, answer.token_ids)
                del self.active[row]
                break
        return Update(index, answer, added)


def _stored(states: Tensor) -> Tensor:
    return states.to("cpu", STATES_DTYPE, copy=True)


def _shared_prefix(prompts: list[list[int]]) -> list[int]:
    """What all prompts start with, such as a system prompt. Each keeps at least one token of its own."""
    if len(prompts) < 2:
        return []
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(min(prompts), max(prompts), strict=False))
    prefix = [token for token, _ in pairs][: min(map(len, prompts)) - 1]
    return prefix if len(prefix) >= SHORTEST_SHARED_PREFIX else []
