"""A Triton kernel that finds the smallest logit that top-k and top-p keep, without sorting.

Each request's parameters are read on the device, and one that has neither filter returns at once.
So one CUDA graph serves every mix of parameters, and requests that do not filter pay nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 8192
SIGNIFICANT_BITS = {torch.bfloat16: 16, torch.float16: 19, torch.float32: 32}
"""How many leading bits of a float32 tell a dtype's values apart. Each costs one pass."""


@triton.jit
def _sort_key(x: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Map the float32 `x` to an integer of `BITS` bits that sorts as `x` does."""
    bits = x.to(tl.int32, bitcast=True)
    return ((bits ^ ((bits >> 31) & 0x7FFFFFFF)) >> (32 - BITS)).to(tl.int64)


@triton.jit
def _mass_above(
    logits: tl.tensor,
    size: int,
    floor: tl.tensor,
    max_logit: float,
    scale: float,
    BITS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Sum `exp((logit - max_logit) * scale)` over the logits whose sort key is at least `floor`.

    With a `scale` of 0, that is their count.
    """
    total = tl.zeros([TILE], tl.float32)
    for start in range(0, size, TILE):
        token_ids = start + tl.arange(0, TILE)
        x = tl.load(logits + token_ids, token_ids < size, other=0.0).to(tl.float32)
        weight = tl.exp(tl.maximum(x - max_logit, -3e38) * scale)
        total += tl.where((token_ids < size) & (_sort_key(x, BITS) >= floor), weight, 0.0)
    return tl.sum(total)


@triton.jit
def _highest_floor(
    logits: tl.tensor,
    size: int,
    low: tl.tensor,
    max_logit: float,
    scale: float,
    wanted_mass: float,
    BITS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Bisect for the highest sort key, from `low` up, whose logits still have `wanted_mass`."""
    high = _sort_key(max_logit, BITS) + 1
    while high - low > 1:
        middle = (low + high) >> 1
        enough = _mass_above(logits, size, middle, max_logit, scale, BITS, TILE) >= wanted_mass
        low = tl.where(enough, middle, low)
        high = tl.where(enough, high, middle)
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
    """Store the smallest logit that top-k and then top-p keep at one position, or -inf."""
    index = tl.program_id(0).to(tl.int64)
    logits += index * size
    top_k = tl.load(top_ks + index // count)
    top_p = tl.load(top_ps + index // count)
    cutoff = tl.full([], -float("inf"), tl.float32)
    if (top_k > 0) | (top_p > 0):
        max_logit = cutoff
        floor = _sort_key(cutoff, BITS)
        for start in range(0, size, TILE):
            token_ids = start + tl.arange(0, TILE)
            max_logit = tl.maximum(
                max_logit,
                tl.max(
                    tl.load(logits + token_ids, token_ids < size, other=-float("inf")).to(
                        tl.float32
                    )
                ),
            )
        if top_k > 0:
            floor = _highest_floor(
                logits, size, floor, max_logit, 0.0, top_k.to(tl.float32), BITS, TILE
            )
        if top_p > 0:
            scale = 1 / tl.load(temperatures + index // count)
            wanted_mass = top_p * _mass_above(logits, size, floor, max_logit, scale, BITS, TILE)
            floor = _highest_floor(logits, size, floor, max_logit, scale, wanted_mass, BITS, TILE)
        cutoff = max_logit
        for start in range(0, size, TILE):
            token_ids = start + tl.arange(0, TILE)
            x = tl.load(logits + token_ids, token_ids < size, other=float("inf")).to(tl.float32)
            cutoff = tl.minimum(cutoff, tl.min(tl.where(_sort_key(x, BITS) >= floor, x, max_logit)))
    tl.store(out + index, cutoff)


@torch.library.custom_op("specdec::sampling_cutoffs", mutates_args=())
def sampling_cutoffs(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Return the smallest logit that top-k and top-p keep, [B, T], for `logits` [B, T, V].

    The parameters are [B], as in a `BatchSampling`.
    """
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
    """Return an empty tensor of `sampling_cutoffs`' output shape, for `torch.compile`."""
    return logits.new_empty(logits.shape[:2], dtype=torch.float32)
