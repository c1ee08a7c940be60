"""Block-sparse attention for a round. Each query sees the first block, the latest, and those that score best for it.

A query chooses alone, and only among blocks that were whole before the draft began. So one pass over a draft equals as
many single steps. Shapes: B rows, T queries, D head size.
"""

import math

import torch
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.ops.attention import Scoring
from specdec.ops.backends import new_backend
from specdec.ops.cached_attention import CachedAttention
from specdec.ops.kv_cache import BLOCK_SIZE, KVCache, blocks_for
from specdec.ops.native.library import address, kernel

LATEST_BLOCKS = 2
"""A query's own block, and the one before."""
LEAST_BUDGET, DEEPEST_DRAFT = (1 + LATEST_BLOCKS) * BLOCK_SIZE, (LATEST_BLOCKS - 1) * BLOCK_SIZE


def require_shallow(depth: int) -> None:
    if depth > DEEPEST_DRAFT:
        raise SpecdecError(f"Sparse attention takes drafts of up to {DEEPEST_DRAFT} tokens. Lower --draft-tokens.")


def attention_for(cache: KVCache, slots: Tensor, tree_mask: Tensor, fresh: int | None, budget: int) -> CachedAttention:
    """`budget` is the context tokens that a query attends to, and 0 is all."""
    if not budget:
        return CachedAttention(cache, slots, tree_mask, fresh)
    return SparseAttention(cache, slots, tree_mask, fresh, budget)


class SparseAttention(CachedAttention):
    def __init__(self, cache: KVCache, slots: Tensor, tree_mask: Tensor, fresh: int | None, budget: int) -> None:
        super().__init__(cache, slots, tree_mask, fresh)
        self._blocks = cache.table[:, : blocks_for(slots.shape[0])]
        columns = torch.arange(self._blocks.shape[1], device=slots.device)
        latest = columns > (self.positions // BLOCK_SIZE - LATEST_BLOCKS)[:, None, :, None]
        self._always = latest | (columns == 0)
        self._scored = min(blocks_for(max(budget, LEAST_BUDGET)) - 1 - LATEST_BLOCKS, self._blocks.shape[1])

    def over_stored(self, layer: int, q: Tensor, scoring: Scoring) -> Tensor:
        """A layer with a window reads little already, and stays as it is."""
        if scoring.window is not None:
            return super().over_stored(layer, q, scoring)
        backend = new_backend(self.cache.backend, self._metadata._replace(chosen=self._choose(layer, q)))
        return backend(q, self.cache.keys[layer], self.cache.values[layer], scoring)

    def _choose(self, layer: int, q: Tensor) -> Tensor:
        """[B, key heads, T, blocks]. The heads that share their keys also share their blocks."""
        assert self.cache.summaries is not None
        summaries = self.cache.summaries[layer]
        together = q.unflatten(1, (summaries.shape[1], -1)).sum(2, dtype=torch.float32)
        scores = self._scores(together, summaries).masked_fill(self._always, -math.inf)
        return self._always.expand_as(scores).scatter(-1, scores.topk(self._scored, sorted=False).indices, True)

    def _scores(self, q: Tensor, summaries: Tensor) -> Tensor:
        """[B, key heads, T, blocks], in float32."""
        if self.cache.backend != "native":
            own = summaries.index_select(0, self._blocks.flatten()).unflatten(0, self._blocks.shape)
            return q @ own.float().permute(0, 2, 3, 1)
        q, table = q.contiguous(), self._blocks.contiguous()
        scores = q.new_empty(*q.shape[:3], table.shape[1])
        tensors = map(address, (q, summaries, table))
        kernel("block_scores")(summaries.dtype, *tensors, *scores.shape, q.shape[3], address(scores))
        return scores
