"""Who sees whom. Targets and heads compute queries, keys and values; an `Attend` owns the cache and the mask.

Shapes: B rows, T queries, S keys, D head size. Queries, keys and values are [B, heads, T, D].
"""

import logging
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache, cached_property
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from specdec.ops import varlen
from specdec.ops.backends.cpu import RaggedProducts, is_ragged
from specdec.ops.kv_cache import KVCache
from specdec.renamed import takes_old_keywords
from specdec.support.hardware import send

log = logging.getLogger(__name__)

QUERY_BLOCK = 512
"""Explicit masks cover this many queries at a time, which keeps a long prompt's memory linear."""


class Scoring(NamedTuple):
    """How one layer departs from plain causal attention."""

    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None


PLAIN = Scoring()


class Recurrence(Protocol):
    """What a linear-attention or convolution layer does along the sequence. Inputs and output are [B, T, ...]."""

    def empty_state(self, inputs: list[Tensor]) -> list[Tensor]: ...

    def scan(self, state: list[Tensor], inputs: list[Tensor], count: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        """The output, and the state after the first `count` [B] tokens, or after all of them."""


class Attend(Protocol):
    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN) -> Tensor:
        """The attention output, [B, T, heads, D]."""

    def recur(self, layer: int, recurrence: Recurrence, inputs: list[Tensor]) -> Tensor:
        """Run a recurrent layer, from the state that belongs to each sequence."""


