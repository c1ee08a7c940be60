"""Training-time test: run the head once for each depth, on its own states, just as it will draft.

The row of anchor a at depth d (from 0) sits at position a + d, reads the token of slot a + d, and learns the
target's distribution at slot a + d + 1. It sees the depth-0 rows up to a, and its own anchor's rows up to depth d.
Shapes: D depths, A anchors, H width.
"""

from collections import defaultdict
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from specdec.attention import PLAIN, QUERY_BLOCK, PackedAttention, Scoring, Segment, bias_from, biased_attention

from ..batches import Pack
from ..loss import chunked_divergence, chunks, divergence, label_probs
from .base import Objective, Scores


class _Block(NamedTuple):
    """Some anchors of one sample. Attention runs block by block, so no work is spent across samples."""

    sample: int
    size: int
    visible: Tensor
    """[size, slots]: which of the sample's slots each anchor sees."""


class UnrolledAttention:
    """Keeps each pass's keys and values, with their gradients, for the passes after it."""

    def __init__(self, pack: Pack) -> None:
        self._packed = PackedAttention([Segment(length) for length in pack.lengths], pack.tokens.device)
        self.positions = self._packed.positions
        self._lengths = pack.lengths
        self._passes: dict[int, list[list[tuple[Tensor, Tensor]]]] = defaultdict(list)
        self._blocks = []
        starts = accumulate(pack.lengths, initial=0)
        for sample, (anchors, start) in enumerate(zip(pack.anchors.split(pack.anchor_counts), starts, strict=False)):
            for first in range(0, len(anchors), QUERY_BLOCK):
                own = anchors[first : first + QUERY_BLOCK] - start
                # Each later anchor takes a slot of its own, which bounds this block's last without a host read.
                slots = pack.lengths[sample] - (len(anchors) - first - len(own))
                self._blocks.append(_Block(sample, len(own), torch.arange(slots, device=own.device) <= own[:, None]))

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN) -> Tensor:
        passes, sizes = self._passes[layer], [block.size for block in self._blocks]
        parts = sizes if passes else self._lengths
        passes.append(list(zip(k.split(parts, 2), v.split(parts, 2), strict=True)))
        if q.shape[2] == self.positions.shape[1]:
            # A lower layer's first pass: every slot is a query, not only the anchors.
            return self._packed(layer, q, k, v)
        outputs = []
        for index, (block, queries) in enumerate(zip(self._blocks, q.split(sizes, 2), strict=True)):
            context = tuple(x[:, :, : block.visible.shape[1]] for x in passes[0][block.sample])
            keys, values = (torch.cat(x, 2) for x in zip(context, *(own[index] for own in passes[1:]), strict=True))
            diagonals = torch.eye(block.size, dtype=torch.bool, device=q.device).repeat(1, len(passes) - 1)
            visible = torch.cat([block.visible, diagonals], 1)
            outputs.append(biased_attention(queries, keys, values, bias_from(visible[None], q, k)))
        return torch.cat(outputs, 1)


class UnrolledObjective(Objective):
    def unroll(self, pack: Pack) -> Tensor:
        """What the output layer reads at each depth and anchor, [D, A, H]. Prompt slots give only keys and values."""
        attend = UnrolledAttention(pack)
        embeddings = self.embed(pack.tokens)[None]
        output = self.head(embeddings, self.head.project(pack.features[None]), attend.positions, attend, pack.anchors)
        outputs = [output]
        for depth in range(1, self.keys.depth):
            # Rows past their reach read a wrong token, but they have no weight and only their successors see them.
            slots = (pack.anchors + depth).clamp(max=len(pack.tokens) - 1)
            output = self.head(embeddings[:, slots], output, attend.positions[:, pack.anchors] + depth, attend)
            outputs.append(output)
        return self.head.readout(torch.cat(outputs))

    def forward(self, pack: Pack) -> dict[str, Tensor]:
        depths = torch.arange(self.keys.depth, device=pack.tokens.device)[:, None]
        decay = self.keys.depth_decay**depths
        weights = (depths < pack.reach) * decay / decay.sum()
        final = self._label_states(pack)
        loss = chunked_divergence(
            _by_label(self.unroll(pack)),
            self.head.lm_head.weight,
            lambda chunk: label_probs(self.teacher(final[chunk]), self.greedy_weight),
            _by_label(weights),
        )
        return {"divergence": loss}

    def score(self, pack: Pack) -> Scores:
        states, final, ids = _by_label(self.unroll(pack)), self._label_states(pack), self.head.target_ids()
        matches, divergences, covered = [], [], []
        for chunk in chunks(len(final), self.head.config.vocab_size, final.device):
            logits, target_logits = self.head.lm_head(states[:, chunk]), self.target_logits(final[chunk])
            best = target_logits.argmax(-1)
            matches.append(ids[logits.argmax(-1)] == best)
            divergences.append(divergence(logits, target_logits[:, ids]))
            covered.append(self.head.t2d[best])
        inside = torch.arange(self.keys.depth, device=final.device)[:, None] < pack.reach
        matched, diverged = (_by_anchor(torch.cat(parts, 1)) * inside for parts in (matches, divergences))
        return Scores(matched, diverged, torch.cat(covered))

    def _label_states(self, pack: Pack) -> Tensor:
        return pack.final[pack.anchors + 1].to(self.target_dtype)


def _by_label(rows: Tensor) -> Tensor:
    """Anchor a at depth d shares its label with anchor a + d at depth 0, so shifted, all depths share one teacher."""
    return torch.stack([row.roll(depth, 0) for depth, row in enumerate(rows)])


def _by_anchor(rows: Tensor) -> Tensor:
    return torch.stack([row.roll(-depth, 0) for depth, row in enumerate(rows)])
