"""The GPU attention backend, which calls the Triton paged-attention kernel."""

import torch
from torch import Tensor

from specdec.ops.attention import Scoring
from specdec.ops.backends.interface import AttentionMetadata


class TritonAttention:
    """Paged attention in one kernel. Each row reads only its own blocks, so `span` is unused."""

    def __init__(self, metadata: AttentionMetadata) -> None:
        self._metadata = metadata

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Attend from `q` [B, heads, T, D] to one layer's blocks, and return [B, T, heads, D]."""
        block_table, lengths, tree_mask, starts, _, chosen = self._metadata
        visibility = (block_table, lengths, tree_mask, starts, chosen)
        scale = scoring.scale_for(q.shape[-1])
        softcap = scoring.softcap or 0.0
        return torch.ops.specdec.paged_attention(
            q, keys, values, *visibility, scoring.sinks, scale, softcap
        )