def varying_shapes() -> AbstractContextManager[object]:
    """For attention whose lengths keep changing. cuDNN, which some GPUs prefer, builds a new plan for each length."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def bias_from(visible: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """Turn `visible` [B or 1, T, S] into the additive mask that `biased_attention` takes for `q` and `k`."""
    bias = torch.zeros_like(visible, dtype=q.dtype).masked_fill(~visible, -math.inf)
    return bias.repeat(1, q.shape[1] // k.shape[1], 1)[:, None]


def biased_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scoring: Scoring = PLAIN) -> Tensor:
    rows, heads, count, dim = q.shape
    # Query heads that share a key head are stacked as more queries, so keys are read once and never repeated.
    q = q.reshape(rows, k.shape[1], -1, dim)
    if scoring.softcap is None and scoring.sinks is None:
        out = F.scaled_dot_product_attention(q, k, v, attn_mask=bias, scale=scoring.scale)
    else:
        out = _weights(q @ k.transpose(2, 3), dim, bias, scoring).to(v.dtype) @ v
    return out.reshape(rows, heads, count, -1).transpose(1, 2)


def _weights(products: Tensor, dim: int, bias: Tensor, scoring: Scoring) -> Tensor:
    """Attention weights, given the products [B, key heads, stacked queries, S] of queries and keys of size `dim`."""
    scores = products.float() * (dim**-0.5 if scoring.scale is None else scoring.scale)
    if scoring.softcap is not None:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    scores = scores + bias
    if scoring.sinks is None:
        return scores.softmax(-1)
    rows, heads, queries, _ = scores.shape
    sinks = scoring.sinks.float().repeat_interleave(heads * queries // len(scoring.sinks))
    return torch.cat([scores, sinks.view(heads, queries, 1).expand(rows, -1, -1, -1)], -1).softmax(-1)[..., :-1]


def chain_mask(count: int, device: torch.device) -> Tensor:
    nodes = torch.arange(count, device=device)
    return (nodes <= nodes[:, None])[None]


class CachedAttention:
    """T new tokens in every row of a cache, with fixed shapes and no host read.

    `slots` is arange(S) for some S that covers the longest row and the new tokens; attention looks no further.
    `lineage` [B or 1, N, N] says who sees whom among the N slots past the cache's length. The new tokens are the last
    `fresh` of them, or all; the others are earlier guesses.
    """

    @takes_old_keywords
    def __init__(self, cache: KVCache, slots: Tensor, tree_mask: Tensor, fresh: int | None = None) -> None:
        rows, total = cache.length.shape[0], tree_mask.shape[1]
        first, start = total - (fresh or total), cache.length[:, None]
        positions = start + tree_mask.sum(-1) - 1
        self.positions = positions[:, first:]
        self._cache = cache
        self._rows = torch.arange(rows, device=slots.device)[:, None]
        self._written = start + torch.arange(first, total, device=slots.device)
        node = (slots - start).clamp(0, total - 1)
        old, new = slots < start, slots < start + total
        related = tree_mask[:, first:].expand(rows, -1, -1).gather(2, node[:, None].expand(-1, total - first, -1))
        self._visible = old[:, None] | (new[:, None] & related)
        self._key_positions = torch.where(old, slots, positions.gather(1, node))
        self._biases: dict[tuple[int | None, int], Tensor] = {}
        self._ragged: RaggedProducts | None = None
        self._scans: list[tuple[list[Tensor], Recurrence, list[Tensor], list[Tensor]]] = []

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN) -> Tensor:
        keys, values = self._cache.keys[layer], self._cache.values[layer]
        keys[self._rows, :, self._written] = k.transpose(1, 2)
        values[self._rows, :, self._written] = v.transpose(1, 2)
        kind = (scoring.window, q.shape[1] // k.shape[1])
        if kind not in self._biases:
            visible = self._visible
            if scoring.window is not None:
                visible = visible & (self.positions[..., None] - self._key_positions[:, None] < scoring.window)
            self._biases[kind] = bias_from(visible, q, k)
        span, bias = self._visible.shape[2], self._biases[kind]
        if not is_ragged(keys):
            return biased_attention(q, keys[:, :, :span], values[:, :, :span], bias, scoring)
        self._ragged = self._ragged or RaggedProducts(self._written[:, -1] + 1, span)
        products = self._ragged.scores(q.reshape(len(q), k.shape[1], -1, q.shape[3]), keys)
        mixed = self._ragged.mix(_weights(products, q.shape[3], bias, scoring).to(v.dtype), values)
        return mixed.view(*q.shape[:3], -1).transpose(1, 2)

    def recur(self, layer: int, recurrence: Recurrence, inputs: list[Tensor]) -> Tensor:
        state = self._cache.recurrent[layer]
        output, after = recurrence.scan(state, inputs, None)
        self._scans.append((state, recurrence, inputs, after if inputs[0].shape[1] == 1 else []))
        return output

    def commit(self, count: Tensor, path: Tensor | None = None) -> None:
        """Keep the first `count` [B] new tokens of each row, or of its `path` [B, T] through a tree."""
        if path is not None:
            assert not self._scans, "a recurrence cannot follow a tree"
            for store in self._cache.stores():
                store[self._rows, :, self._written] = store[self._rows, :, self._written[:, :1] + path]
        for state, recurrence, inputs, after in self._scans:
            # A recurrent state cannot be cut back, so just the recurrence runs again, over the kept tokens. A lone
            # token is always kept, except in an idle row, whose state is never used again.
            for part, new in zip(
                state, after or recurrence.scan(state, inputs, count.to(state[0].device))[1], strict=True
            ):
                part.copy_(new)
        self._cache.length.add_(count)


class Segment(NamedTuple):
    """One sequence of a packed call. With a cache, it continues the first `past` slots of `row`."""

    length: int
    row: int = 0
    past: int = 0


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

    With a cache it also stores them. Without `store` it only reads their pasts there, which many may then share.
    """

    def __init__(
        self, segments: Sequence[Segment], device: torch.device, cache: KVCache | None = None, store: bool = True
    ) -> None:
        self.positions = send(torch.cat([torch.arange(s.past, s.past + s.length) for s in segments])[None], device)
        self._segments, self._cache, self._store = segments, cache, store

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN) -> Tensor:
        with varying_shapes():
            return self._attend(layer, q, k, v, scoring)

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        return (self._together if _takes_one_call(q, v, scoring) else self._apart)(layer, q, k, v, scoring)

    @cached_property
    def _varlen(self) -> varlen.Varlen:
        lengths, rows, pasts = zip(*self._segments, strict=True)
        return varlen.Varlen(lengths, rows, pasts, self.positions.device)

    def _together(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        if self._cache is not None:
            keys, values = self._cache.keys[layer], self._cache.values[layer]
            if self._store:
                self._varlen.write(keys, k)
                self._varlen.write(values, v)
            k, v = self._varlen.after_past(keys, k), self._varlen.after_past(values, v)
        return self._varlen.attend(q, k, v, scoring.scale, scoring.window, scoring.sinks)[None]

    def _apart(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        lengths = [segment.length for segment in self._segments]
        outputs = []
        for segment, queries, keys, values in zip(
            self._segments, *(x.split(lengths, 2) for x in (q, k, v)), strict=True
        ):
            if self._cache is not None:
                keys = self._after_past(self._cache.keys[layer], segment, keys)
                values = self._after_past(self._cache.values[layer], segment, values)
            outputs.append(causal_attention(queries, keys, values, scoring))
        return torch.cat(outputs, 1)

    def _after_past(self, store: Tensor, segment: Segment, new: Tensor) -> Tensor:
        length, row, past = segment
        if self._store:
            store[row, None, :, past : past + length] = new
        return torch.cat([store[row, None, :, :past], new], 2) if past else new

    def recur(self, layer: int, recurrence: Recurrence, inputs: list[Tensor]) -> Tensor:
        """A segment with a `past` continues from its row's state."""
        lengths = [segment.length for segment in self._segments]
        outputs = []
        for segment, *own in zip(self._segments, *(x.split(lengths, 1) for x in inputs), strict=True):
            state = recurrence.empty_state(own)
            if self._cache is not None and segment.past:
                state = [part[segment.row, None] for part in self._cache.recurrent[layer]]
            output, state = recurrence.scan(state, own, None)
            outputs.append(output)
            if self._cache is not None and self._store:
                for part, new in zip(self._cache.recurrent[layer], state, strict=True):
                    part[segment.row] = new[0]
        return torch.cat(outputs, 1)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    """One sequence, whose queries are its last T positions."""
    total = k.shape[2]
    past, window = total - q.shape[2], scoring.window or total
    if past == 0 and window >= total and scoring.softcap is None and scoring.sinks is None:
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scoring.scale, enable_gqa=True)
        return out.transpose(1, 2)
    positions = torch.arange(total, device=q.device)
    outputs = []
    for start in range(past, total, QUERY_BLOCK):
        seen = slice(max(0, start - window + 1), start + QUERY_BLOCK)
        distance = positions[start : seen.stop, None] - positions[seen]
        bias = bias_from(((distance >= 0) & (distance < window))[None], q, k)
        block = q[:, :, start - past : seen.stop - past]
        outputs.append(biased_attention(block, k[:, :, seen], v[:, :, seen], bias, scoring))
    return torch.cat(outputs, 1)
