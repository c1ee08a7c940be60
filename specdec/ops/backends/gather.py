"""The reference backend, for any device: copy each row's blocks side by side, and attend under a dense mask."""

from torch import Tensor

from specdec.ops.attention import Scoring, bias_from, biased_attention
from specdec.ops.backends.interface import AttentionMetadata
from specdec.ops.kv_cache import BLOCK_SIZE, blocks_for


class GatherAttention:
    def __init__(self, metadata: AttentionMetadata) -> None:
        self._blocks = metadata.table[:, : blocks_for(metadata.span)]
        self._visible = metadata.visible(self._blocks.shape[1] * BLOCK_SIZE)
        self._chosen = metadata.chosen
        self._biases: dict[int, Tensor] = {}

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        k = keys[self._blocks].permute(0, 2, 1, 4, 3).contiguous().flatten(2, 3)
        v = values[self._blocks].transpose(1, 2).flatten(2, 3)
        group = q.shape[1] // k.shape[1]
        if self._chosen is not None:
            visible = self._visible[:, None] & self._chosen.repeat_interleave(BLOCK_SIZE, -1)
            bias = bias_from(visible.flatten(0, 1), q, k).view(*k.shape[:2], -1, k.shape[2])
            return biased_attention(q, k, v, bias, scoring)
        if group not in self._biases:
            self._biases[group] = bias_from(self._visible, q, k)
        return biased_attention(q, k, v, self._biases[group], scoring)
