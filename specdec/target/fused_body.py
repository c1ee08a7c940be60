"""The commonest families as FusedLayers, which take over the stock model's weights."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from specdec.ops.attention import Attend, Scoring
from specdec.ops.cpu_linear import pack_linears
from specdec.ops.fused_layer import FusedLayer, FusedNorm, GatedMLP, LayerNorms
from specdec.ops.fused_stack import LayerCall, run_layers
from specdec.ops.rope import Rotation, rotation, signed
from specdec.target.hf_body import Windows
from specdec.target.info import TargetInfo
from specdec.target.vision import ImageInputs

LLAMAS = {
    *("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gpt_oss"),
    *("qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text"),
}
GEMMAS = {"gemma2", "gemma3_text"}


def can_fuse(info: TargetInfo) -> bool:
    config = info.config
    if config.model_type in GEMMAS:
        return config.hidden_activation == "gelu_pytorch_tanh"
    return config.model_type in LLAMAS and config.hidden_act == "silu"


class FusedBody(nn.Module):
    def __init__(self, model: PreTrainedModel, info: TargetInfo, backend: str) -> None:
        super().__init__()
        decoder, gemma = model.get_decoder(), info.config.model_type in GEMMAS
        self.embedding = decoder.embed_tokens.weight.detach()
        self.embedding_scale = decoder.embed_tokens.embed_scale.to(self.embedding).clone() if gemma else None
        # Gemma 3 has a RoPE for each type of layer.
        rope = decoder.rotary_emb
        self.rope_names = ["" if hasattr(rope, "inv_freq") else f"{kind}_" for kind in info.layer_types]
        self.ropes = {
            name: (signed(getattr(rope, f"{name}inv_freq")), float(getattr(rope, f"{name}attention_scaling")))
            for name in dict.fromkeys(self.rope_names)
        }
        self.stock_rope = rope if info.has_position_axes else None
        norm = partial(_norm, eps=info.config.rms_norm_eps, backend=backend, offset=gemma)
        self.norm = norm(decoder, "norm")
        self.layers: Any = nn.ModuleList()
        for index in range(info.layers):
            # Each stock layer is let go at once, so that its weights are never held twice for long.
            self.layers.append(_fused(index, decoder.layers.pop(0), norm, gemma, backend))
            pack_linears(self.layers[-1], backend)
            torch.cuda.empty_cache()  # The weights that were joined leave holes that are too small for the next.

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        taps: tuple[int, ...],
        windows: Windows,
        images: ImageInputs | None,
    ) -> tuple[list[Tensor], Tensor]:
        x = F.embedding(tokens, self.embedding)
        if self.embedding_scale is not None:
            x = x * self.embedding_scale
        rotations = {name: rotation(positions, *rope, x.dtype) for name, rope in self.ropes.items()}
        if images is not None and images.positions is not None:
            rotations = {"": self._on_axes(x, images.positions)}
        calls = [LayerCall(each, rotations[self.rope_names[each.index]], windows[each.index]) for each in self.layers]
        early: dict[int, Tensor] = {}
        if images is not None:
            x = x.index_copy(1, images.rows, images.vectors[:1])
            for addition in images.vectors[1:]:
                tapped, x = run_layers([calls.pop(0)], x, attend, None, taps)
                early, x = early | tapped, x.index_add(1, images.rows, addition[None])
        if len(windows) in taps:
            tapped, x = run_layers(calls, x, attend, None, taps)
            tapped, final = tapped | {len(windows): x}, self.norm(x)
        else:
            tapped, final = run_layers(calls, x, attend, self.norm, taps)
        tapped |= early
        return [tapped[tap] for tap in taps], final

    def _on_axes(self, x: Tensor, positions: Tensor) -> Rotation:
        """Families differ in which frequencies follow which axis, so the stock module decides."""
        assert self.stock_rope is not None
        cos, sin = (part[:, :, None] for part in self.stock_rope(x, positions))
        return cos, sin * self.ropes[""][0].sign().to(sin)


def _norm(parent: nn.Module, name: str, eps: float, backend: str, offset: float) -> Any:
    return FusedNorm(getattr(parent, name).weight, eps, backend, offset) if hasattr(parent, name) else None


def _fused(index: int, layer: Any, norm: Any, gemma: bool, backend: str) -> FusedLayer:
    attention = layer.self_attn
    norms = LayerNorms(
        attention=norm(layer, "input_layernorm"),
        mlp=norm(layer, "pre_feedforward_layernorm" if gemma else "post_attention_layernorm"),
        query=norm(attention, "q_norm"),
        key=norm(attention, "k_norm"),
        attention_out=norm(layer, "post_attention_layernorm") if gemma else None,
        mlp_out=norm(layer, "post_feedforward_layernorm"),
    )
    mlp = _Routed(layer.mlp) if hasattr(layer.mlp, "experts") else GatedMLP(layer.mlp, backend, gelu=gemma)
    # Gemma 3 has the attribute too, and never applies it.
    softcap = attention.attn_logit_softcapping if attention.config.model_type == "gemma2" else None
    scoring = Scoring(attention.scaling, None, softcap, getattr(attention, "sinks", None))
    return FusedLayer(index, attention, mlp, norms, scoring)


class _Routed(nn.Module):
    """The family's own router and experts."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block
        for module in block.modules():
            module._forward_hooks.clear()  # Transformers hooked the routers when it recorded the reference.

    def forward(self, x: Tensor) -> Tensor:
        output = self.block(x)
        return output[0] if isinstance(output, tuple) else output
