"""A frozen linear layer on our CPU kernel, with its weight in the narrowest type that holds it exactly."""

import math
import mmap
from contextlib import suppress
from ctypes import addressof
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.ops.native.library import TYPES, Matrix, address, kernel

HUGE_PAGE = 2**21
ROUNDED_ROWS = 256
"""Weights are rounded this many rows at a time, which stay in the CPU's cache."""


class NativeLinear(nn.Module):
    """A float32 model that was published in half precision thus reads half the bytes, and still computes the same."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.dtype, (self.out_features, self.in_features) = weight.dtype, weight.shape
        self.bias = None if bias is None else bias.detach()
        self._bias = None if bias is None else bias.detach().float().contiguous()
        self.matrix = Matrix(bias=address(self._bias), rows=self.out_features, columns=self.in_features)
        self._store(_narrowest(weight.detach()), None)

    def _store(self, stored: Tensor, scales: Tensor | None) -> None:
        self.stored, self._scales = stored, scales
        self.matrix.weights, self.matrix.scales, self.matrix.type = (
            address(stored),
            address(scales),
            TYPES[stored.dtype],
        )

    @cached_property
    def weight(self) -> Tensor:
        """In the model's type. Unless it is stored so, this is a copy, made only for code that asks for it."""
        return (self.stored if self._scales is None else self.stored * self._scales[:, None]).to(self.dtype)

    def round_to_int8(self) -> None:
        """Keep 8 bits of each weight, with a scale for each row. This is for drafters, which the target verifies."""
        if self._scales is None:
            rounded, scales = new_weights(self.stored.shape, torch.int8), torch.empty(self.out_features)
            for rows, to, scale in zip(*(x.split(ROUNDED_ROWS) for x in (self.stored, rounded, scales)), strict=True):
                scale.copy_(rows.abs().amax(1)).div_(127).clamp_(min=1e-30)
                to.copy_((rows / scale[:, None]).round_())
            self._store(rounded, scales)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.stored.dtype}"

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return F.linear(x, self.weight, self.bias)
        if x.shape[-1] != self.in_features or not x.is_cpu:
            raise RuntimeError(f"A layer of {self.in_features} inputs on the CPU was given {x.shape} on {x.device}.")
        x = (x if x.dtype == self.dtype else x.to(self.dtype)).contiguous()
        y = x.new_empty(*x.shape[:-1], self.out_features)
        kernel("linear")(self.dtype, addressof(self.matrix), x.data_ptr(), x.numel() // x.shape[-1], y.data_ptr())
        return y


def _narrowest(weight: Tensor) -> Tensor:
    """In memory from `new_weights`."""
    for dtype in (torch.bfloat16, torch.float16) if weight.dtype == torch.float32 else ():
        stored = new_weights(weight.shape, dtype)
        pieces = zip(weight.split(ROUNDED_ROWS), stored.split(ROUNDED_ROWS), strict=True)
        if all(torch.equal(to.copy_(rows).float(), rows) for rows, to in pieces):
            return stored
    if weight.data_ptr() % HUGE_PAGE == 0 and weight.is_contiguous():
        return weight
    return new_weights(weight.shape, weight.dtype).copy_(weight)


def new_weights(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Memory in huge pages where the system has them, since a step that walks small ones keeps missing the TLB."""
    size = math.prod(shape) * dtype.itemsize
    if size < HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(shape, dtype=dtype)
    pages = mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE)
    whole = torch.frombuffer(pages, dtype=torch.uint8)
    start = -whole.data_ptr() % HUGE_PAGE
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE, start, size)
    return whole[start : start + size].view(dtype).view(shape)
