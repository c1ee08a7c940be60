"""Packed attention in which some runs of tokens also see the later tokens of their own run."""

from collections.abc import Sequence

import torch
from torch import Tensor

from specdec.ops.attention import Scoring, bias_from, biased_attention
from specdec.ops.packed_attention import PackedAttention


class TwoWayAttention(PackedAttention):
    """`runs` has each segment's, as positions in its sequence. A run may begin in the past, and must end in it."""

    all_causal = False

    def __init__(self, causal: PackedAttention, runs: Sequence[Sequence[range]], only_in_windows: bool) -> None:
        vars(self).update(vars(causal))
        self._runs, self._only_in_windows = runs, only_in_windows

    def within_sequence(self, number: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        output, past = super().within_sequence(number, q, k, v, scoring), self.segments[number].past
        if self._only_in_windows and scoring.window is None:
            return output
        for run in (run for run in self._runs[number] if run.stop > past):
            first, keys = max(run.start, past), torch.arange(run.stop, device=q.device)
            visible = keys > keys[first:, None] - (scoring.window or run.stop)
            own, seen = slice(first - past, run.stop - past), slice(run.stop)
            bias = bias_from(visible[None], q, k)
            output[:, own] = biased_attention(q[:, :, own], k[:, :, seen], v[:, :, seen], bias, scoring)
        return output
