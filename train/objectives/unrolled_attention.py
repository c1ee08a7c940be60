"""Attention for a head that is unrolled in training, with one forward pass per depth.

The row of anchor a at depth d, counted from 0, has position a + d. It attends to the depth-0 slots
up to a, and to its own anchor's rows up to depth d. That is just what it sees when drafting.
"""

from collections import defaultdict
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from specdec.ops.attention import QUERY_BLOCK, Scoring
from specdec.ops.packed_attention import PackedAttention, Segment
from specdec.train.data.packing import Pack
from specdec.train.objectives.flex import FlexMask, KeyRanges
from specdec.train.objectives.rows import (
    CPU_QUERY_BLOCK,
    Rows,
    masked_attention,
    sample_start_slots,
)

KeysAndValues = tuple[Tensor, Tensor]


class UnrolledAttention(PackedAttention):
    """An `Attend` that is called once per depth and layer, and keeps earlier depths' keys.

    Gradients flow through the kept keys and values. It handles one group of anchors at a time, all
    from one sample, so no work is spent across samples. With `recompute`, a group's concatenated
    keys and its mask are rebuilt in the backward pass, not kept.
    """

    def __init__(self, pack: Pack, rows: Rows, recompute: bool = False) -> None:
        super().__init__([Segment(length) for length in pack.lengths], pack.tokens.device)
        self._lengths = pack.lengths
        self._recompute = recompute
        self._kv: dict[int, list[list[KeysAndValues]]] = defaultdict(list)
        """By layer and depth, the keys and values: split by sample at depth 0, then by group."""
        group_size = min(QUERY_BLOCK, CPU_QUERY_BLOCK) if pack.tokens.is_cpu else QUERY_BLOCK
        sample_starts = list(accumulate(pack.lengths, initial=0))
        self._group_samples: list[int] = []
        groups = []
        for sample, anchors in enumerate(pack.anchors.split(pack.anchor_counts)):
            if len(anchors):
                for positions in (anchors - sample_starts[sample]).split(group_size):
                    self._group_samples.append(sample)
                    groups.append(positions)
        self._context_lengths = [int(positions[-1]) + 1 for positions in groups]
        group_of_anchor = torch.cat(
            [torch.full_like(positions, group) for group, positions in enumerate(groups)]
        )
        self._group_sizes = [
            group_of_anchor[kept].bincount(minlength=len(groups)).tolist() for kept in rows.kept
        ]
        """By depth and group, the number of rows."""
        self._anchor_positions = [
            self.positions[0, slots].split(sizes)
            for slots, sizes in zip(rows.slots, self._group_sizes, strict=True)
        ]
        """By depth and group, the position of each row's anchor within its sample."""

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """Store `k` and `v` as the next depth of `layer`, and attend for that depth's queries."""
        kv_by_depth = self._kv[layer]
        depth = len(kv_by_depth)
        sizes = self._group_sizes[depth] if depth else self._lengths
        kv_by_depth.append(list(zip(k.split(sizes, 2), v.split(sizes, 2), strict=True)))
        if q.shape[2] == self.positions.shape[1]:
            # At depth 0, in any layer but the last, every slot is a query and not only the anchors.
            return super()._attend(layer, q, k, v, scoring)
        attend = self._attend_group
        if self._recompute:
            attend = partial(checkpoint, attend, use_reentrant=False)
        outputs = []
        for group, queries in enumerate(q.split(self._group_sizes[depth], 2)):
            if queries.shape[2]:
                context_kv = kv_by_depth[0][self._group_samples[group]]
                draft_kv = [kv_by_group[group] for kv_by_group in kv_by_depth[1:]]
                outputs.append(attend(group, queries, [context_kv, *draft_kv], scoring))
        return torch.cat(outputs, 1)

    def _attend_group(
        self, group: int, q: Tensor, kv_by_depth: list[KeysAndValues], scoring: Scoring
    ) -> Tensor:
        """Attend from one group's queries to its sample's context and to its own deeper rows.

        `kv_by_depth` starts with the context, and has one more entry for each depth so far.
        """
        length = self._context_lengths[group]
        (context_k, *draft_k), (context_v, *draft_v) = zip(*kv_by_depth, strict=True)
        k = torch.cat([context_k[:, :, :length], *draft_k], 2)
        v = torch.cat([context_v[:, :, :length], *draft_v], 2)
        mask = self._group_mask(group, len(kv_by_depth) - 1, length, scoring.window)
        return masked_attention(q, k, v, mask, scoring)

    def _group_mask(
        self, group: int, depth: int, context_length: int, window: int | None
    ) -> Tensor:
        """Return the boolean attention mask of a group's rows at `depth`, within `window`.

        Its columns are the context, and then the group's rows of each depth from 1 to `depth`.
        """
        anchors = self._anchor_positions[depth][group][:, None]
        distance = anchors - torch.arange(context_length, device=anchors.device)
        # A row lies `depth` positions after its anchor, which leaves this much of its window.
        window_left = (window or context_length + depth) - depth
        masks = [(distance >= 0) & (distance < window_left)]
        for key_depth in range(1, depth + 1):
            same_anchor = anchors == self._anchor_positions[key_depth][group]
            masks.append(same_anchor & (window_left + key_depth > 0))
        return torch.cat(masks, 1)


