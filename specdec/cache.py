"""Preallocated keys and values, with one length for each row."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class LayerShape(NamedTuple):
    heads: int
    key_dim: int
    value_dim: int


class KVCache(NamedTuple):
    """Slots from `length` on are scratch, so rejecting a draft means not advancing the length."""

    keys: list[Tensor]
    """[B, heads, capacity, dim] for each layer."""
    values: list[Tensor]
    length: Tensor
    """[B]."""

    def commit(self, count: Tensor, path: Tensor | None = None) -> None:
        """Keep `count` [B] new slots a row. A tree's `path` [B, T] first moves its nodes into consecutive slots."""
        if path is not None:
            rows = torch.arange(path.shape[0], device=path.device)[:, None]
            source = self.length[:, None] + path
            destination = self.length[:, None] + torch.arange(path.shape[1], device=path.device)
            for store in self.keys + self.values:
                store[rows, :, destination] = store[rows, :, source]
        self.length.add_(count)


def new_cache(
    shapes: Sequence[LayerShape], rows: int, capacity: int, dtype: torch.dtype, device: torch.device
) -> KVCache:
    def zeros(heads: int, dim: int) -> Tensor:
        # A masked slot still meets a zero weight, and zero times an uninitialised NaN is NaN.
        return torch.zeros(rows, heads, capacity, dim, dtype=dtype, device=device)

    return KVCache(
        [zeros(shape.heads, shape.key_dim) for shape in shapes],
        [zeros(shape.heads, shape.value_dim) for shape in shapes],
        torch.zeros(rows, dtype=torch.long, device=device),
    )
