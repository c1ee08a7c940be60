"""Recompute a Gemma 4 layer's keys and values, to train a head that reads the target's KV cache."""

from typing import Any

import torch
from torch import Tensor

from specdec.ops.attention import PLAIN, Recurrence, Scoring
from specdec.target.hf_body import ForwardContext
from specdec.target.model import Target


class _KeyValueRecorder:
    """An `Attend` that records the keys and values that it gets, and computes no attention."""

    keys: Tensor
    values: Tensor

    def __call__(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN
    ) -> Tensor:
        """Record `k` and `v`, and return the queries as a dummy output of the right shape."""
        self.keys = k
        self.values = v
        return q.transpose(1, 2)

    def recur(self, layer: int, recurrence: Recurrence, inputs: list[Tensor]) -> Tensor:
        """Raise an error, as a recurrent layer has no keys to record."""
        raise NotImplementedError("Only attention layers have keys and values.")


@torch.no_grad()
def compute_keys_and_values(
    target: Target, layer: int, x: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute the keys and values of a Gemma 4 target's `layer` from its input `x` [B, T, H].

    Each is [B, heads, T, head size], as the KV cache would hold it.
    """
    decoder: Any = target.body.decoder
    hf_layer = decoder.layers[layer]
    layer_type = target.info.layer_types[layer]
    recorder = _KeyValueRecorder()
    x = x.to(hf_layer.input_layernorm.weight.device, target.dtype)
    with torch.autocast(x.device.type, enabled=False):
        hf_layer.self_attn(
            hidden_states=hf_layer.input_layernorm(x),
            position_embeddings=decoder.rotary_emb(x, positions.to(x.device), layer_type),
            attention_mask=None,
            shared_kv_states={},
            specdec_context=ForwardContext(recorder, target.windows, aux_states={}),
        )
    return recorder.keys.to(target.device), recorder.values.to(target.device)