class FlexUnrolledAttention(PackedAttention):
    """An `Attend` that computes what `UnrolledAttention` does, in one FlexAttention call a pass.

    Its keys are those of the slots, followed by the deeper ones of each anchor in turn.
    """

    def __init__(self, pack: Pack, rows: Rows) -> None:
        super().__init__([Segment(length) for length in pack.lengths], pack.tokens.device)
        self._anchors = pack.anchors
        self._rows = rows
        self._sample_starts = sample_start_slots(pack)
        self._context_kv: dict[int, KeysAndValues] = {}
        self._draft_kv: dict[int, list[Tensor]] = {}
        """By layer, the deeper keys and values of the anchors that reach the current depth, each
        [anchors, depth, heads, head_dim]."""
        self._masks: dict[tuple[int, int, int | None], FlexMask] = {}

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """Store `k` and `v` as the next depth of `layer`, and attend for that depth's queries."""
        if layer not in self._context_kv:
            self._context_kv[layer] = k, v
            depth = 0
        else:
            draft_k, draft_v = self._append_draft_kv(layer, k, v)
            context_k, context_v = self._context_kv[layer]
            k = _concatenate_keys(context_k, draft_k)
            v = _concatenate_keys(context_v, draft_v)
            depth = draft_k.shape[1]
        mask_key = depth, q.shape[2], scoring.window
        if mask_key not in self._masks:
            self._masks[mask_key] = FlexMask(self._key_ranges(*mask_key), k.shape[2], q.device)
        return self._masks[mask_key].attend(q, k, v, scoring.scale)

    def _append_draft_kv(self, layer: int, k: Tensor, v: Tensor) -> list[Tensor]:
        """Add a depth to a layer's deeper keys and values, drop ended anchors, and return both."""
        draft_kv = [x[0].transpose(0, 1)[:, None] for x in (k, v)]
        if earlier_kv := self._draft_kv.get(layer):
            previous_depth = earlier_kv[0].shape[1]
            continuing = self._rows.parents[previous_depth]
            draft_kv = [
                torch.cat([earlier[continuing], new], 1)
                for earlier, new in zip(earlier_kv, draft_kv, strict=True)
            ]
        self._draft_kv[layer] = draft_kv
        return draft_kv

    def _key_ranges(self, depth: int, num_queries: int, window: int | None) -> KeyRanges:
        """Return the context keys and deeper keys that each query at `depth` attends to."""
        num_slots = len(self._sample_starts)
        if num_queries == num_slots:
            # At depth 0, in any layer but the last, every slot is a query and not only the anchors.
            slots = torch.arange(num_slots)
        else:
            slots = self._anchors[self._rows.kept[depth]]
        window = window or num_slots + depth
        context_start = self._sample_starts[slots].maximum(slots + depth - window + 1)
        draft_end = num_slots + (torch.arange(num_queries) + 1) * depth
        return KeyRanges(context_start, slots + 1, draft_end - min(depth, window), draft_end)


def _concatenate_keys(context: Tensor, draft: Tensor) -> Tensor:
    """Append `draft` [anchors, depth, heads, D] to `context` [1, heads, S, D], anchor by anchor.

    Both hold keys, or both hold values.
    """
    return torch.cat([context.transpose(1, 2), draft.flatten(0, 1)[None]], 1).transpose(1, 2)
