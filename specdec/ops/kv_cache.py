"""The KV cache: keys and values in blocks of a fixed size, and a block table that gives each row its blocks.

Shapes: B rows, T tokens, D head size.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK_SIZE = 32
NULL_BLOCK = 0
"""Where a table points when a row has no block. Whatever is written there is never attended to by a live row."""


class LayerShape(NamedTuple):
    heads: int
    key_dim: int
    value_dim: int


class Slots(NamedTuple):
    """Places in a cache, as two index tensors of one shape."""

    block: Tensor
    offset: Tensor


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def locate(table: Tensor, positions: Tensor, rows: Tensor | None = None) -> Slots:
    """The slots of `positions` [B, T] in each row of `table`, or of `positions` [T] in the given `rows` [T]."""
    column = positions // BLOCK_SIZE
    return Slots(table.gather(1, column) if rows is None else table[rows, column], positions % BLOCK_SIZE)


class KVCache(NamedTuple):
    """The slots past a row's `length` are scratch, so a draft is rejected by not advancing the length.

    Only the methods here and the attention backends know how a block is laid out.
    """

    keys: dict[int, Tensor]
    """[blocks, heads, D, BLOCK_SIZE] for each attention layer. They are transposed, as the kernels multiply them."""
    values: dict[int, Tensor]
    """[blocks, heads, BLOCK_SIZE, D]."""
    recurrent: dict[int, list[Tensor]]
    """For each recurrent layer, each row's state after `length` tokens."""
    length: Tensor
    """[B]."""
    table: Tensor
    """[B, blocks of a row]. Rows may share the blocks of a common prefix."""
    backend: str
    """The name of the attention backend that reads it."""
    shift: Tensor | None = None
    """[B]: how far the RoPE position of a row's next token is from its slot, for a target in which that can differ."""
    summaries: dict[int, Tensor] | None = None
    """[blocks, heads, D] for each attention layer: the mean key of each whole block, if attention is to be sparse."""

    def write(self, layer: int, slots: Slots, k: Tensor, v: Tensor) -> None:
        """Store `k` and `v` [..., heads, D] in `slots` [...]."""
        self.keys[layer][slots.block, :, :, slots.offset] = k
        self.values[layer][slots.block, :, slots.offset] = v

    def read(self, layer: int, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and the values of whole `blocks` [N], end to end, as [N * BLOCK_SIZE, heads, D] each."""
        k, v = self.keys[layer].index_select(0, blocks), self.values[layer].index_select(0, blocks)
        return k.permute(0, 3, 1, 2).flatten(0, 1).contiguous(), v.transpose(1, 2).flatten(0, 1)

    def summarise(self, blocks: Tensor) -> None:
        assert self.summaries is not None
        for layer, keys in self.keys.items():
            self.summaries[layer][blocks] = keys.index_select(0, blocks).mean(-1)

    def with_summaries(self) -> "KVCache":
        return self._replace(summaries={layer: keys.new_zeros(keys.shape[:-1]) for layer, keys in self.keys.items()})

    def move(self, source: Slots, destination: Slots) -> None:
        """Copy slots in every layer. All are read before any is written, so the two may overlap."""
        for layer, keys in self.keys.items():
            k, v = keys[source.block, :, :, source.offset], self.values[layer][source.block, :, source.offset]
            self.write(layer, destination, k, v)


def new_cache(
    shapes: Mapping[int, LayerShape | list[Tensor]],
    rows: int,
    capacity: int,
    dtype: torch.dtype,
    device: torch.device,
    backend: str = "gather",
) -> KVCache:
    """A cache in which each row has blocks of its own for `capacity` tokens.

    With a capacity of 0 it has only the null block, and waits for an engine to attach it to its block pool. A
    recurrent layer's entry in `shapes` is the state of one row.
    """
    width = blocks_for(capacity)
    table = torch.arange(1, 1 + rows * width, device=device).view(rows, width)
    cache = KVCache({}, {}, {}, torch.zeros(rows, dtype=torch.long, device=device), table, backend)
    for layer, shape in shapes.items():
        if isinstance(shape, LayerShape):
            # A masked slot still meets a zero weight, and zero times an uninitialised NaN is NaN.
            blocks = 1 + rows * width, shape.heads
            cache.keys[layer] = torch.zeros(*blocks, shape.key_dim, BLOCK_SIZE, dtype=dtype, device=device)
            cache.values[layer] = torch.zeros(*blocks, BLOCK_SIZE, shape.value_dim, dtype=dtype, device=device)
        else:
            cache.recurrent[layer] = [part.new_zeros(rows, *part.shape[1:]) for part in shape]
    return cache
