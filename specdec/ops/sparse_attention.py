"""Block-sparse attention: each query sees the first block, the latest ones and its best matches.

Each query selects its blocks independently, and only among blocks that were full before the draft
began. So one pass over a draft equals the same number of single decode steps.

Shapes: B rows, T queries, D head size.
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
"""The number of recent blocks that a query always sees: its own and the one before."""
MIN_BUDGET = (1 + LATEST_BLOCKS) * BLOCK_SIZE
"""The tokens in the blocks that are always selected. A smaller budget acts as this one."""
MAX_SPARSE_DRAFT_DEPTH = (LATEST_BLOCKS - 1) * BLOCK_SIZE
"""The deepest draft whose tokens all lie within the latest blocks of its last query."""


class BlockSelector:
    """Selects the KV cache blocks that each query attends to, within a budget of tokens."""

    def __init__(self, budget: int, summaries: dict[int, Tensor]) -> None:
        self.budget = budget
        """The number of context tokens that a query attends to. With 0, attention is dense."""
        self.summaries = summaries
        """[blocks, heads, D] per attention layer: the mean key of each full block."""

    @classmethod
    def for_cache(cls, budget: int, cache: KVCache) -> "BlockSelector":
        """Create a selector with a zeroed summary for every block of `cache`."""
        summaries = {layer: keys.new_zeros(keys.shape[:-1]) for layer, keys in cache.keys.items()}
        return cls(budget, summaries)

    def with_budget(self, budget: int) -> "BlockSelector":
        """Return a selector with another budget that shares this one's summaries."""
        return BlockSelector(budget, self.summaries)

    def require_draft_depth(self, depth: int) -> None:
        """Raise a `SpecdecError` if drafts of this depth are too deep for sparse attention."""
        if depth > MAX_SPARSE_DRAFT_DEPTH:
            raise SpecdecError(
                f"Sparse attention takes drafts of up to {MAX_SPARSE_DRAFT_DEPTH} tokens. "
                "Lower --draft-tokens."
            )

    def summarise(self, cache: KVCache, blocks: Tensor) -> None:
        """Compute and store the summaries of the full blocks whose ids are in `blocks`."""
        for layer in cache.keys:
            self.summaries[layer][blocks] = cache.mean_keys(layer, blocks)

    def select(
        self, layer: int, q: Tensor, block_table: Tensor, always_selected: Tensor, backend: str
    ) -> Tensor:
        """Return the mask [B, KV heads, T, blocks] of the blocks that each query attends to.

        These are the `always_selected` blocks, and the best-scoring others up to the budget. Query
        heads that share a KV head also share their blocks.
        """
        summaries = self.summaries[layer]
        grouped_q = q.unflatten(1, (summaries.shape[1], -1)).sum(2, dtype=torch.float32)
        scores = _score_blocks(grouped_q, summaries, block_table, backend)
        scores = scores.masked_fill(always_selected, -math.inf)
        num_free_blocks = blocks_for(max(self.budget, MIN_BUDGET)) - 1 - LATEST_BLOCKS
        best = scores.topk(min(num_free_blocks, block_table.shape[1]), sorted=False).indices
        return always_selected.expand_as(scores).scatter(-1, best, True)


def _score_blocks(q: Tensor, summaries: Tensor, block_table: Tensor, backend: str) -> Tensor:
    """Return each query's dot product with each block summary: float32 [B, KV heads, T, blocks]."""
    if backend != "native":
        gathered = summaries.index_select(0, block_table.flatten()).unflatten(0, block_table.shape)
        return q @ gathered.float().permute(0, 2, 3, 1)
    q = q.contiguous()
    block_table = block_table.contiguous()
    scores = q.new_empty(*q.shape[:3], block_table.shape[1])
    inputs = map(address, (q, summaries, block_table))
    kernel("block_scores")(summaries.dtype, *inputs, *scores.shape, q.shape[3], address(scores))
    return scores


class SparseAttention(CachedAttention):
    """A `CachedAttention` whose queries attend only to the blocks that `selector` selects."""

    def __init__(
        self,
        cache: KVCache,
        slots: Tensor,
        tree_mask: Tensor,
        fresh: int | None,
        selector: BlockSelector,
    ) -> None:
        super().__init__(cache, slots, tree_mask, fresh)
        self._selector = selector
        self._block_table = cache.block_table[:, : blocks_for(slots.shape[0])]
        columns = torch.arange(self._block_table.shape[1], device=slots.device)
        is_latest = columns > (self.positions // BLOCK_SIZE - LATEST_BLOCKS)[:, None, :, None]
        self._always_selected = is_latest | (columns == 0)

    def attend_to_cache(self, layer: int, q: Tensor, scoring: Scoring) -> Tensor:
        """Attend from `q` to the selected blocks, which already hold the new keys and values.

        A sliding-window layer reads few blocks anyway, and attends as usual.
        """
        if scoring.window is not None:
            return super().attend_to_cache(layer, q, scoring)
        cache = self.cache
        chosen = self._selector.select(
            layer, q, self._block_table, self._always_selected, cache.backend
        )
        backend = new_backend(cache.backend, self._metadata._replace(chosen=chosen))
        return backend(q, cache.keys[layer], cache.values[layer], scoring)


def decode_attention(
    cache: KVCache,
    slots: Tensor,
    tree_mask: Tensor,
    fresh: int | None,
    selector: BlockSelector | None,
) -> CachedAttention:
    """Return the attention for one decode pass: sparse if `selector` has a budget, else dense."""
    if selector is None or not selector.budget:
        return CachedAttention(cache, slots, tree_mask, fresh)
    return SparseAttention(cache, slots, tree_mask, fresh, selector)
