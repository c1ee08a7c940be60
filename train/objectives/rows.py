"""The rows of a training pack, and who sees whom among them.

The row of anchor a at depth d (from 0) sits at position a + d and learns the target's distribution at slot a + d + 1.
It sees the depth-0 rows up to a, and its own anchor's rows up to depth d: just what it sees when drafting.
"""

from collections import defaultdict
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from specdec.ops.attention import QUERY_BLOCK, Scoring, bias_from, biased_attention, varying_shapes
from specdec.ops.packed_attention import PackedAttention, Segment
from specdec.support.hardware import send
from specdec.train.data.packing import Pack
from specdec.train.objectives.flex import FlexMask, KeyRanges

CPU_BLOCK = 64
"""A block's deeper keys are each seen by one query, so a smaller one wastes less. A GPU wants few launches."""


class Rows:
    """Depth by depth, the anchors that reach it. The bookkeeping is done on the host, so the device never waits."""

    def __init__(self, pack: Pack, depth: int) -> None:
        device = pack.tokens.device
        self.kept = [(pack.reach > d).nonzero()[:, 0] for d in range(min(depth, int(pack.reach.max())))]
        """For each depth, indices into the pack's anchors."""
        self.slots = [send(pack.anchors[kept], device) for kept in self.kept]
        self.parents = [send((pack.reach[kept] > d + 1).nonzero()[:, 0], device) for d, kept in enumerate(self.kept)]
        """For each depth, which of its rows go on to the next."""
        self.anchor = torch.cat(self.kept)
        self.depth = torch.cat([torch.full_like(kept, d) for d, kept in enumerate(self.kept)])
        self.label = pack.anchors[self.anchor] + self.depth + 1


def first_slots(pack: Pack) -> Tensor:
    """[T], on the host: for each slot, the first of its sample."""
    lengths = torch.tensor(pack.lengths)
    return (lengths.cumsum(0) - lengths).repeat_interleave(lengths)


def masked_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scoring: Scoring) -> Tensor:
    """One row, whose queries see the keys marked in `visible` [T, S]."""
    dtype = q.dtype
    if q.is_cpu:  # Its backward pass is slower in bfloat16.
        q, k, v = q.float(), k.float(), v.float()
    with varying_shapes(q.device), torch.autocast(q.device.type, enabled=False):
        return biased_attention(q, k, v, bias_from(visible[None], q, k), scoring).to(dtype)


class UnrolledAttention(PackedAttention):
    """Called once for each depth and layer. It keeps each pass's keys and values, with their gradients.

    Attention runs on a block of one sample's anchors at a time, so no work is spent across samples. With `recompute`,
    a block's joined keys and its mask are built again for the backward pass, not kept.
    """

    def __init__(self, pack: Pack, rows: Rows, recompute: bool = False) -> None:
        super().__init__([Segment(length) for length in pack.lengths], pack.tokens.device)
        self._lengths = pack.lengths
        self._recompute = recompute
        self._passes: dict[int, list[list[tuple[Tensor, Tensor]]]] = defaultdict(list)
        starts = accumulate(pack.lengths, initial=0)
        blocks = [
            (sample, block - start)
            for sample, (anchors, start) in enumerate(zip(pack.anchors.split(pack.anchor_counts), starts, strict=False))
            for block in anchors.split(min(QUERY_BLOCK, CPU_BLOCK) if pack.tokens.is_cpu else QUERY_BLOCK)
            if len(block)
        ]
        self._blocks = [(sample, int(block[-1]) + 1) for sample, block in blocks]
        owner = torch.cat([torch.full_like(block, index) for index, (_, block) in enumerate(blocks)])
        self._sizes = [owner[kept].bincount(minlength=len(blocks)).tolist() for kept in rows.kept]
        self._anchors = [self.positions[0, s].split(n) for s, n in zip(rows.slots, self._sizes, strict=True)]

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        passes = self._passes[layer]
        depth = len(passes)
        parts = self._sizes[depth] if depth else self._lengths
        passes.append(list(zip(k.split(parts, 2), v.split(parts, 2), strict=True)))
        if q.shape[2] == self.positions.shape[1]:
            # A first pass in which every slot is a query, not only the anchors.
            return super()._attend(layer, q, k, v, scoring)
        run = partial(checkpoint, self._block, use_reentrant=False) if self._recompute else self._block
        outputs = []
        for index, ((sample, _), queries) in enumerate(zip(self._blocks, q.split(self._sizes[depth], 2), strict=True)):
            if queries.shape[2]:
                outputs.append(run(index, queries, [passes[0][sample], *(own[index] for own in passes[1:])], scoring))
        return torch.cat(outputs, 1)

    def _block(self, index: int, q: Tensor, passes: list[tuple[Tensor, Tensor]], scoring: Scoring) -> Tensor:
        span = self._blocks[index][1]
        k, v = (torch.cat([context[:, :, :span], *own], 2) for context, *own in zip(*passes, strict=True))
        return masked_attention(q, k, v, self._visible(index, len(passes) - 1, span, scoring.window), scoring)

    def _visible(self, block: int, depth: int, span: int, window: int | None) -> Tensor:
        anchors = self._anchors[depth][block][:, None]
        behind = anchors - torch.arange(span, device=anchors.device)
        reach = (window or span + depth) - depth
        own = [(anchors == self._anchors[d][block]) & (reach + d > 0) for d in range(1, depth + 1)]
        return torch.cat([(behind >= 0) & (behind < reach), *own], 1)


class FlexUnrolledAttention(PackedAttention):
    """The twin of `UnrolledAttention`. Its keys are the slots', then each anchor's deeper ones side by side."""

    def __init__(self, pack: Pack, rows: Rows) -> None:
        super().__init__([Segment(length) for length in pack.lengths], pack.tokens.device)
        self._anchors, self._rows, self._first = pack.anchors, rows, first_slots(pack)
        self._context: dict[int, tuple[Tensor, Tensor]] = {}
        self._own: dict[int, list[Tensor]] = {}
        """For each layer, the keys and the values of the anchors that are still going, [anchors, depth, heads, D]."""
        self._masks: dict[tuple[int, int, int | None], FlexMask] = {}

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        depth = 0
        if layer not in self._context:
            self._context[layer] = k, v
        else:
            own = [x[0].transpose(0, 1)[:, None] for x in (k, v)]
            if earlier := self._own.get(layer):
                going = self._rows.parents[earlier[0].shape[1]]
                own = [torch.cat([old[going], new], 1) for old, new in zip(earlier, own, strict=True)]
            self._own[layer], depth = own, own[0].shape[1]
            k, v = (
                torch.cat([context.transpose(1, 2), deeper.flatten(0, 1)[None]], 1).transpose(1, 2)
                for context, deeper in zip(self._context[layer], own, strict=True)
            )
        key = depth, q.shape[2], scoring.window
        if key not in self._masks:
            self._masks[key] = FlexMask(self._ranges(*key), k.shape[2], q.device)
        return self._masks[key].attend(q, k, v, scoring.scale)

    def _ranges(self, depth: int, count: int, window: int | None) -> KeyRanges:
        total = len(self._first)
        # In a first pass every slot may be a query, not only the anchors.
        slots = torch.arange(total) if count == total else self._anchors[self._rows.kept[depth]]
        window = window or total + depth
        own_end = total + (torch.arange(count) + 1) * depth
        start = self._first[slots].maximum(slots + depth - window + 1)
        return KeyRanges(start, slots + 1, own_end - min(depth, window), own_end)
