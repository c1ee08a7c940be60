"""Preallocated keys, values and recurrent states, with one length for each row."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class LayerShape(NamedTuple):
    heads: int
    key_dim: int
    value_dim: int


class KVCache(NamedTuple):
    """Slots from `length` on are scratch, so rejecting a draft means not advancing the length."""

    keys: dict[int, Tensor]
    """[B, heads, capacity, dim] for each attention layer."""
    values: dict[int, Tensor]
    recurrent: dict[int, list[Tensor]]
    """For each recurrent layer, its state after `length` tokens."""
    length: Tensor
    """[B]."""

    def stores(self) -> list[Tensor]:
        return [*self.keys.values(), *self.values.values()]


def new_cache(
    shapes: Mapping[int, LayerShape | list[Tensor]],
    rows: int,
    capacity: int,
    dtype: torch.dtype,
    device: torch.device,
    ragged: bool = False,
) -> KVCache:
    """A recurrent layer's entry in `shapes` is a state of one row. `ragged` lays the keys out for `RaggedProducts`."""
    cache = KVCache({}, {}, {}, torch.zeros(rows, dtype=torch.long, device=device))
    for layer, shape in shapes.items():
        if isinstance(shape, LayerShape):
            # A masked slot still meets a zero weight, and zero times an uninitialised NaN is NaN.
            for store, dim in ((cache.keys, shape.key_dim), (cache.values, shape.value_dim)):
                store[layer] = torch.zeros(rows, shape.heads, capacity, dim, dtype=dtype, device=device)
            if ragged:
                cache.keys[layer] = cache.keys[layer].view(rows, shape.heads, -1, capacity).transpose(2, 3)
        else:
            cache.recurrent[layer] = [part.new_zeros(rows, *part.shape[1:]) for part in shape]
    return cache
