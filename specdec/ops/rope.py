"""Rotary positions, in the form that takes the fewest operations."""

import torch
from torch import Tensor

Rotation = tuple[Tensor, Tensor]


def signed(frequencies: Tensor) -> Tensor:
    """A frequency for each element of a head, [D]. The first half is negative, which gives `rotate` its signs."""
    return torch.cat([-frequencies, frequencies]).detach().float()


def rotation(positions: Tensor, frequencies: Tensor, scale: float, dtype: torch.dtype) -> Rotation:
    """Cosines and sines, [B, T, 1, D], for `positions` [B, T] and `signed` frequencies."""
    angles = positions.view(*positions.shape, 1, 1) * frequencies
    cos, sin = (angles.cos(), angles.sin()) if scale == 1 else (angles.cos() * scale, angles.sin() * scale)
    return cos.to(dtype), sin.to(dtype)


def rotate(x: Tensor, by: Rotation) -> Tensor:
    """Rotate `x` [B, T, heads, D], pairing each element with the one half a head away."""
    return torch.addcmul(x * by[0], x.roll(x.shape[-1] // 2, -1), by[1])
