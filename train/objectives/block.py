"""The objective of block heads such as DFlash, which runs every anchor's block in one pass.

The root of anchor a is the token in slot a, at position a + 1. A block attends to itself and to the
context up to slot a. It never sees the target's state at its root, which would give away the label.
"""

from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from specdec.heads.config import HeadConfig
from specdec.heads.dflash import DFlashConfig, DFlashHead, block_slot_mask, context_mask
from specdec.ops.attention import PLAIN, QUERY_BLOCK, Recurrence, Scoring
from specdec.support.hardware import copy_to_device
from specdec.train.data.packing import Pack
from specdec.train.objectives.base import Objective
from specdec.train.objectives.flex import FlexMask, KeyRanges
from specdec.train.objectives.rows import (
    CPU_QUERY_BLOCK,
    Rows,
    masked_attention,
    sample_start_slots,
)


class _PackedBlocks:
    """The layout that both block attentions share.

    The keys are the micro-batch's slots, followed by each anchor's block. Only blocks are queries.
    """

    def __init__(self, pack: Pack, config: DFlashConfig) -> None:
        self._config = config
        self._sample_starts = sample_start_slots(pack)
        self.block_size = config.block_size
        slot_positions = torch.arange(len(self._sample_starts)) - self._sample_starts
        block_positions = slot_positions[pack.anchors, None] + 1 + torch.arange(config.block_size)
        positions = torch.cat([slot_positions, block_positions.flatten()])
        self.positions = copy_to_device(positions[None], pack.tokens.device)

    def recur(self, layer: int, recurrence: Recurrence, inputs: list[Tensor]) -> Tensor:
        """Raise `NotImplementedError`, since a block head has no recurrent layers."""
        raise NotImplementedError("A block head has no recurrent layers.")


class BlockAttention(_PackedBlocks):
    """An `Attend` for training blocks, with dense masks.

    It handles one group of blocks at a time, all from one sample, so no work is spent across
    samples. With `recompute`, a group's keys and mask are rebuilt in the backward pass.
    """

    def __init__(self, pack: Pack, config: DFlashConfig, recompute: bool) -> None:
        super().__init__(pack, config)
        self._lengths = pack.lengths
        self._recompute = recompute
        max_queries = CPU_QUERY_BLOCK if pack.tokens.is_cpu else QUERY_BLOCK
        blocks_per_group = max(1, max_queries // config.block_size)
        sample_starts = list(accumulate(pack.lengths, initial=0))
        self._group_samples: list[int] = []
        group_roots = []
        for sample, anchors in enumerate(pack.anchors.split(pack.anchor_counts)):
            if len(anchors):
                root_positions = anchors - sample_starts[sample] + 1
                for roots in root_positions.split(blocks_per_group):
                    self._group_samples.append(sample)
                    group_roots.append(roots)
        self._context_lengths = [int(roots[-1]) for roots in group_roots]
        self._group_sizes = [len(roots) * config.block_size for roots in group_roots]
        device_roots = copy_to_device(torch.cat(group_roots), pack.tokens.device)
        self._root_positions = device_roots.split([len(roots) for roots in group_roots])

    def __call__(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN
    ) -> Tensor:
        """Attend from each block to its context and to itself. Returns [1, T, heads, head_dim]."""
        sizes = [*self._lengths, *self._group_sizes]
        keys = k.split(sizes, 2)
        values = v.split(sizes, 2)
        queries = q.split(self._group_sizes, 2)
        attend = self._attend_group
        if self._recompute:
            attend = partial(checkpoint, attend, use_reentrant=False)
        outputs = []
        for group, sample in enumerate(self._group_samples):
            blocks = len(self._lengths) + group
            kv = keys[sample], keys[blocks], values[sample], values[blocks]
            outputs.append(attend(layer, group, queries[group], *kv))
        return torch.cat(outputs, 1)

    def _attend_group(
        self,
        layer: int,
        group: int,
        q: Tensor,
        context_k: Tensor,
        block_k: Tensor,
        context_v: Tensor,
        block_v: Tensor,
    ) -> Tensor:
        """Attend from one group of blocks: each to the context before its root, and to itself."""
        window, causal = self._config.pattern(layer)
        roots = self._root_positions[group]
        length = self._context_lengths[group]
        distance = roots[:, None] - torch.arange(length, device=q.device)
        to_context = context_mask(distance, window).repeat_interleave(self.block_size, 0)
        same_block = torch.eye(len(roots), dtype=torch.bool, device=q.device)
        to_blocks = torch.kron(same_block, block_slot_mask(self.block_size, causal, q.device))
        k = torch.cat([context_k[:, :, :length], block_k], 2)
        v = torch.cat([context_v[:, :, :length], block_v], 2)
        return masked_attention(q, k, v, torch.cat([to_context, to_blocks], 1), PLAIN)


class FlexBlockAttention(_PackedBlocks):
    """An `Attend` that computes what `BlockAttention` does, in one FlexAttention call."""

    def __init__(self, pack: Pack, config: DFlashConfig) -> None:
        super().__init__(pack, config)
        self._anchors = pack.anchors
        self._masks: dict[tuple[int | None, bool], FlexMask] = {}

    def __call__(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN
    ) -> Tensor:
        """Attend from each block to its context and to itself. Returns [1, T, heads, head_dim]."""
        pattern = self._config.pattern(layer)
        if pattern not in self._masks:
            self._masks[pattern] = FlexMask(self._key_ranges(*pattern), k.shape[2], q.device)
        return self._masks[pattern].attend(q, k, v, None)

    def _key_ranges(self, window: int | None, causal: bool) -> KeyRanges:
        """Return the context keys and the keys of its own block that each query attends to.

        `window` limits the context, and `causal` hides a block's later slots.
        """
        num_slots = len(self._sample_starts)
        anchors = self._anchors.repeat_interleave(self.block_size)
        queries = torch.arange(len(anchors))
        context_end = anchors + 1
        context_start = self._sample_starts[anchors].maximum(context_end - (window or num_slots))
        block_start = num_slots + queries // self.block_size * self.block_size
        block_end = num_slots + queries + 1 if causal else block_start + self.block_size
        return KeyRanges(context_start, context_end, block_start, block_end)


class BlockObjective(Objective):
    """Trains a head that drafts a whole block in one forward pass."""

    head: DFlashHead

    @staticmethod
    def block_rows(config: HeadConfig) -> int:
        """Return the number of rows that each anchor costs, which is the block size."""
        assert isinstance(config, DFlashConfig)
        return config.block_size

    def unroll(self, pack: Pack) -> tuple[Tensor, Rows]:
        """Run all anchors' blocks at once, and return the drafting slots' readouts and the rows."""
        head = self.head
        config = head.config
        device = pack.tokens.device
        rows = Rows(pack, self.keys.depth)
        attend: FlexBlockAttention | BlockAttention
        if self.flex:
            attend = FlexBlockAttention(pack, config)
        else:
            attend = BlockAttention(pack, config, self.keys.checkpoint_activations)
        tokens = head.blocks(pack.tokens[rows.slots[0]], config.block_size).view(1, -1)
        row_slots = copy_to_device(
            rows.anchor * config.block_size + config.first_slot + rows.depth, device
        )
        context = head.project(pack.features[None])
        outputs = head(tokens, context, attend.positions, attend, row_slots)
        previous_tokens = pack.tokens[copy_to_device(rows.label - 1, device)]
        return head.readout(outputs[0], previous_tokens), rows
