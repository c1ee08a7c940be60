"""The unrolled attention pattern as one FlexAttention call for each depth, which is how a GPU runs it."""

from collections import defaultdict
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from specdec.attention import PackedAttention, Scoring, Segment

from ..packs import Pack
from .rows import Rows

TILE = 128
"""Queries and keys are padded to whole tiles, so the mask is never asked about a row that does not exist."""


@cache
def _kernels(device: str) -> tuple[Any, Any]:
    """Uncompiled, both build every score, which only a test can afford."""
    if device == "cpu":
        return flex_attention, create_block_mask
    return torch.compile(flex_attention, dynamic=True), torch.compile(create_block_mask, dynamic=True)


class FlexUnrolledAttention(PackedAttention):
    """The twin of `UnrolledAttention`."""

    def __init__(self, pack: Pack, rows: Rows) -> None:
        super().__init__([Segment(length) for length in pack.lengths], pack.tokens.device)
        self._slots = [torch.arange(len(pack.tokens), device=pack.tokens.device), *rows.slots[1:]]
        self._anchors = rows.slots[0]
        self._passes: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._masks: dict[tuple[int, int, int | None], BlockMask] = {}

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        passes, count = self._passes[layer], q.shape[2]
        passes.append((k, v))
        key = len(passes) - 1, count, scoring.window
        if key not in self._masks:
            self._masks[key] = self._mask(*key)
        parts = q, *(torch.cat(each, 2) for each in zip(*passes, strict=True))
        padded = (F.pad(x, (0, 0, 0, -x.shape[2] % TILE)) for x in parts)
        out = _kernels(q.device.type)[0](*padded, block_mask=self._masks[key], scale=scoring.scale, enable_gqa=True)
        return out[:, :, :count].transpose(1, 2)

    def _mask(self, depth: int, count: int, window: int | None) -> BlockMask:
        slots = self._slots[depth] if count == len(self._slots[depth]) else self._anchors
        passes = self._slots[: depth + 1]
        # A key's distance from a query is `slots + depth - key_slots - key_depths`; these are each query's limits.
        nearest = slots + depth - (window or 2**30) + 1
        first = slots - self.positions[0, slots]
        # Padding queries see the first key, so that no row is empty. Padding keys belong to no anchor.
        slots, nearest, first = (F.pad(x, (0, -count % TILE)) for x in (slots, nearest, first))
        key_slots = torch.cat(passes)
        key_depths = torch.cat([torch.full_like(each, d) for d, each in enumerate(passes)])
        key_slots, key_depths = (F.pad(x, (0, -len(x) % TILE), value=-1) for x in (key_slots, key_depths))

        def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            slot, deep = key_slots[key], key_depths[key]
            context = (deep == 0) & (slot <= slots[query]) & (slot >= first[query])
            return (context | ((deep > 0) & (slot == slots[query]))) & (slot + deep >= nearest[query])

        return _kernels(slots.device.type)[1](visible, None, None, len(slots), len(key_slots), slots.device, TILE)
