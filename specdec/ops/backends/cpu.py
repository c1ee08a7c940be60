"""The CPU backend, which reads the blocks where they lie, and only those that a row uses.

Both of attention's products are weighted sums of rows of the cache, which `embedding_bag` computes in one pass. A
query's scores for a block are the sum of the block's D key rows, weighted by the query. Its output is the sum of its
value rows, weighted by the softmax. Where many queries share their keys, matrix products over a copy are faster.

Shapes: B rows, T queries, S keys, D head size. A page is one key head's part of a block.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specdec.ops.attention import Scoring, attention_weights
from specdec.ops.backends.interface import AttentionMetadata
from specdec.ops.kv_cache import BLOCK_SIZE, blocks_for

DENSE_ROWS = 16
"""From this many rows on, a copy that is padded to the longest costs more than matrix products gain."""
DENSE_QUERIES = 9
"""The queries for each key head from which matrix products are faster."""
DENSE_SCORES = 2500
"""With fewer scores than this for each key head, starting a matrix product takes longer than the sums do."""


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


class CpuAttention:
    def __init__(self, metadata: AttentionMetadata) -> None:
        nodes = metadata.tree_mask.shape[2]
        self._counts = [blocks_for(length + nodes) for length in metadata.lengths.tolist()]
        self._table = metadata.table[:, : max(self._counts)]
        self._visible = metadata.visible(self._table.shape[1] * BLOCK_SIZE)
        self._bias: Tensor | None = None
        self._bags: dict[tuple[int, ...], _Bags] = {}
        self._pages: dict[int, Tensor] = {}

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        rows, heads, count, dim = q.shape
        stacked = heads // keys.shape[1] * count
        dense = rows < DENSE_ROWS and stacked >= DENSE_QUERIES and stacked * self._visible.shape[2] >= DENSE_SCORES
        # The queries are scaled first, so that a score is rounded once, and does not overflow float16.
        out = (self._by_products if dense else self._by_sums)(q * scoring.scale_for(dim), keys, values, scoring)
        return out.view(rows, heads, count, -1).transpose(1, 2)

    def _by_sums(self, q: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        rows, heads, count, dim = q.shape
        shape = heads, keys.shape[1], count, dim
        if shape not in self._bags:
            table = tuple(tuple(own[:used]) for own, used in zip(self._table.tolist(), self._counts, strict=True))
            self._bags[shape] = (_recent_bags if rows == 1 else _bags_for)(table, *shape)
        pairs, queries, key_rows, key_offsets, value_rows, value_offsets = self._bags[shape]
        scores = _sums(keys, key_rows, key_offsets, q.transpose(1, 2).reshape(-1, dim).index_select(0, queries))
        weights = self._softmax(scores.view(rows, heads, count, -1), scoring)
        if pairs is not None:
            weights = weights.reshape(-1, BLOCK_SIZE).index_select(0, pairs)
        return _sums(values, value_rows, value_offsets, weights)

    def _by_products(self, q: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        (rows, heads, count, dim), key_heads = q.shape, keys.shape[1]
        if key_heads not in self._pages:
            self._pages[key_heads] = (self._table[:, None] * key_heads + torch.arange(key_heads)[:, None]).flatten()
        pages, groups = self._pages[key_heads], rows * key_heads
        k = keys.flatten(0, 1).index_select(0, pages).view(groups, -1, dim, BLOCK_SIZE).transpose(1, 2).flatten(2)
        v = values.flatten(0, 1).index_select(0, pages).view(groups, -1, values.shape[3])
        weights = self._softmax(torch.bmm(q.reshape(groups, -1, dim), k).view(rows, heads, count, -1), scoring)
        return torch.bmm(weights.reshape(groups, -1, v.shape[1]), v)

    def _softmax(self, scores: Tensor, scoring: Scoring) -> Tensor:
        """The weights for the scaled `scores` [B, heads, T, S], which it may overwrite."""
        if self._bias is None:
            self._bias = torch.where(self._visible, 0.0, -math.inf).to(scores.dtype)[:, None]
        if scoring.softcap is None and scoring.sinks is None:
            return scores.add_(self._bias).softmax(-1)
        return attention_weights(scores, 1, self._bias, scoring._replace(scale=1.0)).to(scores.dtype)


def _bags_for(table: tuple[tuple[int, ...], ...], heads: int, key_heads: int, count: int, dim: int) -> _Bags:
    """`table` has the blocks that each row uses. NumPy's small operations take a fraction of the time of torch's."""
    width = max(map(len, table))
    blocks = np.array([own + (-1,) * (width - len(own)) for own in table], np.int32)
    used = np.broadcast_to(blocks[:, None, None] >= 0, (len(table), heads, count, width))
    row, head, position, column = used.nonzero()
    pages = (blocks[row, column] * key_heads + head // (heads // key_heads)).astype(np.int32)[:, None]
    # A pair that is left out gets an empty bag, so that the scores come out as a dense table.
    before = np.zeros(used.size + 1, np.int32)
    np.cumsum(used, out=before[1:])
    return _Bags(
        None if len(row) == used.size else torch.from_numpy(np.flatnonzero(used)),
        torch.from_numpy((row * count + position) * heads + head),
        torch.from_numpy((pages * dim + np.arange(dim, dtype=np.int32)).ravel()),
        torch.from_numpy(before * dim),
        torch.from_numpy((pages * BLOCK_SIZE + np.arange(BLOCK_SIZE, dtype=np.int32)).ravel()),
        torch.from_numpy(before[::width] * BLOCK_SIZE),
    )


_recent_bags = lru_cache(maxsize=8)(_bags_for)
"""A single row keeps its blocks for many rounds, and building its indices would cost a head as much as attending."""


def _sums(store: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    """For each bag between two `offsets`, the sum of those `rows` of the store, times their `weights`."""
    table = store.view(-1, store.shape[-1])
    return torch.embedding_bag(table, rows, offsets, per_sample_weights=weights.flatten(), include_last_offset=True)[0]
