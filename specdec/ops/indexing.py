"""Indexing that leaves a compiled graph free of the batch's size."""

from torch import Tensor


def take(source: Tensor, index: Tensor) -> Tensor:
    """The vectors of `source` [..., T, H] at `index` [..., N], as [..., N, H].

    `take_along_dim` does the same, but ties a graph to the sizes that it was first given.
    """
    return source.gather(-2, index[..., None].expand(*index.shape, source.shape[-1]))
