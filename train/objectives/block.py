"""Run a block for every anchor in one pass. The root of anchor a is the token in slot a, at position a + 1.

A block sees the context up to slot a, and itself: never the target's state at its root, which holds the answer.
"""

from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from specdec.heads.config import HeadConfig
from specdec.heads.dflash import DFlashConfig, DFlashHead, sees_context, sees_slots
from specdec.ops.attention import PLAIN, QUERY_BLOCK, Recurrence, Scoring
from specdec.support.hardware import send
from specdec.train.data.packing import Pack
from specdec.train.objectives.base import Objective
from specdec.train.objectives.flex import FlexMask, KeyRanges
from specdec.train.objectives.rows import CPU_BLOCK, Rows, first_slots, masked_attention


class _PackedBlocks:
    """The keys are the pack's slots, and then each anchor's block. Only the blocks are queries."""

    def __init__(self, pack: Pack, config: DFlashConfig) -> None:
        self._config, self._first, self.block_size = config, first_slots(pack), config.block_size
        positions = torch.arange(len(self._first)) - self._first
        blocks = positions[pack.anchors, None] + 1 + torch.arange(config.block_size)
        self.positions = send(torch.cat([positions, blocks.flatten()])[None], pack.tokens.device)

    def recur(self, layer: int, recurrence: Recurrence, inputs: list[Tensor]) -> Tensor:
        raise NotImplementedError("A block head has no recurrent layers.")


class BlockAttention(_PackedBlocks):
    """Attends for a run of one sample's blocks at a time, so no work is spent across samples."""

    def __init__(self, pack: Pack, config: DFlashConfig, recompute: bool) -> None:
        super().__init__(pack, config)
        self._lengths = pack.lengths
        self._run = partial(checkpoint, self._attend, use_reentrant=False) if recompute else self._attend
        per_run = max(1, (CPU_BLOCK if pack.tokens.is_cpu else QUERY_BLOCK) // config.block_size)
        starts = accumulate(pack.lengths, initial=0)
        roots = [own - start + 1 for own, start in zip(pack.anchors.split(pack.anchor_counts), starts, strict=False)]
        runs = [(sample, run) for sample, own in enumerate(roots) for run in own.split(per_run) if len(run)]
        self._contexts = [(sample, int(run[-1])) for sample, run in runs]
        self._sizes = [len(run) * config.block_size for _, run in runs]
        self._roots = send(torch.cat(roots), pack.tokens.device).split([len(run) for _, run in runs])

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN) -> Tensor:
        keys, values = (x.split([*self._lengths, *self._sizes], 2) for x in (k, v))
        outputs = []
        for run, ((sample, _), queries) in enumerate(zip(self._contexts, q.split(self._sizes, 2), strict=True)):
            own = len(self._lengths) + run
            outputs.append(self._run(layer, run, queries, keys[sample], keys[own], values[sample], values[own]))
        return torch.cat(outputs, 1)

    def _attend(self, layer: int, run: int, q: Tensor, k: Tensor, own_k: Tensor, v: Tensor, own_v: Tensor) -> Tensor:
        (window, causal), size = self._config.pattern(layer), self._config.block_size
        roots, span = self._roots[run], self._contexts[run][1]
        context = sees_context(roots[:, None] - torch.arange(span, device=q.device), window)
        blocks = torch.kron(
            torch.eye(len(roots), dtype=torch.bool, device=q.device), sees_slots(size, causal, q.device)
        )
        k, v = torch.cat([k[:, :, :span], own_k], 2), torch.cat([v[:, :, :span], own_v], 2)
        return masked_attention(q, k, v, torch.cat([context.repeat_interleave(size, 0), blocks], 1), PLAIN)


class FlexBlockAttention(_PackedBlocks):
    """The twin of `BlockAttention`."""

    def __init__(self, pack: Pack, config: DFlashConfig) -> None:
        super().__init__(pack, config)
        self._anchors = pack.anchors
        self._masks: dict[tuple[int | None, bool], FlexMask] = {}

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN) -> Tensor:
        pattern = self._config.pattern(layer)
        if pattern not in self._masks:
            self._masks[pattern] = FlexMask(self._ranges(*pattern), k.shape[2], q.device)
        return self._masks[pattern].attend(q, k, v, None)

    def _ranges(self, window: int | None, causal: bool) -> KeyRanges:
        size, total = self._config.block_size, len(self._first)
        anchors = self._anchors.repeat_interleave(size)
        rows = torch.arange(len(anchors))
        start, own_start = self._first[anchors].maximum(anchors + 1 - (window or total)), total + rows // size * size
        return KeyRanges(start, anchors + 1, own_start, total + rows + 1 if causal else own_start + size)


class BlockObjective(Objective):
    head: DFlashHead

    @staticmethod
    def block_rows(config: HeadConfig) -> int:
        assert isinstance(config, DFlashConfig)
        return config.block_size

    def unroll(self, pack: Pack) -> tuple[Tensor, Rows]:
        head, config, rows = self.head, self.head.config, Rows(pack, self.keys.depth)
        recompute = self.keys.checkpoint_activations
        attend = FlexBlockAttention(pack, config) if self.flex else BlockAttention(pack, config, recompute)
        tokens = head.blocks(pack.tokens[rows.slots[0]], config.block_size).view(1, -1)
        drafting = send(rows.anchor * config.block_size + config.first_slot + rows.depth, tokens.device)
        outputs = head(tokens, head.project(pack.features[None]), attend.positions, attend, drafting)
        return head.readout(outputs[0], pack.tokens[send(rows.label - 1, tokens.device)]), rows
