"""Rotary position embeddings (RoPE), in the form that takes the fewest operations."""

import torch
from torch import Tensor

Rotation = tuple[Tensor, Tensor]
"""The cosines and the sines of some positions."""


def signed(frequencies: Tensor) -> Tensor:
    """Expand RoPE's inverse frequencies [D/2] to [D], with the first half negated.

    The sines then carry the sign that transformers' `rotate_half` applies.
    """
    return torch.cat([-frequencies, frequencies]).detach().float()


def rotation(positions: Tensor, frequencies: Tensor, scale: float, dtype: torch.dtype) -> Rotation:
    """Return RoPE's cosines and sines, [B, T, 1, D], for `positions` [B, T].

    `frequencies` come from `signed`, and `scale` is the attention scaling of YaRN and the like.
    """
    angles = positions.view(*positions.shape, 1, 1) * frequencies
    if scale == 1:
        return angles.cos().to(dtype), angles.sin().to(dtype)
    return (angles.cos() * scale).to(dtype), (angles.sin() * scale).to(dtype)


def rotate(x: Tensor, by: Rotation) -> Tensor:
    """Apply RoPE to `x` [B, T, heads, D], pairing each element with the one half a head away."""
    cos, sin = by
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)
