"""The Llama block that heads are made of, under the tensor names that engines expect."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from specdec.heads.config import HeadConfig
from specdec.ops.attention import Attend, Scoring
from specdec.ops.fused_layer import FusedLayer, FusedNorm, GatedMLP, LayerNorms
from specdec.ops.fused_stack import LayerCall, run_layers
from specdec.ops.rope import Rotation, rotate, rotation, signed


class Norm(nn.RMSNorm):
    def __init__(self, config: HeadConfig, size: int | None = None) -> None:
        super().__init__(size or config.hidden_size, eps=config.rms_norm_eps)

    def forward(self, x: Tensor) -> Tensor:
        # In training the weight is float32 while the target's states arrive in half precision.
        return super().forward(x.to(self.weight.dtype))


class Rotary(nn.Module):
    frequencies: Tensor
    _signed: Tensor

    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        stock = LlamaRotaryEmbedding(
            LlamaConfig(
                head_dim=config.head_dim,
                max_position_embeddings=config.max_position_embeddings,
                rope_parameters=dict(config.rope_parameters),
            )
        )
        self.register_buffer("frequencies", stock.inv_freq.detach().float(), persistent=False)
        self.register_buffer("_signed", signed(self.frequencies), persistent=False)
        self.scale = float(stock.attention_scaling)

    def forward(self, positions: Tensor, dtype: torch.dtype) -> Rotation:
        return rotation(positions, self._signed, self.scale, dtype)


class Attention(nn.Module):
    def __init__(self, config: HeadConfig, index: int, input_size: int) -> None:
        super().__init__()
        self.index, self.head_dim = index, config.head_dim
        queries, keys = config.num_attention_heads * self.head_dim, config.num_key_value_heads * self.head_dim
        bias = config.attention_bias or config.qkv_bias
        self.q_proj = nn.Linear(input_size, queries, bias=bias)
        self.k_proj = nn.Linear(input_size, keys, bias=bias)
        self.v_proj = nn.Linear(input_size, keys, bias=bias)
        self.o_proj = nn.Linear(queries, config.hidden_size, bias=config.attention_bias)
        self.q_norm = Norm(config, self.head_dim) if config.qk_norm else nn.Identity()
        self.k_norm = Norm(config, self.head_dim) if config.qk_norm else nn.Identity()
        self.scoring = Scoring(window=config.window(index))

    def keys_and_values(self, x: Tensor, cos_sin: Rotation) -> tuple[Tensor, Tensor]:
        v = self.v_proj(x).unflatten(-1, (-1, self.head_dim))
        k = rotate(self.k_norm(self.k_proj(x).unflatten(-1, (-1, self.head_dim))), cos_sin).to(v.dtype)
        return k.transpose(1, 2), v.transpose(1, 2)

    def forward(self, x: Tensor, cos_sin: Rotation, attend: Attend, keep: Tensor | slice | None) -> Tensor:
        k, v = self.keys_and_values(x, cos_sin)
        if keep is not None:
            x, cos_sin = x[:, keep], (cos_sin[0][:, keep], cos_sin[1][:, keep])
        q = rotate(self.q_norm(self.q_proj(x).unflatten(-1, (-1, self.head_dim))), cos_sin).to(v.dtype)
        mixed = attend(self.index, q.transpose(1, 2), k, v, self.scoring)
        return self.o_proj(mixed.flatten(2))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


class SwiGLU(nn.Module):
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return swiglu(gate, up)


class MLP(nn.Module):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)
        self.activation = SwiGLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x), self.up_proj(x)))


class DecoderLayer(nn.Module):
    """With `reads_tokens`, attention reads the token's embedding beside the state.

    `context` rows come before the others and give only keys and values. They skip the input norm.
    """

    def __init__(self, config: HeadConfig, index: int, reads_tokens: bool) -> None:
        super().__init__()
        self.input_layernorm = Norm(config)
        self.hidden_norm = Norm(config) if reads_tokens else None
        self.self_attn = Attention(config, index, config.hidden_size * (2 if reads_tokens else 1))
        self.post_attention_layernorm = Norm(config)
        self.mlp = MLP(config)
        self.norm_before_residual = config.norm_before_residual
        self.fused: FusedLayer | None = None

    def forward(
        self,
        x: Tensor,
        cos_sin: Rotation,
        attend: Attend,
        keep: Tensor | None,
        embeddings: Tensor | None = None,
        context: Tensor | None = None,
    ) -> Tensor:
        if self.fused is not None and keep is None and context is None:
            call = LayerCall(self.fused, cos_sin, self.self_attn.scoring.window)
            return run_layers([call], x, attend, embeddings=embeddings)[1]
        if self.hidden_norm is None:
            inputs = self.input_layernorm(x)
        else:
            normed = self.hidden_norm(x)
            inputs = torch.cat([self.input_layernorm(embeddings), normed], -1)
            x = normed if self.norm_before_residual else x
        if context is None:
            x = (x if keep is None else x[:, keep]) + self.self_attn(inputs, cos_sin, attend, keep)
        else:
            x = x + self.self_attn(torch.cat([context, inputs], 1), cos_sin, attend, slice(context.shape[1], None))
        return x + self.mlp(self.post_attention_layernorm(x))


def fuse_for_drafting(head: nn.Module, backend: str, blocks: bool) -> None:
    """Run a frozen head's norms, and its `blocks` if asked, on the operators that targets use.

    A block in which a plug-in has put parts of its own stays as it is.
    """
    stock = {DecoderLayer, Attention, MLP, SwiGLU, Norm, nn.Linear, nn.Identity}
    plain = [each for each in head.modules() if type(each) is DecoderLayer and set(map(type, each.modules())) <= stock]
    for parent in list(head.modules()):
        for name, child in parent.named_children():
            if type(child) is Norm and child.eps is not None:
                setattr(parent, name, FusedNorm(child.weight, child.eps, backend))
    for block in plain if blocks else ():
        block.fused = _fused(block, backend)


def _fused(block: Any, backend: str) -> FusedLayer:
    attention, reads_tokens = block.self_attn, block.hidden_norm is not None
    norms = LayerNorms(block.hidden_norm if reads_tokens else block.input_layernorm, block.post_attention_layernorm)
    if isinstance(attention.q_norm, FusedNorm):
        norms = norms._replace(query=attention.q_norm, key=attention.k_norm)
    if reads_tokens:
        norms = norms._replace(token=block.input_layernorm, before_residual=block.norm_before_residual)
    return FusedLayer(attention.index, attention, GatedMLP(block.mlp, backend), norms, attention.scoring)
