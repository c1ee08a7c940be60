"""Attention for sequences laid end to end, as in a prefill. Shapes: T tokens in all, D head size."""

import logging
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from specdec.ops import varlen
from specdec.ops.attention import PLAIN, Recurrence, Scoring, causal_attention, varying_shapes
from specdec.ops.indexing import ranges
from specdec.ops.kv_cache import BLOCK_SIZE, KVCache, Slots, blocks_for, locate
from specdec.support.hardware import send

log = logging.getLogger(__name__)


class Segment(NamedTuple):
    """One sequence of a packed call. With a cache, it continues the first `past` positions of `row`."""

    length: int
    row: int = 0
    past: int = 0


def rows_and_positions(segments: Sequence[Segment], device: torch.device) -> tuple[Tensor, Tensor]:
    """The row and the position of each of the segments' tokens, [T] each."""
    lengths, rows, pasts = torch.tensor(segments).T
    row, position = send(torch.stack([rows.repeat_interleave(lengths), ranges(pasts, lengths)]), device)
    return row, position


def set_lengths(cache: KVCache, segments: Sequence[Segment]) -> None:
    """Set each segment's row to end where the segment does."""
    rows, ends = send(torch.tensor([(row, past + length) for length, row, past in segments]), cache.length.device).T
    cache.length[rows] = ends


@cache
def _warn_of_separate_calls(reason: str) -> None:
    log.warning("Each prompt or sample gets an attention call of its own, which is slower: %s.", reason)


def _takes_one_call(q: Tensor, v: Tensor, scoring: Scoring) -> bool:
    if q.requires_grad or q.device.type not in varlen.DEVICES:
        return False
    reason = varlen.obstacle(q, v) if scoring.softcap is None else "torch's FlashAttention cannot cap scores"
    if reason:
        _warn_of_separate_calls(reason)
    return not reason


class PackedAttention:
    """Sequences laid end to end in one row, each blind to the others.

    With a cache, each continues its past there, and is stored too. Without `store` the cache is only read.
    """

    all_causal = True

    def __init__(
        self, segments: Sequence[Segment], device: torch.device, cache: KVCache | None = None, store: bool = True
    ) -> None:
        rows, positions = rows_and_positions(segments, device)
        self.positions = positions[None]
        self.segments, self._cache = segments, cache
        self.slots: Slots | None = locate(cache.table, positions, rows) if cache is not None and store else None
        """Where the tokens are stored, if they are."""
        spans = [Segment(blocks_for(past), row) for _, row, past in segments]
        self._past_starts = [BLOCK_SIZE * start for start in accumulate((span.length for span in spans), initial=0)]
        self._past_blocks = None
        if cache is not None and self._past_starts[-1]:
            self._past_blocks = cache.table[rows_and_positions(spans, device)]

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN) -> Tensor:
        with varying_shapes(q.device):
            return self._attend(layer, q, k, v, scoring)

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        past = None
        if self._cache is not None and self.slots is not None:
            self._cache.write(layer, self.slots, k[0].transpose(0, 1), v[0].transpose(0, 1))
        if self._cache is not None and self._past_blocks is not None:
            past = self._cache.read(layer, self._past_blocks)
        # FlashAttention knows only windows that slide. Within the first chunk the two agree.
        crosses = scoring.chunked and any(each.past + each.length > (scoring.window or 0) for each in self.segments)
        together = self.all_causal and not crosses and _takes_one_call(q, v, scoring)
        return (self._together if together else self._apart)(q, k, v, past, scoring)

    @cached_property
    def _varlen(self) -> varlen.Varlen:
        lengths, _, pasts = zip(*self.segments, strict=True)
        return varlen.Varlen(lengths, pasts, self._past_starts, self.positions.device)

    def _together(self, q: Tensor, k: Tensor, v: Tensor, past: Sequence[Tensor] | None, scoring: Scoring) -> Tensor:
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        if past is not None:
            k, v = self._varlen.after_past(past[0], k), self._varlen.after_past(past[1], v)
        return self._varlen.attend(q, k, v, scoring.scale, scoring.window, scoring.sinks)[None]

    def _apart(self, q: Tensor, k: Tensor, v: Tensor, past: Sequence[Tensor] | None, scoring: Scoring) -> Tensor:
        lengths = [segment.length for segment in self.segments]
        parts = zip(*(x.split(lengths, 2) for x in (q, k, v)), strict=True)
        outputs = []
        for number, (queries, keys, values) in enumerate(parts):
            segment, start = self.segments[number], self._past_starts[number]
            if past is not None and segment.past:
                old_keys, old_values = (x[None, start : start + segment.past].transpose(1, 2) for x in past)
                keys, values = torch.cat([old_keys, keys], 2), torch.cat([old_values, values], 2)
            outputs.append(self.within_sequence(number, queries, keys, values, scoring))
        return torch.cat(outputs, 1)

    def within_sequence(self, number: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        return causal_attention(q, k, v, scoring)

    def recur(self, layer: int, recurrence: Recurrence, inputs: list[Tensor]) -> Tensor:
        """A segment with a `past` continues from its row's state."""
        lengths = [segment.length for segment in self.segments]
        outputs = []
        for segment, *own in zip(self.segments, *(x.split(lengths, 1) for x in inputs), strict=True):
            state = recurrence.empty_state(own)
            if self._cache is not None and segment.past:
                state = [part[segment.row, None] for part in self._cache.recurrent[layer]]
            output, state = recurrence.scan(state, own, None)
            outputs.append(output)
            if self._cache is not None and self.slots is not None:
                for part, new in zip(self._cache.recurrent[layer], state, strict=True):
                    part[segment.row] = new[0]
        return torch.cat(outputs, 1)
