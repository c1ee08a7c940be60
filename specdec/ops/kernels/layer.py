"""Triton kernels for what a `FusedLayer` does between its matmuls. They compute in float32."""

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
    """Add the residual update to one token's hidden state, if there is one, and apply RMSNorm."""
    columns = tl.arange(0, TILE)
    index = tl.program_id(0).to(tl.int64) * SIZE + columns
    mask = columns < SIZE
    row = tl.load(x + index, mask, other=0.0).to(tl.float32)
    if ADDS:
        # The sum is rounded before its norm is taken, as in transformers.
        added = (row + tl.load(update + index, mask, other=0.0).to(tl.float32)).to(
            total.dtype.element_ty
        )
        tl.store(total + index, added, mask)
        row = added.to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(row * row) / SIZE + eps)
    tl.store(out + index, row * inverse_rms * tl.load(gain + columns, mask, other=0.0), mask)


def rms_norm(x: Tensor, update: Tensor | None, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Add `update`, if given, to `x`, and return the sum and its RMSNorm."""
    x = x.contiguous()
    size = len(gain)
    tile = triton.next_power_of_2(size)
    total = x if update is None else torch.empty_like(x)
    out = torch.empty_like(x)
    update = None if update is None else update.contiguous()
    with torch.cuda.device_of(x):
        _rms_norm[(x.numel() // size,)](
            x,
            update,
            gain,
            total,
            out,
            eps,
            update is not None,
            size,
            tile,
            num_warps=min(16, max(1, tile // 512)),
        )
    return total, out


@triton.jit
def _gate(
    gate_up: tl.tensor, out: tl.tensor, GELU: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Compute one tile of `activation(gate) * up` for one token."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < SIZE
    gate_up = gate_up + row * (2 * SIZE) + columns
    x = tl.load(gate_up, mask, other=0.0).to(tl.float32)
    up = tl.load(gate_up + SIZE, mask, other=0.0)
    # Both SiLU and the tanh form of GELU are x times the sigmoid of a polynomial.
    inner = 1.59576912 * (x + 0.044715 * x * x * x) if GELU else x
    tl.store(out + row * SIZE + columns, x * tl.sigmoid(inner) * up.to(tl.float32), mask)


def gate(gate_up: Tensor, gelu: bool) -> Tensor:
    """Return `activation(gate) * up` for the halves of the last axis, with SiLU or tanh GELU."""
    size = gate_up.shape[-1] // 2
    out = gate_up.new_empty(*gate_up.shape[:-1], size)
    with torch.cuda.device_of(out):
        _gate[out.numel() // size, triton.cdiv(size, GATE_TILE)](
            gate_up.contiguous(), out, gelu, size, GATE_TILE
        )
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
    """Apply the QK norm and RoPE to one head of one token, and cache it if it is a KV head."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    dims = tl.arange(0, TILE)
    mask = dims < DIM
    partners = (dims + DIM // 2) % DIM
    qkv += (token * (HEADS + 2 * KEY_HEADS) + head) * DIM
    x = tl.load(qkv + dims, mask, other=0.0).to(tl.float32)
    partner = tl.load(qkv + partners, mask, other=0.0).to(tl.float32)
    if NORMS:
        inverse_rms = tl.rsqrt(tl.sum(x * x) / DIM + eps)
        x *= inverse_rms * tl.load(gain + head * DIM + dims, mask, other=0.0)
        partner *= inverse_rms * tl.load(gain + head * DIM + partners, mask, other=0.0)
    index = token * DIM + dims
    x = x * tl.load(cos + index, mask, other=0.0).to(tl.float32)
    x += partner * tl.load(sin + index, mask, other=0.0).to(tl.float32)
    if head < HEADS:
        tl.store(q + (token * HEADS + head) * DIM + dims, x, mask)
    else:
        page = (tl.load(blocks + token) * KEY_HEADS + head - HEADS) * (BLOCK * DIM)
        offset = tl.load(offsets + token)
        tl.store(keys + page + dims * BLOCK + offset, x, mask)
        tl.store(
            values + page + offset * DIM + dims, tl.load(qkv + KEY_HEADS * DIM + dims, mask), mask
        )


def rotate_and_store(
    qkv: Tensor,
    cos_sin: tuple[Tensor, Tensor],
    gain: Tensor | None,
    eps: float,
    stores: tuple[Tensor, Tensor],
    slots: tuple[Tensor, Tensor],
) -> Tensor:
    """Apply the QK norm and RoPE, write keys and values to the KV cache, and return the queries.

    `qkv` is [B, T, all heads, D], `stores` are one layer's key and value caches, and `slots` are
    each token's block and offset, [B, T]. The queries are [B, T, heads, D].
    """
    batch_size, num_tokens, all_heads, dim = qkv.shape
    key_heads = stores[0].shape[1]
    heads = all_heads - 2 * key_heads
    q = qkv.new_empty(batch_size, num_tokens, heads, dim)
    with torch.cuda.device_of(q):
        _rotate_and_store[batch_size * num_tokens, heads + key_heads](
            qkv.contiguous(),
            *(table.expand(batch_size, num_tokens, 1, dim).contiguous() for table in cos_sin),
            gain,
            *stores,
            *(indices.contiguous() for indices in slots),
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
