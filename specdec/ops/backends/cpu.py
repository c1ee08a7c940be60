"""Attention products for many rows of unequal length on a CPU, which read only the cache blocks that a row uses.

Dense kernels pay for the longest row, and for a matrix product per row and head. Both products are weighted sums of
table rows, which `embedding_bag` computes in one pass. Shapes: B rows, H key heads, Q queries of each, S keys,
D head size, P blocks in use.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 64
FEWEST_ROWS = 16
"""Below this, dense attention is as fast."""


def is_ragged(keys: Tensor) -> bool:
    """Such a cache keeps the keys' slots, not their elements, next to each other in memory."""
    return keys.stride(2) == 1


class RaggedProducts:
    """For one round: `ends` [B] is how many slots each row uses. Spans and capacities are whole blocks."""

    def __init__(self, ends: Tensor, span: int) -> None:
        self.blocks = span // BLOCK
        self.row, self.block = (torch.arange(self.blocks) * BLOCK < ends[:, None]).nonzero().unbind(1)
        self._indices: dict[tuple[int, ...], Tensor] = {}

    def scores(self, q: Tensor, keys: Tensor) -> Tensor:
        """`q` [B, H, Q, D] times the whole store `keys`, as [B, H, Q, S]. Unused blocks hold 0."""
        dim, blocks = keys.shape[3], keys.shape[2] // BLOCK
        table = keys.transpose(2, 3).view(-1, BLOCK)
        parts = self._sums(table, q[self.row], head_step=dim * blocks, block_step=1, step=blocks)
        scores = q.new_zeros(*q.shape[:3], self.blocks, BLOCK)
        scores[self.row, :, :, self.block] = parts
        return scores.flatten(3)

    def mix(self, weights: Tensor, values: Tensor) -> Tensor:
        """`weights` [B, H, Q, S] times the whole store `values`, as [B, H, Q, D]."""
        used = weights.unflatten(3, (-1, BLOCK))[self.row, :, :, self.block]
        parts = self._sums(values.flatten(0, 2), used, head_step=values.shape[2], block_step=BLOCK, step=1)
        return torch.zeros(len(weights), *parts.shape[1:]).index_add_(0, self.row, parts.float()).to(values.dtype)

    def _sums(self, table: Tensor, weights: Tensor, head_step: int, block_step: int, step: int) -> Tensor:
        """For each [P, H, Q], the sum of its `weights` times as many table rows, which lie `step` apart."""
        _, heads, _, count = weights.shape
        key = (*weights.shape, head_step, block_step, step)
        if key not in self._indices:
            first = (self.row[:, None] * heads + torch.arange(heads)) * head_step + self.block[:, None] * block_step
            indices = first[..., None, None] + torch.arange(count) * step
            self._indices[key] = indices.expand_as(weights).reshape(-1, count)
        sums = F.embedding_bag(self._indices[key], table, mode="sum", per_sample_weights=weights.reshape(-1, count))
        return sums.view(*weights.shape[:3], -1)
