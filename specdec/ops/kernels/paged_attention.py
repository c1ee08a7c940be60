"""Attention over a block table, for the few queries of a round. `AttentionMetadata` describes the arguments.

A program takes one row, one key head, a tile of the queries that share that head, and one split of the row's blocks.
Splitting keeps the GPU busy at small batches. A second kernel joins the splits by their softmax totals.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.kv_cache import BLOCK_SIZE

PROGRAMS = 256
"""Rows are split until there are about this many programs, which is two for each processor of an H100."""
MOST_SPLITS = 32
SMALLEST_TILE = 16
"""The least that `tl.dot` takes along any axis."""
TILE_ELEMENTS = 64 * 128
"""Queries times head size in a tile, so that its sums stay in registers."""


@triton.jit(
    do_not_specialize=["table_stride", "mask_row_stride", "mask_stride", "chosen_stride", "count", "nodes", "splits"]
)
def _attend_split(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    tree_mask: tl.tensor,
    starts: tl.tensor,
    chosen: tl.tensor,
    sums: tl.tensor,
    log_totals: tl.tensor,
    q_row_stride: int,
    q_head_stride: int,
    q_stride: int,
    table_stride: int,
    mask_row_stride: int,
    mask_stride: int,
    chosen_stride: int,
    count: int,
    nodes: int,
    splits: int,
    scale: float,
    SOFTCAP: tl.constexpr,
    WINDOWED: tl.constexpr,
    SPARSE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, split = tl.program_id(0).to(tl.int64), tl.program_id(2)
    key_head, tile = tl.program_id(1) % KEY_HEADS, tl.program_id(1) // KEY_HEADS
    stacked = tile * QUERY_TILE + tl.arange(0, QUERY_TILE)
    real, position, head = stacked < GROUP * count, stacked // GROUP, key_head * GROUP + stacked % GROUP
    key_dims, value_dims, offsets = tl.arange(0, KEY_TILE), tl.arange(0, VALUE_TILE), tl.arange(0, BLOCK)
    q += row * q_row_stride + (head * q_head_stride + position * q_stride)[:, None] + key_dims[None, :]
    queries = tl.load(q, real[:, None] & (key_dims < KEY_DIM)[None, :], other=0.0)
    tree_mask += row * mask_row_stride + position[:, None] * mask_stride

    length = tl.load(lengths + row).to(tl.int32)
    start = tl.zeros([QUERY_TILE], tl.int32)
    if WINDOWED:
        start = tl.where(real, tl.load(starts + row * count + position, real, other=0).to(tl.int32), length)
    first, end = tl.min(start) // BLOCK, tl.cdiv(length + nodes, BLOCK)
    share = tl.cdiv(end - first, splits)

    # The softmax runs online. Its maximum starts finite, so that a query that has seen no key yet gives no NaN.
    top = tl.full([QUERY_TILE], -1e30, tl.float32)
    total = tl.zeros([QUERY_TILE], tl.float32)
    mixed = tl.zeros([QUERY_TILE, VALUE_TILE], tl.float32)
    for column in range(first + split * share, tl.minimum(first + (split + 1) * share, end)):
        read = True
        if SPARSE:
            # A block is read once for all these queries, and not at all if none of them has chosen it.
            own = ((row * KEY_HEADS + key_head) * count + position) * chosen_stride
            wanted = tl.load(chosen + own + column, real, other=0) != 0
            read = tl.max(wanted.to(tl.int32)) > 0
        if read:
            page = tl.load(table + row * table_stride + column) * KEY_HEADS + key_head
            at = page * (KEY_DIM * BLOCK) + key_dims[:, None] * BLOCK + offsets[None, :]
            k = tl.load(keys + at, (key_dims < KEY_DIM)[:, None], other=0.0)
            at = page * (BLOCK * VALUE_DIM) + offsets[:, None] * VALUE_DIM + value_dims[None, :]
            v = tl.load(values + at, (value_dims < VALUE_DIM)[None, :], other=0.0)
            scores = tl.dot(queries, k, input_precision="ieee") * scale
            if SOFTCAP > 0:
                scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)  # This is tanh.
            slot = (column * BLOCK + offsets)[None, :]
            node = slot - length
            in_tree = tl.load(tree_mask + node, real[:, None] & (node >= 0) & (node < nodes), other=0) != 0
            scores = tl.where(in_tree | ((node < 0) & (slot >= start[:, None])), scores, -float("inf"))
            if SPARSE:
                scores = tl.where(wanted[:, None], scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
            mixed = mixed * decay[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
            top, total = new_top, total * decay + tl.sum(weights, 1)

    total = tl.where(total > 0, total, 1.0)
    at = ((row * count + position) * (KEY_HEADS * GROUP) + head) * splits + split
    tl.store(log_totals + at, top + tl.log(total), real)
    inside = real[:, None] & (value_dims < VALUE_DIM)[None, :]
    tl.store(sums + at[:, None] * VALUE_DIM + value_dims[None, :], mixed / total[:, None], inside)


@triton.jit(do_not_specialize=["splits"])
def _join_splits(
    sums: tl.tensor,
    log_totals: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    splits: int,
    HAS_SINKS: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    SPLIT_TILE: tl.constexpr,
) -> None:
    query, split, dims = tl.program_id(0).to(tl.int64), tl.arange(0, SPLIT_TILE), tl.arange(0, VALUE_TILE)
    at = query * splits + split
    logs = tl.load(log_totals + at, split < splits, other=-float("inf"))
    top = tl.max(logs)
    weights = tl.exp(logs - top)
    total = tl.sum(weights)
    if HAS_SINKS:
        # A sink is one more score in the softmax, with no value.
        total += tl.exp(tl.load(sinks + query % HEADS).to(tl.float32) - top)
    inside = (split < splits)[:, None] & (dims < VALUE_DIM)[None, :]
    parts = tl.load(sums + at[:, None] * VALUE_DIM + dims[None, :], inside, other=0.0)
    tl.store(out + query * VALUE_DIM + dims, tl.sum(parts * weights[:, None], 0) / total, dims < VALUE_DIM)


def _tile(size: int) -> int:
    return max(SMALLEST_TILE, triton.next_power_of_2(size))


@torch.library.custom_op("specdec::paged_attention", mutates_args=())
def paged_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    lengths: Tensor,
    tree_mask: Tensor,
    starts: Tensor | None,
    chosen: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
) -> Tensor:
    """Returns [B, T, heads, D]. A `softcap` of 0 is none."""
    (rows, heads, count, key_dim), (_, key_heads, _, value_dim) = q.shape, values.shape
    group, key_tile, value_tile = heads // key_heads, _tile(key_dim), _tile(value_dim)
    query_tile = min(_tile(group * count), _tile(TILE_ELEMENTS // max(128, key_tile, value_tile)))
    programs = key_heads * triton.cdiv(group * count, query_tile)
    splits = max(1, min(MOST_SPLITS, PROGRAMS // (rows * programs)))
    q = q if q.stride(3) == 1 else q.contiguous()
    tree_mask = tree_mask.contiguous().view(torch.uint8).expand(rows, -1, -1)
    out = q.new_empty(rows, count, heads, value_dim)
    sums = q.new_empty(rows, count, heads, splits, value_dim, dtype=torch.float32)
    log_totals = sums.new_empty(sums.shape[:-1])
    with torch.cuda.device_of(q):
        _attend_split[rows, programs, splits](
            q,
            keys,
            values,
            table,
            lengths.contiguous(),
            tree_mask,
            None if starts is None else starts.contiguous(),
            None if chosen is None else chosen.contiguous().view(torch.uint8),
            sums,
            log_totals,
            *q.stride()[:3],
            table.stride(0),
            *tree_mask.stride()[:2],
            0 if chosen is None else chosen.shape[-1],
            count,
            tree_mask.shape[2],
            splits,
            scale,
            SOFTCAP=softcap,
            WINDOWED=starts is not None,
            SPARSE=chosen is not None,
            KEY_HEADS=key_heads,
            GROUP=group,
            KEY_DIM=key_dim,
            VALUE_DIM=value_dim,
            KEY_TILE=key_tile,
            VALUE_TILE=value_tile,
            QUERY_TILE=query_tile,
            BLOCK=BLOCK_SIZE,
            # Each stage holds a block's keys and values in shared memory, of which some GPUs have under 100 KB.
            num_stages=3 if (key_tile + value_tile) * q.element_size() <= 512 else 1,
        )
        _join_splits[(rows * count * heads,)](
            sums,
            log_totals,
            sinks,
            out,
            splits,
            HAS_SINKS=sinks is not None,
            HEADS=heads,
            VALUE_DIM=value_dim,
            VALUE_TILE=value_tile,
            SPLIT_TILE=MOST_SPLITS if splits > 2 else 2,
        )
    return out


@paged_attention.register_fake
def _output_like(q: Tensor, keys: Tensor, values: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], values.shape[3])
