"""One decoder layer of the target's own transformers class, for the MTP heads that ship inside a checkpoint."""

import copy

import torch
from torch import Tensor, nn
from transformers import AutoModel

from specdec.errors import SpecdecError
from specdec.ops.attention import Attend
from specdec.ops.kv_cache import LayerShape
from specdec.target.hf_body import ForwardContext, use_our_attention
from specdec.target.model import Target


class HFLayer(nn.Module):
    """A model of one layer and the final norm, so that the family's maths is never copied."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        if reason := target.info.obstacle:
            raise SpecdecError(
                f"The MTP module of {target.info.name} is a layer of its own family, which specdec cannot run: "
                f"{reason}. Set head.kind to eagle3."
            )
        own = copy.deepcopy(target.info.config)
        own.num_hidden_layers, own.vocab_size, own.pad_token_id = 1, 1, None
        if getattr(own, "layer_types", None):
            own.layer_types = ["full_attention"]
        if getattr(own, "mlp_layer_types", None):
            own.mlp_layer_types = own.mlp_layer_types[-1:]
        if hasattr(own, "first_k_dense_replace"):
            own.first_k_dense_replace = max(0, own.first_k_dense_replace - target.info.layers)
        self.model = AutoModel.from_config(own, dtype=torch.float32)
        self.model.embed_tokens = None
        use_our_attention(self.model)
        self.shape = [shape for shape in target.shapes.values() if isinstance(shape, LayerShape)][-1]

    @property
    def norm(self) -> nn.Module:
        return self.model.norm

    def forward(self, x: Tensor, positions: Tensor, attend: Attend, keep: Tensor | None) -> Tensor:
        # Under autocast x is in half precision, while the family's RoPE and experts follow their input's type.
        x, context = x.to(self.model.norm.weight.dtype), ForwardContext(attend, (None,), {})
        output = self.model(inputs_embeds=x, position_ids=positions, use_cache=False, specdec_context=context)
        return output.last_hidden_state if keep is None else output.last_hidden_state[:, keep]
