"""The reference attention backend, which runs on any device."""

from torch import Tensor

from specdec.ops.attention import Scoring, bias_from, biased_attention
from specdec.ops.backends.interface import AttentionMetadata
from specdec.ops.kv_cache import BLOCK_SIZE, blocks_for


class GatherAttention:
    """Copies each row's blocks into contiguous keys and values, and attends under a dense mask."""

    def __init__(self, metadata: AttentionMetadata) -> None:
        self._block_table = metadata.block_table[:, : blocks_for(metadata.span)]
        self._mask = metadata.dense_mask(self._block_table.shape[1] * BLOCK_SIZE)
        self._chosen = metadata.chosen
        self._biases: dict[int, Tensor] = {}

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Attend from `q` [B, heads, T, D] to one layer's blocks, and return [B, T, heads, D]."""
        k = keys[self._block_table].permute(0, 2, 1, 4, 3).contiguous().flatten(2, 3)
        v = values[self._block_table].transpose(1, 2).flatten(2, 3)
        if self._chosen is not None:
            mask = self._mask[:, None] & self._chosen.repeat_interleave(BLOCK_SIZE, -1)
            bias = bias_from(mask.flatten(0, 1), q, k).view(*k.shape[:2], -1, k.shape[2])
            return biased_attention(q, k, v, bias, scoring)
        group_size = q.shape[1] // k.shape[1]
        if group_size not in self._biases:
            self._biases[group_size] = bias_from(self._mask, q, k)
        return biased_attention(q, k, v, self._biases[group_size], scoring)
