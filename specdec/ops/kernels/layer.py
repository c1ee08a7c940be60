"""What a FusedLayer does between its matrix products, in one kernel each. They compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.kv_cache import BLOCK_SIZE

GATE_TILE = 1024


@triton.jit
def _rms_norm(
    x: tl.tensor,
    update: tl.tensor,
    gain: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    eps: float,
    ADDS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE)
    at, inside = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    row = tl.load(x + at, inside, other=0.0).to(tl.float32)
    if ADDS:
        # The sum is rounded before its norm is taken, as the stock layer's is.
        added = (row + tl.load(update + at, inside, other=0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + at, added, inside)
        row = added.to(tl.float32)
    factor = tl.rsqrt(tl.sum(row * row) / SIZE + eps)
    tl.store(out + at, row * factor * tl.load(gain + columns, inside, other=0.0), inside)


def rms_norm(x: Tensor, update: Tensor | None, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`x` plus any `update` of the same shape, and the norm of that."""
    x, size, tile = x.contiguous(), len(gain), triton.next_power_of_2(len(gain))
    total, out = x if update is None else torch.empty_like(x), torch.empty_like(x)
    update = None if update is None else update.contiguous()
    with torch.cuda.device_of(x):
        _rms_norm[(x.numel() // size,)](
            x, update, gain, total, out, eps, update is not None, size, tile, num_warps=min(16, max(1, tile // 512))
        )
    return total, out


@triton.jit
def _gate(gate_up: tl.tensor, out: tl.tensor, GELU: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside, gate_up = columns < SIZE, gate_up + row * (2 * SIZE) + columns
    x, up = tl.load(gate_up, inside, other=0.0).to(tl.float32), tl.load(gate_up + SIZE, inside, other=0.0)
    # Both SiLU and the tanh form of GELU are x times the sigmoid of a polynomial.
    inner = 1.59576912 * (x + 0.044715 * x * x * x) if GELU else x
    tl.store(out + row * SIZE + columns, x * tl.sigmoid(inner) * up.to(tl.float32), inside)


def gate(gate_up: Tensor, gelu: bool) -> Tensor:
    """The activation of the first half of the last axis, times the second half."""
    size = gate_up.shape[-1] // 2
    out = gate_up.new_empty(*gate_up.shape[:-1], size)
    with torch.cuda.device_of(out):
        _gate[out.numel() // size, triton.cdiv(size, GATE_TILE)](gate_up.contiguous(), out, gelu, size, GATE_TILE)
    return out


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    gain: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    blocks: tl.tensor,
    offsets: tl.tensor,
    q: tl.tensor,
    eps: float,
    NORMS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes one token's query head, or one of its key heads together with that head's values."""
    token, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, TILE)
    inside, partners = dims < DIM, (dims + DIM // 2) % DIM
    qkv += (token * (HEADS + 2 * KEY_HEADS) + head) * DIM
    x = tl.load(qkv + dims, inside, other=0.0).to(tl.float32)
    partner = tl.load(qkv + partners, inside, other=0.0).to(tl.float32)
    if NORMS:
        factor = tl.rsqrt(tl.sum(x * x) / DIM + eps)
        x *= factor * tl.load(gain + head * DIM + dims, inside, other=0.0)
        partner *= factor * tl.load(gain + head * DIM + partners, inside, other=0.0)
    at = token * DIM + dims
    x = x * tl.load(cos + at, inside, other=0.0).to(tl.float32)
    x += partner * tl.load(sin + at, inside, other=0.0).to(tl.float32)
    if head < HEADS:
        tl.store(q + (token * HEADS + head) * DIM + dims, x, inside)
    else:
        page, offset = (tl.load(blocks + token) * KEY_HEADS + head - HEADS) * (BLOCK * DIM), tl.load(offsets + token)
        tl.store(keys + page + dims * BLOCK + offset, x, inside)
        tl.store(values + page + offset * DIM + dims, tl.load(qkv + KEY_HEADS * DIM + dims, inside), inside)


def rotate_and_store(
    qkv: Tensor,
    cos_sin: tuple[Tensor, Tensor],
    gain: Tensor | None,
    eps: float,
    stores: tuple[Tensor, Tensor],
    slots: tuple[Tensor, Tensor],
) -> Tensor:
    """Norm and rotate the queries and keys of `qkv` [B, T, all heads, D], and write the keys and values to their
    `slots` [B, T] in one layer of a `KVCache`. Returns the queries, [B, T, heads, D]."""
    (rows, count, every, dim), key_heads = qkv.shape, stores[0].shape[1]
    heads = every - 2 * key_heads
    q = qkv.new_empty(rows, count, heads, dim)
    with torch.cuda.device_of(q):
        _rotate_and_store[rows * count, heads + key_heads](
            qkv.contiguous(),
            *(part.expand(rows, count, 1, dim).contiguous() for part in cos_sin),
            gain,
            *stores,
            *(part.contiguous() for part in slots),
            q,
            eps,
            NORMS=gain is not None,
            HEADS=heads,
            KEY_HEADS=key_heads,
            DIM=dim,
            TILE=triton.next_power_of_2(dim),
            BLOCK=BLOCK_SIZE,
            num_warps=1,
        )
    return q
