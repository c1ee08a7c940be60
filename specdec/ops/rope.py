"""Rotary positions, in the form that takes the fewest operations."""

import torch
from torch import Tensor

Rotation = tuple[Tensor, Tensor]


def rotation(positions: Tensor, frequencies: Tensor, scale: float, dtype: torch.dtype) -> Rotation:
    """Cosines and signed sines, [B, T, 1, D], for `positions` [B, T] and float32 `frequencies` [D / 2]."""
    angles = positions[..., None, None].float() * frequencies
    cos, sin = (angles.cos() * scale).to(dtype), (angles.sin() * scale).to(dtype)
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(x: Tensor, by: Rotation) -> Tensor:
    """Rotate `x` [B, T, heads, D], pairing each element with the one half a head away."""
    return torch.addcmul(x * by[0], x.roll(x.shape[-1] // 2, -1), by[1])
