"""Preallocated keys, values and recurrent states, with one length for each row."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Layout = Literal["plain", "ragged", "joined"]
"""`ragged` lays the keys out for `RaggedProducts`. `joined` lets one operation move a slot in every layer, which a
compiled round does not need, and would refuse as aliased inputs."""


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
    joined: list[Tensor]
    """One tensor of which all keys and values are views, or nothing."""

    def stores(self) -> list[Tensor]:
        return self.joined or [*self.keys.values(), *self.values.values()]


def new_cache(
    shapes: Mapping[int, LayerShape | list[Tensor]],
    rows: int,
    capacity: int,
    dtype: torch.dtype,
    device: torch.device,
    layout: Layout = "plain",
) -> KVCache:
    """A recurrent layer's entry in `shapes` is a state of one row."""
    cache = KVCache({}, {}, {}, torch.zeros(rows, dtype=torch.long, device=device), [])
    heads, dim, _ = next(shape for shape in shapes.values() if isinstance(shape, LayerShape))
    if layout == "joined" and all(shape == (heads, dim, dim) for shape in shapes.values()):
        cache.joined.append(torch.zeros(rows, 2 * len(shapes) * heads, capacity, dim, dtype=dtype, device=device))
        parts = iter(cache.joined[0].split(heads, 1))
        for layer in shapes:
            cache.keys[layer], cache.values[layer] = next(parts), next(parts)
        return cache
    for layer, shape in shapes.items():
        if isinstance(shape, LayerShape):
            # A masked slot still meets a zero weight, and zero times an uninitialised NaN is NaN.
            for store, dim in ((cache.keys, shape.key_dim), (cache.values, shape.value_dim)):
                store[layer] = torch.zeros(rows, shape.heads, capacity, dim, dtype=dtype, device=device)
        else:
            cache.recurrent[layer] = [part.new_zeros(rows, *part.shape[1:]) for part in shape]
    return divided(cache, rows, capacity, layout)


def divided(memory: KVCache, rows: int, capacity: int, layout: Layout) -> KVCache:
    """Another cache in the memory of a plain one that has at least as many rows, and as many slots in all."""

    def part(store: Tensor, transposed: bool) -> Tensor:
        _, heads, _, dim = store.shape
        flat = store.view(-1)[: rows * heads * capacity * dim]
        return flat.view(rows, heads, dim, -1).transpose(2, 3) if transposed else flat.view(rows, heads, -1, dim)

    return KVCache(
        {layer: part(store, layout == "ragged") for layer, store in memory.keys.items()},
        {layer: part(store, False) for layer, store in memory.values.items()},
        {layer: [each[:rows] for each in state] for layer, state in memory.recurrent.items()},
        memory.length[:rows],
        [],
    )
