"""The GPU backend: one Triton kernel, in which each row reads only its own blocks. It needs no bound on the span."""

import torch
from torch import Tensor

from specdec.ops.attention import Scoring
from specdec.ops.backends.interface import AttentionMetadata


class TritonAttention:
    def __init__(self, metadata: AttentionMetadata) -> None:
        self._metadata = metadata

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        table, lengths, tree_mask, starts, _, chosen = self._metadata
        scale, softcap = scoring.scale_for(q.shape[-1]), scoring.softcap or 0.0
        return torch.ops.specdec.paged_attention(
            q, keys, values, table, lengths, tree_mask, starts, chosen, scoring.sinks, scale, softcap
        )
