"""Attention for packed sequences, as in a prefill. Shapes: T tokens in all, D head size."""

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
from specdec.support.hardware import copy_to_device

log = logging.getLogger(__name__)


class Segment(NamedTuple):
    """The new tokens of one sequence in a packed batch.

    With a KV cache, they follow the first `past` positions of the request at batch index `row`.
    """

    length: int
    row: int = 0
    past: int = 0


def rows_and_positions(segments: Sequence[Segment], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the batch index and the position of each token of the segments, [T] each."""
    lengths, rows, pasts = torch.tensor(segments).T
    stacked = torch.stack([rows.repeat_interleave(lengths), ranges(pasts, lengths)])
    token_rows, token_positions = copy_to_device(stacked, device)
    return token_rows, token_positions


def set_lengths(cache: KVCache, segments: Sequence[Segment]) -> None:
    """Set each request's length in the cache to where its segment ends."""
    rows_and_ends = torch.tensor([(row, past + length) for length, row, past in segments])
    rows, ends = copy_to_device(rows_and_ends, cache.length.device).T
    cache.length[rows] = ends


@cache
def _warn_of_separate_calls(reason: str) -> None:
    """Warn, once for each reason, that variable-length FlashAttention cannot be used."""
    log.warning(
        "Each prompt or sample gets an attention call of its own, which is slower: %s.", reason
    )


def _takes_one_call(q: Tensor, v: Tensor, scoring: Scoring) -> bool:
    """Return whether variable-length FlashAttention can serve this layer, and warn if a GPU's
    cannot.
    """
    if q.requires_grad or q.device.type not in varlen.DEVICES:
        return False
    reason: str | None = "torch's FlashAttention cannot cap scores"
    if scoring.softcap is None:
        reason = varlen.obstacle(q, v)
    if reason:
        _warn_of_separate_calls(reason)
    return not reason


class PackedAttention:
    """Causal attention over sequences that are packed into one, none of which sees another.

    With a `cache`, each segment also attends to its cached prefix, and its keys and values are
    written there unless `store` is False.
    """

    all_causal = True

    def __init__(
        self,
        segments: Sequence[Segment],
        device: torch.device,
        cache: KVCache | None = None,
        store: bool = True,
    ) -> None:
        rows, positions = rows_and_positions(segments, device)
        self.positions = positions[None]
        self.segments = segments
        self._cache = cache
        self.slots: Slots | None = None
        """The slot mapping of the new tokens, if they are written to the cache."""
        if cache is not None and store:
            self.slots = locate(cache.block_table, positions, rows)
        spans = [Segment(blocks_for(past), row) for _, row, past in segments]
        first_blocks = accumulate((span.length for span in spans), initial=0)
        self._past_starts = [BLOCK_SIZE * block for block in first_blocks]
        self._past_blocks = None
        if cache is not None and self._past_starts[-1]:
            self._past_blocks = cache.block_table[rows_and_positions(spans, device)]

    def __call__(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN
    ) -> Tensor:
        with varying_shapes(q.device):
            return self._attend(layer, q, k, v, scoring)

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """Write the new keys and values to the cache, read the prefixes, and compute attention."""
        past = None
        if self._cache is not None and self.slots is not None:
            self._cache.write(layer, self.slots, k[0].transpose(0, 1), v[0].transpose(0, 1))
        if self._cache is not None and self._past_blocks is not None:
            past = self._cache.read(layer, self._past_blocks)
        # FlashAttention's windows only slide. That equals chunked attention within the first chunk.
        leaves_first_chunk = scoring.chunked and any(
            segment.past + segment.length > (scoring.window or 0) for segment in self.segments
        )
        if self.all_causal and not leaves_first_chunk and _takes_one_call(q, v, scoring):
            return self._attend_varlen(q, k, v, past, scoring)
        return self._attend_separately(q, k, v, past, scoring)

    @cached_property
    def _varlen(self) -> varlen.Varlen:
        """Return FlashAttention's sequence bounds, which all layers share."""
        lengths, _, pasts = zip(*self.segments, strict=True)
        return varlen.Varlen(lengths, pasts, self._past_starts, self.positions.device)

    def _attend_varlen(
        self, q: Tensor, k: Tensor, v: Tensor, past: Sequence[Tensor] | None, scoring: Scoring
    ) -> Tensor:
        """Compute attention for all segments in one FlashAttention call."""
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        if past is not None:
            k, v = self._varlen.after_past(past[0], k), self._varlen.after_past(past[1], v)
        return self._varlen.attend(q, k, v, scoring.scale, scoring.window, scoring.sinks)[None]

    def _attend_separately(
        self, q: Tensor, k: Tensor, v: Tensor, past: Sequence[Tensor] | None, scoring: Scoring
    ) -> Tensor:
        """Compute attention with one call for each segment."""
        lengths = [segment.length for segment in self.segments]
        per_segment = zip(*(x.split(lengths, 2) for x in (q, k, v)), strict=True)
        outputs = []
        for number, (queries, keys, values) in enumerate(per_segment):
            segment = self.segments[number]
            start = self._past_starts[number]
            if past is not None and segment.past:
                prefix = slice(start, start + segment.past)
                past_keys, past_values = (x[None, prefix].transpose(1, 2) for x in past)
                keys = torch.cat([past_keys, keys], 2)
                values = torch.cat([past_values, values], 2)
            outputs.append(self.within_sequence(number, queries, keys, values, scoring))
        return torch.cat(outputs, 1)

    def within_sequence(
        self, number: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring
    ) -> Tensor:
        """Compute attention for segment `number`, whose keys and values include its prefix."""
        return causal_attention(q, k, v, scoring)

    def recur(self, layer: int, recurrence: Recurrence, inputs: list[Tensor]) -> Tensor:
        """Run a recurrent layer on each segment, from its cached state if it has a prefix."""
        lengths = [segment.length for segment in self.segments]
        outputs = []
        split_inputs = (x.split(lengths, 1) for x in inputs)
        for segment, *segment_inputs in zip(self.segments, *split_inputs, strict=True):
            state = recurrence.empty_state(segment_inputs)
            if self._cache is not None and segment.past:
                state = [cached[segment.row, None] for cached in self._cache.recurrent[layer]]
            output, state = recurrence.scan(state, segment_inputs, None)
            outputs.append(output)
            if self._cache is not None and self.slots is not None:
                for cached, new in zip(self._cache.recurrent[layer], state, strict=True):
                    cached[segment.row] = new[0]
        return torch.cat(outputs, 1)
