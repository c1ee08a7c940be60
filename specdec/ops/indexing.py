"""Indexing that several parts of a round share."""

import torch
from torch import Tensor


def take(source: Tensor, index: Tensor) -> Tensor:
    """The vectors of `source` [..., T, H] at `index` [..., N], as [..., N, H].

    `take_along_dim` does the same, but ties a graph to the sizes that it was first given.
    """
    if source.shape[-2] == 1 == index.shape[-1]:
        return source
    return source.gather(-2, index[..., None].expand(*index.shape, source.shape[-1]))


def ranges(starts: Tensor, counts: Tensor) -> Tensor:
    """`counts[i]` numbers from each `starts[i]` on, end to end. All are on the host."""
    return torch.arange(int(counts.sum())) + (starts - counts.cumsum(0) + counts).repeat_interleave(counts)
