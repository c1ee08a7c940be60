"""MTP: one module, reused at every depth, between the target's own embedding and output layer."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from specdec.heads.base import Head, plan_unrolled_training, require_match
from specdec.heads.config import UNSTATED_DEPTH, HeadConfig, block_like, origin_for
from specdec.heads.layers import DecoderLayer, Norm, Rotary
from specdec.heads.mtp_checkpoint import native_layout, read_native
from specdec.heads.mtp_layouts import LAYOUTS, MIMO, split_experts
from specdec.ops.attention import Attend
from specdec.ops.kv_cache import LayerShape
from specdec.target.hf_layer import HFLayer
from specdec.target.info import TargetInfo
from specdec.target.model import Target


class LlamaBody(nn.Module):
    """The block of a head for any target, which is also MiMo's."""

    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.rotary, self.block, self.norm = Rotary(config), DecoderLayer(config, 0, reads_tokens=False), Norm(config)
        self.shape = LayerShape(config.num_key_value_heads, config.head_dim, config.head_dim)

    def forward(self, x: Tensor, positions: Tensor, attend: Attend, keep: Tensor | None) -> Tensor:
        return self.norm(self.block(x, self.rotary(positions, x.dtype), attend, keep))


class MtpHead(Head):
    title = "MTP"
    drafter, objective = "sequential", "unrolled"
    defaults: Mapping[str, Any] = {"head.draft_vocab": None, "train.depth_decay": 0.6}

    @classmethod
    def shape(cls, info: TargetInfo) -> dict[str, Any]:
        """The Qwen2 block that engines build for the MiMo layout, which has biases."""
        return block_like(info) | {"qkv_bias": True}

    @classmethod
    def shipped(cls, info: TargetInfo) -> tuple[HeadConfig, Callable[[], dict[str, Tensor]]] | None:
        if (layout := native_layout(info)) is None:
            return None
        origin = origin_for(info, "mtp", UNSTATED_DEPTH, native=layout)
        return HeadConfig(**cls.shape(info), specdec=origin), partial(read_native, info, layout)

    @classmethod
    def planned_keys(cls, draft_tokens: int, on_cpu: bool) -> dict[str, Any]:
        # A subclass may have another objective, to which these keys do not apply.
        return plan_unrolled_training(draft_tokens, on_cpu) if cls is MtpHead else {}

    @classmethod
    def adjust_new_config(
        cls,
        config: HeadConfig,
        saved_shape: Callable[[str], Sequence[int] | None],
        vllm_derives_head_dim: bool,
    ) -> HeadConfig:
        """Return the config with the `head_dim` that vLLM will build the decoder layer with.

        A run that is being resumed keeps the `head_dim` of its checkpoint.
        """
        num_heads = config.num_attention_heads
        head_dim = config.head_dim
        if query_shape := saved_shape("body.block.self_attn.q_proj.weight"):
            head_dim = query_shape[0] // num_heads
        elif vllm_derives_head_dim and config.hidden_size % (2 * num_heads) == 0:
            head_dim = config.hidden_size // num_heads  # RoPE needs an even size.
        return config.model_copy(update={"head_dim": head_dim})

    def __init__(self, config: HeadConfig, target: Target) -> None:
        super().__init__(config, target)
        self.layout = LAYOUTS[config.specdec.native or "mimo"]
        self.body = HFLayer(target) if self.layout.family_block else LlamaBody(config)
        # The family's own norm class: Qwen's scales by one plus its weight.
        self.token_norm: Any = copy.deepcopy(self.body.norm)
        self.state_norm: Any = copy.deepcopy(self.body.norm)
        self.join = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self._target_layers, self._stacked_experts = target.info.layers, False
        # A bound method, so that the target's layer does not become one of the head's.
        self._target_logits = target.output.without_extras

    def project(self, features: Tensor) -> Tensor:
        return features

    def forward(
        self, tokens: Tensor, states: Tensor, positions: Tensor, attend: Attend, keep: Tensor | None = None
    ) -> Tensor:
        embeddings, dtype = self.embed(tokens), self.state_norm.weight.dtype
        if self.layout == MIMO:
            embeddings = embeddings * (positions > 0)[..., None]  # As engines do for this layout.
        parts = [self.token_norm(embeddings.to(dtype)), self.state_norm(states.to(dtype))]
        joined = self.join(torch.cat(parts[::-1] if self.layout.state_first else parts, -1))
        return self.body(joined, positions, attend, keep)

    def output_layer(self, x: Tensor) -> Tensor:
        return self._target_logits(x.to(self.embedding.dtype))

    def final_norm(self) -> nn.Module:
        return self.body.norm

    def target_ids(self) -> Tensor:
        return torch.arange(self.config.vocab_size, device=self.embedding.device)

    def cache_shapes(self) -> dict[int, LayerShape]:
        return {0: self.body.shape}

    def engine_keys(self) -> dict[str, Any]:
        if self.layout != MIMO:
            return {}  # Engines read a native head from the target's own checkpoint.
        return {"architectures": ["MiMoForCausalLM"], "model_type": "qwen2", "num_nextn_predict_layers": 1}

    def to_files(self) -> dict[str, Tensor]:
        tensors = {self.layout.saved_name(name, self._target_layers): t for name, t in self.state_dict().items()}
        return tensors if self._stacked_experts else split_experts(tensors)

    def from_files(self, tensors: Mapping[str, Tensor]) -> None:
        saved = {name: tensor for name, tensor in tensors.items() if not name.endswith(self.layout.copies)}
        self._stacked_experts = any(name.endswith(".experts.gate_up_proj") for name in saved)
        own = self.to_files()
        require_match(saved, own)
        for name, tensor in own.items():
            tensor.copy_(saved[name])
