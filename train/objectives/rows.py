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

from specdec.attention import (
    QUERY_BLOCK,
    PackedAttention,
    Scoring,
    Segment,
    bias_from,
    biased_attention,
    varying_shapes,
)

from ..packs import Pack

CPU_BLOCK = 64
"""A block's deeper keys are each seen by one query, so a smaller one wastes less. A GPU wants few launches."""


class Rows:
    """Depth by depth, the anchors that reach it. The bookkeeping is done on the host, so the device never waits."""

    def __init__(self, pack: Pack, depth: int) -> None:
        device = pack.tokens.device
        self.kept = [(pack.reach > d).nonzero()[:, 0] for d in range(min(depth, int(pack.reach.max())))]
        """For each depth, indices into the pack's anchors."""
        self.slots = [pack.anchors[kept].to(device) for kept in self.kept]
        self.parents = [(pack.reach[kept] > d + 1).nonzero()[:, 0].to(device) for d, kept in enumerate(self.kept)]
        """For each depth, which of its rows go on to the next."""
        self.anchor = torch.cat(self.kept)
        self.depth = torch.cat([torch.full_like(kept, d) for d, kept in enumerate(self.kept)])
        self.label = pack.anchors[self.anchor] + self.depth + 1


def masked_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scoring: Scoring) -> Tensor:
    """One row, whose queries see the keys marked in `visible` [T, S]."""
    dtype = q.dtype
    if q.is_cpu:  # Its backward pass is slower in bfloat16.
        q, k, v = q.float(), k.float(), v.float()
    with varying_shapes(), torch.autocast(q.device.type, enabled=False):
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
