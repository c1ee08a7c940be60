"""The interface of an attention backend. Shapes: B rows, T queries, N tree nodes, D head size."""

from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.ops.attention import Scoring


class AttentionMetadata(NamedTuple):
    """Which keys each query sees: its row's context, and some of the N nodes stored after it."""

    block_table: Tensor
    """[B, blocks per row]."""
    lengths: Tensor
    """[B]: the number of keys in each row's context."""
    tree_mask: Tensor
    """[B or 1, T, N]: the nodes that each query sees. Each query sees at least one."""
    starts: Tensor | None
    """[B, T]: under a sliding window, the first context key a query sees. At most `lengths`."""
    span: int
    """An upper bound on any row's context length plus N."""
    chosen: Tensor | None = None
    """[B, KV heads, T, blocks]: under sparse attention, the context blocks that a query sees."""

    def dense_mask(self, num_keys: int) -> Tensor:
        """Return the boolean attention mask [B, T, num_keys], without applying `chosen`."""
        num_queries, num_nodes = self.tree_mask.shape[1:]
        slots = torch.arange(num_keys, device=self.block_table.device)
        # A true column before the nodes stands for the context, and a false one after them for all
        # unused slots.
        padded = F.pad(F.pad(self.tree_mask, (1, 0), value=True), (0, 1))
        padded = padded.expand(self.block_table.shape[0], -1, -1)
        columns = (slots + 1 - self.lengths[:, None, None]).clamp(0, num_nodes + 1)
        mask = padded.gather(2, columns.expand(-1, num_queries, -1))
        return mask if self.starts is None else mask & (slots >= self.starts[..., None])


class AttentionBackend(Protocol):
    """Paged attention that is built once from an `AttentionMetadata` and called for every layer."""

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Attend from `q` [B, heads, T, D] to one layer of a `KVCache`; return [B, T, heads, D].

        The window of `scoring` is already part of the metadata.
        """
