"""A lean twin of the Llama-like decoders: four matrix products a layer, over the stock model's own weights."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from specdec.ops.attention import Attend, Scoring
from specdec.ops.rope import Rotation, rotate, rotation
from specdec.target.hf_body import Windows
from specdec.target.info import TargetInfo

FAMILIES = {"llama", "mistral", "qwen2", "qwen3"}


def can_fuse(info: TargetInfo) -> bool:
    return info.config.model_type in FAMILIES and info.config.hidden_act == "silu"


class FusedNorm:
    """An RMS norm. On a CPU torch's takes ten small operations or more, where five do."""

    def __init__(self, weight: Tensor, eps: float) -> None:
        self.weight, self.eps = weight.detach(), eps
        self.gain = self.weight.float() * len(weight) ** 0.5
        self.floor = self.gain.new_tensor(len(weight) * eps).sqrt()

    def __call__(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            return F.rms_norm(x, self.weight.shape, self.weight, self.eps)
        wide = x.float()
        length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).hypot_(self.floor)
        return (wide / length).mul_(self.gain).to(x.dtype)


class FusedBody(nn.Module):
    def __init__(self, model: PreTrainedModel, info: TargetInfo) -> None:
        super().__init__()
        decoder = model.get_decoder()
        self.embedding = decoder.embed_tokens.weight.detach()
        self.frequencies = decoder.rotary_emb.inv_freq.float()
        self.rope_scale = float(decoder.rotary_emb.attention_scaling)
        self.layers = nn.ModuleList()
        for layer in decoder.layers:
            self.layers.append(FusedLayer(layer, info.config))
            torch.cuda.empty_cache()  # The weights that were joined leave holes that are too small for the next.
        self.norm = FusedNorm(decoder.norm.weight, info.config.rms_norm_eps)

    def forward(
        self, tokens: Tensor, positions: Tensor, attend: Attend, taps: tuple[int, ...], windows: Windows
    ) -> tuple[list[Tensor], Tensor]:
        x = F.embedding(tokens, self.embedding)
        cos_sin = rotation(positions, self.frequencies, self.rope_scale, x.dtype)
        inputs = {}
        for index, layer in enumerate(self.layers):
            if index in taps:
                inputs[index] = x
            x = layer(x, cos_sin, attend, index, Scoring(window=windows[index]))
        return [inputs[tap] for tap in taps], self.norm(x)


class FusedLayer(nn.Module):
    def __init__(self, layer: Any, config: Any) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.head_dim, self.eps = attention.head_dim, config.rms_norm_eps
        self.attention_norm = FusedNorm(layer.input_layernorm.weight, self.eps)
        self.mlp_norm = FusedNorm(layer.post_attention_layernorm.weight, self.eps)
        self.qkv = _join(attention.q_proj, attention.k_proj, attention.v_proj)
        self.out = attention.o_proj
        self.gate_up = _join(mlp.gate_proj, mlp.up_proj)
        self.down = mlp.down_proj
        self.qk_norm: Tensor | None = None
        if hasattr(attention, "q_norm"):
            weights = attention.q_norm.weight.expand(self.heads, -1), attention.k_norm.weight.expand(self.kv_heads, -1)
            self.qk_norm = torch.cat(weights).detach()

    def forward(self, x: Tensor, cos_sin: Rotation, attend: Attend, index: int, scoring: Scoring) -> Tensor:
        qkv = self.qkv(self.attention_norm(x))
        qk, v = qkv.unflatten(-1, (-1, self.head_dim)).split([self.heads + self.kv_heads, self.kv_heads], 2)
        if self.qk_norm is not None:
            qk = F.rms_norm(qk, [self.head_dim], None, self.eps) * self.qk_norm
        q, k = rotate(qk, cos_sin).transpose(1, 2).split([self.heads, self.kv_heads], 1)
        x = x + self.out(attend(index, q, k, v.transpose(1, 2), scoring).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate).mul_(up))


def _join(*parts: nn.Linear) -> nn.Linear:
    """One layer for several that read the same input. They become views of it, so memory does not grow."""
    sizes = [part.out_features for part in parts]
    joined = nn.Linear(parts[0].in_features, sum(sizes), bias=False, device="meta")
    joined.weight = nn.Parameter(torch.cat([part.weight for part in parts]), requires_grad=False)
    if parts[0].bias is not None:
        joined.bias = nn.Parameter(torch.cat([part.bias for part in parts]), requires_grad=False)
    for part, rows in zip(parts, joined.weight.detach().split(sizes), strict=True):
        part.weight = nn.Parameter(rows, requires_grad=False)
    return joined
