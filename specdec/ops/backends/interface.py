"""What an attention backend is given, and what it returns. Shapes: B rows, T queries, N tree nodes, S keys."""

from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.ops.attention import Scoring


class AttentionMetadata(NamedTuple):
    """Which keys each query sees: its row's context, and some of the N nodes that are stored right after it."""

    table: Tensor
    """[B, blocks of a row]: the block table."""
    lengths: Tensor
    """[B]: how many keys the context has."""
    tree_mask: Tensor
    """[B or 1, T, N]: the nodes that each query sees. Each sees at least one."""
    starts: Tensor | None
    """[B, T]: under a sliding window, the first key of the context that each query sees. At most `lengths`."""
    span: int
    """No row's context and nodes reach past this many keys."""
    chosen: Tensor | None = None
    """[B, key heads, T, blocks]: under sparse attention, the blocks of the context that each query sees."""

    def visible(self, keys: int) -> Tensor:
        """The same as a dense mask over the first `keys`, [B, T, keys]."""
        queries, nodes = self.tree_mask.shape[1:]
        slots = torch.arange(keys, device=self.table.device)
        # A true column before the nodes stands for the context, and a false one after them for all that is unused.
        columns = F.pad(F.pad(self.tree_mask, (1, 0), value=True), (0, 1)).expand(self.table.shape[0], -1, -1)
        column = (slots + 1 - self.lengths[:, None, None]).clamp(0, nodes + 1)
        visible = columns.gather(2, column.expand(-1, queries, -1))
        return visible if self.starts is None else visible & (slots >= self.starts[..., None])


class AttentionBackend(Protocol):
    """Built from an `AttentionMetadata` once, and then called for every layer."""

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Attend from `q` [B, heads, T, D] to one layer of a `KVCache`. Returns [B, T, heads, D].

        The window of `scoring` is already in the metadata.
        """
