"""The keys and values that one of Gemma 4's layers makes of its input, for training a head that reads them."""

from typing import Any

import torch
from torch import Tensor

from specdec.ops.attention import PLAIN, Recurrence, Scoring
from specdec.target.hf_body import ForwardContext
from specdec.target.model import Target


class _Capture:
    found: tuple[Tensor, Tensor]

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN) -> Tensor:
        self.found = k, v
        return q.transpose(1, 2)

    def recur(self, layer: int, recurrence: Recurrence, inputs: list[Tensor]) -> Tensor:
        raise NotImplementedError("Only attention has keys.")


@torch.no_grad()
def keys_and_values(target: Target, layer: int, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """[B, heads, T, D] each, as the cache would hold them, from the layer's input `x` [B, T, H]."""
    decoder: Any = target.body.decoder
    own, capture = decoder.layers[layer], _Capture()
    x = x.to(own.input_layernorm.weight.device, target.dtype)
    with torch.autocast(x.device.type, enabled=False):
        own.self_attn(
            hidden_states=own.input_layernorm(x),
            position_embeddings=decoder.rotary_emb(x, positions.to(x.device), target.info.layer_types[layer]),
            attention_mask=None,
            shared_kv_states={},
            specdec_context=ForwardContext(capture, target.windows, {}),
        )
    k, v = capture.found
    return k.to(target.device), v.to(target.device)
