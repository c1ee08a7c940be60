"""Prefill attention that is bidirectional within some spans, such as an image's tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from specdec.ops.attention import Scoring, bias_from, biased_attention
from specdec.ops.packed_attention import PackedAttention


class TwoWayAttention(PackedAttention):
    """Extends a `causal` packed attention so that the tokens of a span all attend to each other.

    `runs` holds each segment's spans, as positions in its sequence. A span may begin in the cached
    prefix, and must end within the segment. With `only_in_windows`, layers that have no sliding
    window stay causal.
    """

    all_causal = False

    def __init__(
        self, causal: PackedAttention, runs: Sequence[Sequence[range]], only_in_windows: bool
    ) -> None:
        vars(self).update(vars(causal))
        self._spans = runs
        self._only_in_windows = only_in_windows

    def within_sequence(
        self, number: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring
    ) -> Tensor:
        """Compute segment `number`'s causal attention, and then redo its spans bidirectionally."""
        output = super().within_sequence(number, q, k, v, scoring)
        if self._only_in_windows and scoring.window is None:
            return output
        prefix_len = self.segments[number].past
        for span in self._spans[number]:
            if span.stop <= prefix_len:
                continue
            first_query = max(span.start, prefix_len)
            positions = torch.arange(span.stop, device=q.device)
            visible = positions > positions[first_query:, None] - (scoring.window or span.stop)
            bias = bias_from(visible[None], q, k)
            queries = slice(first_query - prefix_len, span.stop - prefix_len)
            keys = slice(span.stop)
            output[:, queries] = biased_attention(
                q[:, :, queries], k[:, :, keys], v[:, :, keys], bias, scoring
            )
        return output
