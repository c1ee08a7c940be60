"""A Triton grouped matmul for mixture-of-experts layers, tuned for the few tokens of a round.

A pair is a token with one of its experts. A program takes one expert and a tile of its outputs, and
loops over the pairs that were routed there. So an expert's weights are read once, or not at all,
and the host need not know which.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

INPUT_BYTES = 256
OUTPUT_TILE = 32
"""Narrow tiles give a single token's few experts enough programs to fill a GPU."""


@triton.jit
def _expert_products(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    HAS_BIAS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    PAIR_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
) -> None:
    """Multiply the tokens that were routed to one expert by one tile of that expert's weight."""
    expert = tl.program_id(1).to(tl.int64)
    outputs = tl.program_id(0) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    first = tl.load(starts + expert).to(tl.int32)
    end = tl.load(starts + expert + 1).to(tl.int32)
    weights += expert * EXPERT_STRIDE + outputs[None, :] * OUTPUT_STRIDE
    output_mask = (outputs < OUTPUTS)[None, :]
    for start in range(first, end, PAIR_TILE):
        sorted_indices = start + tl.arange(0, PAIR_TILE)
        pairs = tl.load(order + sorted_indices, sorted_indices < end, other=0)[:, None]
        pair_mask = (sorted_indices < end)[:, None]
        sums = tl.zeros([PAIR_TILE, OUTPUT_TILE], tl.float32)
        for column in range(0, INPUTS, INPUT_TILE):
            inputs = column + tl.arange(0, INPUT_TILE)
            a = tl.load(
                x + pairs // PAIRS_PER_ROW * INPUTS + inputs[None, :],
                pair_mask & (inputs < INPUTS)[None, :],
                0.0,
            )
            b = tl.load(
                weights + inputs[:, None] * INPUT_STRIDE,
                output_mask & (inputs < INPUTS)[:, None],
                0.0,
            )
            sums += tl.dot(a, b, input_precision="ieee")
        if HAS_BIAS:
            sums += tl.load(bias + expert * OUTPUTS + outputs[None, :], output_mask, 0.0).to(
                tl.float32
            )
        tl.store(out + pairs * OUTPUTS + outputs[None, :], sums, pair_mask & output_mask)


@torch.library.custom_op("specdec::expert_products", mutates_args=())
def expert_products(
    x: Tensor, weights: Tensor, bias: Tensor | None, order: Tensor, starts: Tensor
) -> Tensor:
    """Apply each token's routed experts' linear layers, and return [pairs, outputs].

    `weights` is [experts, outputs, inputs], and `x` has a row for each token or each pair. `order`
    lists the pairs by expert, and `starts` [experts + 1] says where each expert's pairs begin in
    it.
    """
    experts, outputs, inputs = weights.shape
    out = x.new_empty(len(order), outputs)
    with torch.cuda.device_of(x):
        _expert_products[triton.cdiv(outputs, OUTPUT_TILE), experts](
            x.contiguous(),
            weights,
            None if bias is None else bias.contiguous(),
            order,
            starts,
            out,
            bias is not None,
            len(order) // len(x),
            outputs,
            inputs,
            *weights.stride(),
            PAIR_TILE=16 if len(order) <= 16 * experts else 64,
            OUTPUT_TILE=OUTPUT_TILE,
            INPUT_TILE=INPUT_BYTES // x.element_size(),
        )
    return out


@expert_products.register_fake
def _output_like(
    x: Tensor, weights: Tensor, bias: Tensor | None, order: Tensor, starts: Tensor
) -> Tensor:
    """Return an empty tensor of `expert_products`' output shape, for `torch.compile`."""
    return x.new_empty(order.shape[0], weights.shape[1])
