"""One decoder layer of the target's transformers class, for MTP heads that ship in a checkpoint."""

import copy

import torch
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig

from specdec.errors import SpecdecError
from specdec.ops.attention import Attend
from specdec.ops.kv_cache import LayerShape
from specdec.target.hf_body import ForwardContext, use_our_attention
from specdec.target.info import TargetInfo
from specdec.target.model import Target


class HFLayer(nn.Module):
    """A new full-attention layer and final norm of the target's family, in float32.

    It wraps a one-layer Hugging Face model, so that the family's maths is never reimplemented.
    """

    def __init__(self, target: Target) -> None:
        super().__init__()
        if reason := target.info.unsupported_reason:
            raise SpecdecError(
                f"The MTP module of {target.info.name} is a layer of its own family, which "
                f"specdec cannot run: {reason}. Set head.kind to eagle3."
            )
        self.model = AutoModel.from_config(_one_layer_config(target.info), dtype=torch.float32)
        self.model.embed_tokens = None
        use_our_attention(self.model)
        kv_shapes = [shape for shape in target.shapes.values() if isinstance(shape, LayerShape)]
        self.shape = kv_shapes[-1]
        """The layer's KV cache shape, which is that of the target's last attention layer."""

    @property
    def norm(self) -> nn.Module:
        """The final norm."""
        return self.model.norm

    def forward(self, x: Tensor, positions: Tensor, attend: Attend, keep: Tensor | None) -> Tensor:
        """Run the layer and the final norm on hidden states `x` [B, T, H].

        `keep` selects the tokens whose outputs are returned. With None, all are.
        """
        # Under autocast `x` is in half precision, and the family's RoPE and experts would follow
        # their input's dtype.
        x = x.to(self.model.norm.weight.dtype)
        context = ForwardContext(attend, windows=(None,), aux_states={})
        output = self.model(
            inputs_embeds=x, position_ids=positions, use_cache=False, specdec_context=context
        )
        return output.last_hidden_state if keep is None else output.last_hidden_state[:, keep]


def _one_layer_config(info: TargetInfo) -> PreTrainedConfig:
    """Return a copy of the target's config for a single layer that would follow its last one."""
    config = copy.deepcopy(info.config)
    config.num_hidden_layers = 1
    config.vocab_size = 1  # The embedding is never used.
    config.pad_token_id = None
    if getattr(config, "layer_types", None):
        config.layer_types = ["full_attention"]
    if getattr(config, "mlp_layer_types", None):
        config.mlp_layer_types = config.mlp_layer_types[-1:]
    if hasattr(config, "first_k_dense_replace"):
        config.first_k_dense_replace = max(0, config.first_k_dense_replace - info.layers)
    return config
