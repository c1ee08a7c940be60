"""The CPU backend, which reads the blocks where they lie, and only those that a row uses.

Both of attention's products are weighted sums of rows of the cache, which `embedding_bag` computes in one pass. A
query's scores for a block are the sum of the block's D key rows, weighted by the query. Its output is the sum of its
value rows, weighted by the softmax. Shapes: B rows, T queries, D head size.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specdec.ops.attention import Scoring, attention_weights
from specdec.ops.backends.gather import GatherAttention
from specdec.ops.backends.interface import AttentionMetadata
from specdec.ops.kv_cache import BLOCK_SIZE, blocks_for

MOST_QUERIES = 48
"""With more queries than this for each key head, dense matrix products are faster, in spite of their copy."""


class _Bags(NamedTuple):
    """The indices for one shape of layer. A pair is a query with one block; those past a row's end are left out."""

    pairs: Tensor | None
    """Each pair's place among all [B, heads, T, blocks], or None if none is left out."""
    queries: Tensor
    """Each pair's query, among all [B, T, heads]."""
    key_rows: Tensor
    key_offsets: Tensor
    value_rows: Tensor
    value_offsets: Tensor
    bias: Tensor
    """The additive mask, [B, 1, T, keys]."""


class CpuAttention:
    def __init__(self, metadata: AttentionMetadata) -> None:
        self._metadata = metadata
        self._ends = metadata.lengths.numpy() + metadata.tree_mask.shape[2]
        self._width = blocks_for(int(self._ends.max()))
        self._bags: dict[tuple[int, int, int], _Bags] = {}

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        rows, heads, count, dim = q.shape
        shape = heads, keys.shape[1], dim
        if heads // keys.shape[1] * count > MOST_QUERIES:
            return self._dense(q, keys, values, scoring)
        if shape not in self._bags:
            self._bags[shape] = self._index(*shape, q.dtype)
        bags = self._bags[shape]
        # Scaled first, so that a score is rounded once, and does not overflow float16.
        queries = (q.transpose(1, 2) * scoring.scale_for(dim)).reshape(-1, dim).index_select(0, bags.queries)
        scores = _sums(keys, bags.key_rows, bags.key_offsets, queries).view(rows, heads, count, -1)
        if scoring.softcap is None and scoring.sinks is None:
            weights = scores.add_(bags.bias).softmax(-1)
        else:
            weights = attention_weights(scores, dim, bags.bias, scoring._replace(scale=1.0)).to(values.dtype)
        if bags.pairs is not None:
            weights = weights.reshape(-1, BLOCK_SIZE).index_select(0, bags.pairs)
        out = _sums(values, bags.value_rows, bags.value_offsets, weights)
        return out.view(rows, heads, count, -1).transpose(1, 2)

    @cached_property
    def _dense(self) -> GatherAttention:
        return GatherAttention(self._metadata._replace(span=self._width * BLOCK_SIZE))

    def _index(self, heads: int, key_heads: int, dim: int, dtype: torch.dtype) -> _Bags:
        """NumPy builds these, since its small operations take a fraction of the time of torch's."""
        table, _, tree_mask, _, _ = self._metadata
        rows, count, width = len(table), tree_mask.shape[1], self._width
        shape = rows, heads, count, width
        used = np.broadcast_to(np.arange(width) * BLOCK_SIZE < self._ends.reshape(-1, 1, 1, 1), shape)
        row, head, position, column = used.nonzero()
        # A page is one key head's part of a block.
        pages = (table.numpy()[row, column] * key_heads + head // (heads // key_heads)).astype(np.int32)[:, None]
        # A pair that is left out gets an empty bag, so that the scores come out as a dense table.
        before = np.zeros(used.size + 1, np.int32)
        np.cumsum(used, out=before[1:])
        indices = (
            (row * count + position) * heads + head,
            (pages * dim + np.arange(dim, dtype=np.int32)).ravel(),
            before * dim,
            (pages * BLOCK_SIZE + np.arange(BLOCK_SIZE, dtype=np.int32)).ravel(),
            before[::width] * BLOCK_SIZE,
        )
        queries, key_rows, key_offsets, value_rows, value_offsets = map(torch.from_numpy, indices)
        pairs = None if len(row) == used.size else torch.from_numpy(np.flatnonzero(used))
        bias = torch.where(self._metadata.visible(width * BLOCK_SIZE), 0.0, -math.inf).to(dtype)[:, None]
        return _Bags(pairs, queries, key_rows, key_offsets, value_rows, value_offsets, bias)


def _sums(store: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    """For each bag between two `offsets`, the sum of those `rows` of the store, times their `weights`."""
    table = store.view(-1, store.shape[-1])
    return torch.embedding_bag(table, rows, offsets, per_sample_weights=weights.flatten(), include_last_offset=True)[0]
