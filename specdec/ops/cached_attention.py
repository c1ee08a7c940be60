"""Attention for a round: a few new tokens in every row of a KV cache. Shapes: B rows, T new tokens, N tree nodes."""

import torch
from torch import Tensor

from specdec.ops.attention import PLAIN, Recurrence, Scoring, oldest_seen
from specdec.ops.backends import new_backend
from specdec.ops.backends.interface import AttentionBackend, AttentionMetadata
from specdec.ops.kv_cache import KVCache, Slots, locate


class CachedAttention:
    """Stores T new tokens in every row and attends for them, with fixed shapes and no host read.

    `slots` is arange(S) for some S that covers the longest row and the new tokens; attention looks no further.
    `tree_mask` [B or 1, N, N] says who sees whom among the N slots past the cache's length. The new tokens are the
    last `fresh` of them, or all; the others are draft tokens that an earlier call stored.
    """

    def __init__(self, cache: KVCache, slots: Tensor, tree_mask: Tensor, fresh: int | None = None) -> None:
        total = tree_mask.shape[1]
        self._first = first = total - (fresh or total)
        self._node_positions = tree_mask.sum(-1) + (cache.length - 1).unsqueeze(1)
        self.positions = self._node_positions[:, first:] if first else self._node_positions
        self._written: Slots | None = None
        self.cache = cache
        sees = tree_mask[:, first:] if first else tree_mask
        self._metadata = AttentionMetadata(cache.table, cache.length, sees, None, slots.shape[0])
        self._backends: dict[tuple[int | None, bool], AttentionBackend] = {}
        self._scans: list[tuple[list[Tensor], Recurrence, list[Tensor], list[Tensor]]] = []

    @property
    def rope_positions(self) -> Tensor:
        return self.positions if self.cache.shift is None else self.positions + self.cache.shift[:, None]

    @property
    def written(self) -> Slots:
        """The slots [B, T] of the new tokens. The compiled CPU layers find these themselves, and never ask."""
        if self._written is None:
            table, length = self.cache.table, self.cache.length
            nodes = torch.arange(self._first, self._node_positions.shape[1], device=length.device)
            self._written = locate(table, length[:, None] + nodes)
        return self._written

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN) -> Tensor:
        self.cache.write(layer, self.written, k.transpose(1, 2), v.transpose(1, 2))
        return self.over_stored(layer, q, scoring)

    def over_stored(self, layer: int, q: Tensor, scoring: Scoring) -> Tensor:
        """Attend, once the new tokens' keys and values are in the cache."""
        backend = self.backend_for(scoring.window, scoring.chunked)
        return backend(q, self.cache.keys[layer], self.cache.values[layer], scoring)

    def backend_for(self, window: int | None, chunked: bool = False) -> AttentionBackend:
        if (window, chunked) not in self._backends:
            self._backends[window, chunked] = new_backend(self.cache.backend, self._within(window, chunked))
        return self._backends[window, chunked]

    def _within(self, window: int | None, chunked: bool) -> AttentionMetadata:
        """What the new tokens see through a window."""
        table, lengths, tree_mask, _, span, _ = self._metadata
        if window is None:
            return self._metadata
        oldest = oldest_seen(self.positions, window, chunked)
        tree_mask = tree_mask & (self._node_positions[:, None] >= oldest[..., None])
        return AttentionMetadata(table, lengths, tree_mask, oldest.clamp(min=0).minimum(lengths[:, None]), span)

    def recur(self, layer: int, recurrence: Recurrence, inputs: list[Tensor]) -> Tensor:
        state = self.cache.recurrent[layer]
        output, after = recurrence.scan(state, inputs, None)
        self._scans.append((state, recurrence, inputs, after if inputs[0].shape[1] == 1 else []))
        return output

    def commit(self, count: Tensor, path: Tensor | None = None) -> None:
        """Keep the first `count` [B] new tokens of each row, or of its `path` [B, T] through a tree."""
        cache = self.cache
        if path is not None:
            assert not self._scans, "a recurrence cannot follow a tree"
            cache.move(locate(cache.table, cache.length[:, None] + path), self.written)
        for state, recurrence, inputs, after in self._scans:
            # A recurrent state cannot be cut back, so just the recurrence runs again, over the kept tokens. A lone
            # token is always kept, except in an idle row, whose state is never used again.
            after = after or recurrence.scan(state, inputs, count.to(state[0].device))[1]
            for part, new in zip(state, after, strict=True):
                part.copy_(new)
        cache.length.add_(count)
