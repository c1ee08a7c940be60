"""Attention for a whole pack in one FlexAttention call, which is how a GPU trains. Shapes: T queries, S keys."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from specdec.support.compiling import compiled, varying
from specdec.support.hardware import send

TILE = 128


class KeyRanges(NamedTuple):
    """Each query sees two ranges of keys: some of its sample's slots, and some rows of its own anchor. All are [T]."""

    context_start: Tensor
    context_end: Tensor
    own_start: Tensor
    own_end: Tensor

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        context = (key >= self.context_start[query]) & (key < self.context_end[query])
        return context | ((key >= self.own_start[query]) & (key < self.own_end[query]))


def padded_length(count: int) -> int:
    """Whole tiles, so the mask is never asked about a row that does not exist. A single tile would compile again."""
    return max(2, -(-count // TILE)) * TILE


def tiles_seen(ranges: KeyRanges, keys: int) -> tuple[Tensor, Tensor]:
    """[T / TILE, S / TILE] each: the tiles that need the mask, and those that all their queries see whole."""
    first, last = torch.arange(0, keys, TILE), torch.arange(TILE - 1, keys, TILE)
    start, end, own_start, own_end = (bound.view(-1, TILE) for bound in ranges)

    def touched(start: Tensor, end: Tensor) -> Tensor:
        lowest, highest = start.where(start < end, keys).amin(1, True), end.where(start < end, 0).amax(1, True)
        return (last >= lowest) & (first < highest)

    whole = (first >= start.amax(1, True)) & (last < end.amin(1, True))
    return (touched(start, end) | touched(own_start, own_end)) & ~whole, whole


class FlexMask:
    """Made on the host from the ranges alone, so its cost follows the tiles and not the scores."""

    def __init__(self, ranges: KeyRanges, keys: int, device: torch.device) -> None:
        extra = padded_length(len(ranges[0])) - len(ranges[0])
        # A padding query sees one key of the last real one's, so that no row is empty and no further tile is read.
        fills = int(ranges.context_end[-1]) - 1, int(ranges.context_end[-1]), 0, 0
        ranges = KeyRanges._make(
            F.pad(bound, (0, extra), value=bin_by_tokens) for bound, bin_by_tokens in zip(ranges, fills, strict=True)
        )
        self._ranges = KeyRanges._make(varying(send(bound.int(), device), 0) for bound in ranges)
        masked, whole = tiles_seen(ranges, padded_length(keys))
        self._tiles = []
        for table in (masked, whole, masked.T, whole.T):
            counts, order = table.sum(1), table.contiguous().argsort(dim=1, descending=True, stable=True)
            self._tiles.append(varying(send(counts[None, None].int(), device), 2))
            self._tiles.append(varying(send(order[None, None].int(), device), 2, 3))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        """Takes [1, heads, T or S, D], and returns [1, T, heads, D]."""
        padded = (F.pad(x.transpose(1, 2), (0, 0, 0, 0, 0, padded_length(x.shape[2]) - x.shape[2])) for x in (q, k, v))
        inputs = [varying(x.contiguous(), 1) for x in padded]
        return _kernel(q.device.type)(*inputs, self._ranges, self._tiles, scale)[:, : q.shape[2]]


def _flex(q: Tensor, k: Tensor, v: Tensor, ranges: KeyRanges, tiles: list[Tensor], scale: float | None) -> Tensor:
    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return ranges.sees(query, key)

    mask = BlockMask((q.shape[1], k.shape[1]), *tiles, (TILE, TILE), visible)  # type: ignore[call-arg, arg-type]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return flex_attention(q, k, v, block_mask=mask, scale=scale, enable_gqa=True).transpose(1, 2)


@cache
def _kernel(device: str) -> Callable[..., Tensor]:
    """Uncompiled, it builds every score, which only a test can afford."""
    return _flex if device == "cpu" else compiled(_flex)
