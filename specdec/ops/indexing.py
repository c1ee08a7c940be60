"""Tensor indexing that drafting, verification and attention share."""

import torch
from torch import Tensor


def take(source: Tensor, index: Tensor) -> Tensor:
    """Gather the vectors of `source` [..., T, H] at `index` [..., N], as [..., N, H].

    `take_along_dim` does the same, but ties a compiled graph to the sizes that it first saw.
    """
    if source.shape[-2] == 1 == index.shape[-1]:
        return source
    return source.gather(-2, index[..., None].expand(*index.shape, source.shape[-1]))


def ranges(starts: Tensor, counts: Tensor) -> Tensor:
    """Concatenate `arange(start, start + count)` for each start and count, on the CPU."""
    shifts = starts - counts.cumsum(0) + counts
    return torch.arange(int(counts.sum())) + shifts.repeat_interleave(counts)
