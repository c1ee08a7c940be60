"""The one decoding loop: admit prompts into free rows, run a round, hand out its tokens."""

import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from specdec.decoder.batch import Batch
from specdec.decoder.requests import Answer, Round, Settings, Update, require_room
from specdec.decoder.round import Plan
from specdec.drafters.base import Drafter
from specdec.errors import SpecdecError
from specdec.hardware import synchronize
from specdec.kernels import tune_linears
from specdec.sampling import Sampling
from specdec.target.model import Target

log = logging.getLogger(__name__)

PREFILL_TOKENS = 4096
"""Prompts are packed into one prefill call up to this many tokens."""
SHORTEST_SHARED_PREFIX = 8
STATES_DTYPE = torch.bfloat16


@dataclass
class Timing:
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    draft_seconds: float | None = None
    """The part of `decode_seconds` that went into drafting, where it can be told apart."""
    captured: bool = False
    """Whether the time includes building a graph, and so says nothing of speed."""


class Decoder:
    """Decodes token ids. It keeps its buffers and graphs between calls, and so serves one call at a time.

    `time_kernels=False` skips choosing CPU kernels by timing them, so that two runs agree to the last bit.
    """

    def __init__(self, target: Target, drafter: Drafter[Any] | None = None, time_kernels: bool = True) -> None:
        self.target, self.drafter = target, drafter
        self.timing = Timing()
        """Of the latest call."""
        self.graphs = target.tuned and target.device.type == "cuda"
        host_read = target.host_read or (drafter and drafter.host_read)
        if self.graphs and host_read:
            log.warning("Decoding without CUDA graphs, which is slower: %s.", host_read)
            self.graphs = False
        self._time_kernels = time_kernels
        self._batch: Batch | None = None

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
        taps = (keep_taps or ()) if self.drafter is None else self.drafter.taps
        if keep_taps not in (None, taps):
            raise SpecdecError(f"With this drafter, only its own taps {taps} can be kept.")
        drafting = settings.sampling if settings.draft_rule == "sample" else Sampling()
        plan = Plan(self.draft_size(settings), settings.sampling, taps, keep_taps is not None, drafting, settings.probe)
        return self._run([list(prompt) for prompt in prompts], settings, plan)

    def forget(self) -> None:
        """Drop what a lookup drafter remembers of earlier answers."""

    def draft_size(self, settings: Settings) -> int:
        return 0 if self.drafter is None else settings.draft_tokens or self.drafter.depth

    def reserve(self, prompts: Sequence[Sequence[int]], settings: Settings) -> Batch:
        """Make room for any call on these prompts, so that later calls keep their buffers and graphs."""
        rows, size = min(settings.batch_size, len(prompts)), self.draft_size(settings)
        length = min(max(map(len, prompts)) + settings.max_new_tokens, self.target.context)
        if self._batch is None or not self._batch.holds(rows, length, size):
            self._batch = None  # Free the old buffers before allocating the new ones.
            with self._no_gradients():
                self._batch = Batch(self.target, self.drafter, rows, length, size, self.graphs)
        if self._time_kernels:
            tune_linears(self.target.body, rows * (size + 1))
            tune_linears(self.target.output, rows * (size + 1))
        return self._batch

    def _no_gradients(self) -> AbstractContextManager[Any]:
        # Compiled code mutates its inputs, which torch supports best outside inference mode.
        return torch.no_grad() if self.graphs else torch.inference_mode()

    def _run(self, prompts: list[list[int]], settings: Settings, plan: Plan) -> Iterator[Update]:
        if not prompts:
            return
        timing = self.timing = Timing()
        with self._no_gradients():
            call = _Call(self.reserve(prompts, settings), prompts, settings, plan, timing)
        while call.waiting or call.active:
            if self.timing is not timing:
                raise SpecdecError("A later call has taken over this decoder. Finish one stream before the next.")
            with self._no_gradients():
                updates = call.admit() if call.should_admit() else call.advance()
            yield from updates


class _Call:
    """The host's view of one call: which prompts wait, and which row each running answer is in."""

    def __init__(self, batch: Batch, prompts: list[list[int]], settings: Settings, plan: Plan, timing: Timing) -> None:
        self.batch, self.settings, self.plan, self.timing = batch, settings, plan, timing
        self.rows = min(settings.batch_size, len(prompts))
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
        first, states = self.batch.admit(prompts, self.plan)
        updates = []
        for row, token, kept in zip(prompts, first, states, strict=True):
            if kept is not None:
                self.active[row][1].states.append(_stored(kept))
            updates.append(self._extend(row, [token]))
        synchronize(self.batch.target.device)
        self.timing.prefill_seconds += time.perf_counter() - start
        return updates

    def advance(self) -> list[Update]:
        start, graphs = time.perf_counter(), len(self.batch.graphs or ())
        if not self.waiting:
            self._close_gaps()
        longest = max(len(answer.prompt_ids) + len(answer.token_ids) for _, answer in self.active.values())
        outcome = self.batch.step(max(self.active) + 1, longest, self.plan)
        summary = outcome.summary.tolist()  # The round's one host read.
        states = None if outcome.states is None else _stored(outcome.states)
        updates = []
        for row in list(self.active):
            drafted, accepted, *tokens = summary[row]
            update = self._extend(row, tokens[: 1 if self.plan.probe else accepted + 1])
            # Drafts past a stop token would never be used. Those past the length limit would, and engines count them.
            stopped = update.answer.finish == "stop"
            update.answer.rounds.append(Round(drafted, min(accepted, update.added) if stopped else accepted))
            if states is not None:
                update.answer.states.append(states[row, : update.added])
            updates.append(update)
        self.timing.captured |= len(self.batch.graphs or ()) > graphs
        self.timing.decode_seconds += time.perf_counter() - start
        return updates

    def _close_gaps(self) -> None:
        """With nothing left to admit, move the last rows into idle ones so that the round shrinks."""
        for row in range(len(self.active)):
            if row not in self.active:
                last = max(self.active)
                self.batch.move(last, row)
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
