"""The smallest logit that top-k and top-p keep, found by bisection and not by sorting.

Each row's settings are read on the device, and a row that has neither returns at once. So one CUDA graph serves every
mix of settings, and the rows that do not filter pay nothing for it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 8192
SIGNIFICANT_BITS = {torch.bfloat16: 16, torch.float16: 19, torch.float32: 32}
"""How many leading bits of a float32 tell the values of each type apart. The search takes a pass for each."""


@triton.jit
def _order(x: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """An integer of `BITS` bits that rises with the float32 `x`."""
    bits = x.to(tl.int32, bitcast=True)
    return ((bits ^ ((bits >> 31) & 0x7FFFFFFF)) >> (32 - BITS)).to(tl.int64)


@triton.jit
def _weight_from(
    logits: tl.tensor, size: int, floor: tl.tensor, top: float, scale: float, BITS: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """The softmax mass of the logits whose order is at least `floor`. With a `scale` of 0 it is their count."""
    total = tl.zeros([TILE], tl.float32)
    for start in range(0, size, TILE):
        at = start + tl.arange(0, TILE)
        x = tl.load(logits + at, at < size, other=0.0).to(tl.float32)
        weight = tl.exp(tl.maximum(x - top, -3e38) * scale)
        total += tl.where((at < size) & (_order(x, BITS) >= floor), weight, 0.0)
    return tl.sum(total)


@triton.jit
def _highest_floor(
    logits: tl.tensor,
    size: int,
    low: tl.tensor,
    top: float,
    scale: float,
    wanted: float,
    BITS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The highest floor, from `low` up, that leaves the `wanted` weight."""
    high = _order(top, BITS) + 1
    while high - low > 1:
        middle = (low + high) >> 1
        enough = _weight_from(logits, size, middle, top, scale, BITS, TILE) >= wanted
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle)
    return low


@triton.jit(do_not_specialize=["count"])
def _cutoffs(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    out: tl.tensor,
    count: int,
    size: int,
    BITS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    logits += index * size
    top_k, top_p = tl.load(top_ks + index // count), tl.load(top_ps + index // count)
    cutoff = tl.full([], -float("inf"), tl.float32)
    if (top_k > 0) | (top_p > 0):
        top, floor = cutoff, _order(cutoff, BITS)
        for start in range(0, size, TILE):
            at = start + tl.arange(0, TILE)
            top = tl.maximum(top, tl.max(tl.load(logits + at, at < size, other=-float("inf")).to(tl.float32)))
        if top_k > 0:
            floor = _highest_floor(logits, size, floor, top, 0.0, top_k.to(tl.float32), BITS, TILE)
        if top_p > 0:
            scale = 1 / tl.load(temperatures + index // count)
            wanted = top_p * _weight_from(logits, size, floor, top, scale, BITS, TILE)
            floor = _highest_floor(logits, size, floor, top, scale, wanted, BITS, TILE)
        cutoff = top
        for start in range(0, size, TILE):
            at = start + tl.arange(0, TILE)
            x = tl.load(logits + at, at < size, other=float("inf")).to(tl.float32)
            cutoff = tl.minimum(cutoff, tl.min(tl.where(_order(x, BITS) >= floor, x, top)))
    tl.store(out + index, cutoff)


@torch.library.custom_op("specdec::sampling_cutoffs", mutates_args=())
def sampling_cutoffs(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """[B, T] for `logits` [B, T, V], under the settings [B] of a `BatchSampling`."""
    rows, count, size = logits.shape
    out = logits.new_empty(rows, count, dtype=torch.float32)
    with torch.cuda.device_of(logits):
        _cutoffs[(rows * count,)](
            logits.contiguous(),
            temperature,
            top_k,
            top_p,
            out,
            count,
            size,
            BITS=SIGNIFICANT_BITS[logits.dtype],
            TILE=min(TILE, triton.next_power_of_2(size)),
            num_warps=16,
        )
    return out


@sampling_cutoffs.register_fake
def _output_like(logits: Tensor, *_: Tensor) -> Tensor:
    return logits.new_empty(logits.shape[:2], dtype=torch.float32)
