"""A decoder layer for inference, with fused QKV and gate-up projections.

Targets and heads share it. Its operators are written here in torch, and the `native` and `triton`
backends have kernels for them. Shapes: B batch, T tokens.
"""

from ctypes import addressof
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.ops.attention import Attend, Scoring
from specdec.ops.backends import triton_kernels
from specdec.ops.cached_attention import CachedAttention
from specdec.ops.native import library
from specdec.ops.native.linear import NativeLinear, new_weights
from specdec.ops.rope import Rotation, rotate


def runs(backend: str, name: str) -> bool:
    """Return whether `backend` is `name` and its kernels are to be called.

    They are not while `torch.compile` traces, since it fuses the torch code itself.
    """
    return backend == name and not torch.compiler.is_compiling()


class FusedNorm(nn.Module):
    """An RMSNorm that runs on the backend's kernel, and scales by `offset` plus its weight."""

    def __init__(self, weight: Tensor, eps: float, backend: str, offset: float = 0) -> None:
        super().__init__()
        self.weight = weight.detach()
        self.eps = eps
        self.backend = backend
        self.gain = self.weight.float() + offset

    def forward(self, x: Tensor) -> Tensor:
        """Apply RMSNorm over the last axis, in one Triton or C++ kernel where there is one."""
        if x.dtype != self.weight.dtype:
            x = x.to(self.weight.dtype)
        size = x.shape[-1]
        if size == len(self.gain) and runs(self.backend, "triton"):
            return triton_kernels("layer").rms_norm(x, None, self.gain, self.eps)[1]
        if size == len(self.gain) and runs(self.backend, "native"):
            x = x.contiguous()
            output = x.new_empty(x.shape)
            num_rows = x.numel() // size
            library.kernel("norm")(
                x.dtype,
                x.data_ptr(),
                self.gain.data_ptr(),
                self.eps,
                num_rows,
                size,
                output.data_ptr(),
            )
            return output
        return _rms_norm(x, self.gain, self.eps)

    def after_adding(self, x: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
        """Add `update` to the residual stream `x`, and return the sum and its norm."""
        if update is not None and runs(self.backend, "triton"):
            return triton_kernels("layer").rms_norm(x, update, self.gain, self.eps)
        x = x if update is None else x + update
        return x, self(x)


def _rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """Apply RMSNorm in float32, in half as many small operations as torch's own takes on a CPU."""
    x_float = x.float()
    sum_of_squares = torch.linalg.vecdot(x_float, x_float)[..., None]
    inverse_rms = sum_of_squares.div_(x.shape[-1]).add_(eps).rsqrt_()
    return (x_float * inverse_rms).mul_(gain).to(x.dtype)


class GatedMLP(nn.Module):
    """A gated MLP, with SiLU or tanh GELU, that fuses the gate and up projections of `mlp`."""

    def __init__(self, mlp: Any, backend: str, gelu: bool = False) -> None:
        super().__init__()
        self.gate_up = join_linears(mlp, "gate_proj", "up_proj")
        self.down = mlp.down_proj
        self.backend = backend
        self.gelu = gelu

    def forward(self, x: Tensor) -> Tensor:
        """Return `down(activation(gate(x)) * up(x))`."""
        if runs(self.backend, "triton"):
            return self.down(triton_kernels("layer").gate(self.gate_up(x), self.gelu))
        gate, up = self.gate_up(x).chunk(2, -1)
        activated = F.gelu(gate, approximate="tanh") if self.gelu else F.silu(gate)
        return self.down(activated.mul_(up))


class LayerNorms(NamedTuple):
    """The norms of one decoder layer. Those that a model family lacks are None."""

    attention: FusedNorm
    mlp: FusedNorm
    query: FusedNorm | None = None
    key: FusedNorm | None = None
    attention_out: FusedNorm | None = None
    mlp_out: FusedNorm | None = None
    token: FusedNorm | None = None
    """If set, attention's input is the normed embedding beside the hidden state, as in EAGLE-3."""
    before_residual: bool = False
    """Whether the residual stream goes on from the attention norm's output."""


class FusedLayer(nn.Module):
    """A decoder layer for inference, built from the projections of a Hugging Face attention module.

    `index` is its layer in the KV cache.
    """

    def __init__(
        self, index: int, attention: Any, mlp: nn.Module, norms: LayerNorms, scoring: Scoring
    ) -> None:
        super().__init__()
        self.index = index
        self.mlp = mlp
        self.norms = norms
        self.scoring = scoring
        self.backend = norms.attention.backend
        self.eps = norms.attention.eps
        self.head_dim = attention.head_dim
        self.heads = attention.q_proj.out_features // self.head_dim
        self.key_heads = attention.k_proj.out_features // self.head_dim
        self.qkv = join_linears(attention, "q_proj", "k_proj", "v_proj")
        self.out = attention.o_proj
        self.qk_gain: Tensor | None = None
        if norms.query is not None and norms.key is not None:
            self.qk_gain = torch.cat(
                [norms.query.gain.expand(self.heads, -1), norms.key.gain.expand(self.key_heads, -1)]
            )

    def forward(
        self,
        x: Tensor,
        normed: Tensor,
        cos_sin: Rotation,
        attend: Attend,
        window: int | None,
        embeddings: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Run attention and the MLP, given the residual stream `x` and its input norm, `normed`.

        Returns the residual stream and the MLP's output, which the next norm adds to it.
        """
        norms = self.norms
        residual = normed if norms.before_residual else x
        if norms.token is not None:
            normed = torch.cat([norms.token(embeddings), normed], -1)
        qkv = self.qkv(normed).unflatten(-1, (-1, self.head_dim))
        attention_output = self.out(self._attention(qkv, cos_sin, attend, window).flatten(2))
        if norms.attention_out is not None:
            attention_output = norms.attention_out(attention_output)
        residual, normed = norms.mlp.after_adding(residual, attention_output)
        mlp_output = self.mlp(normed)
        if norms.mlp_out is not None:
            mlp_output = norms.mlp_out(mlp_output)
        return residual, mlp_output

    def _attention(
        self, qkv: Tensor, cos_sin: Rotation, attend: Attend, window: int | None
    ) -> Tensor:
        """Apply the QK norm and RoPE to `qkv` [B, T, all heads, D], and return the attention
        output.
        """
        scoring = self.scoring._replace(window=window)
        if type(attend) is CachedAttention and runs(self.backend, "triton"):
            kv_cache = attend.cache.keys[self.index], attend.cache.values[self.index]
            q = triton_kernels("layer").rotate_and_store(
                qkv, cos_sin, self.qk_gain, self.eps, kv_cache, attend.written
            )
            return attend.attend_to_cache(self.index, q.transpose(1, 2), scoring)
        qk, v = qkv.split([self.heads + self.key_heads, self.key_heads], 2)
        if self.qk_gain is not None:
            qk = _rms_norm(qk, self.qk_gain, self.eps)
        q, k = rotate(qk, cos_sin).transpose(1, 2).split([self.heads, self.key_heads], 1)
        return attend(self.index, q, k, v.transpose(1, 2), scoring)

    @cached_property
    def native(self) -> int:
        """Return the address of this layer's C struct for the CPU kernel, or 0 if it cannot run
        there.
        """
        if not isinstance(self.mlp, GatedMLP) or self.scoring.sinks is not None:
            return 0
        linears = self.qkv, self.out, self.mlp.gate_up, self.mlp.down
        matrices = [addressof(layer.matrix) for layer in linears if isinstance(layer, NativeLinear)]
        if len(matrices) < len(linears):
            return 0
        norms = self.norms
        gains = (
            norms.attention.gain,
            _gain_of(norms.token),
            self.qk_gain,
            _gain_of(norms.attention_out),
            norms.mlp.gain,
            _gain_of(norms.mlp_out),
        )
        scale = self.scoring.scale_for(self.head_dim)
        softcap = self.scoring.softcap or 0
        heads = library.Heads(
            self.heads, self.key_heads, self.head_dim, self.head_dim, scale, softcap
        )
        self._description = library.Layer(
            *matrices,
            *map(library.address, gains),
            heads,
            self.eps,
            self.mlp.gelu,
            norms.before_residual,
        )
        return addressof(self._description)


def _gain_of(norm: FusedNorm | None) -> Tensor | None:
    """Return a norm's float32 scale vector, or None if there is no norm."""
    return None if norm is None else norm.gain


def join_linears(parent: nn.Module, *names: str) -> nn.Linear:
    """Fuse the named linear layers of `parent`, which share an input, and return the fused layer.

    Each is replaced in `parent` by a slice of the fused layer, so that no weight is held twice.
    """
    layers = [getattr(parent, name) for name in names]
    ends = list(accumulate(layer.out_features for layer in layers))
    joined = nn.Linear(layers[0].in_features, ends[-1], bias=False, device="meta")
    weights = [layer.weight.detach() for layer in layers]
    # On a CPU the rows go straight into the kernel's memory, which saves a copy at start-up.
    buffer = new_weights(joined.weight.shape, weights[0].dtype) if weights[0].is_cpu else None
    joined.weight = nn.Parameter(torch.cat(weights, out=buffer), requires_grad=False)
    if any(layer.bias is not None for layer in layers):
        biases = [
            layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias
            for layer in layers
        ]
        joined.bias = nn.Parameter(torch.cat(biases), requires_grad=False)
    for name, layer, end in zip(names, layers, ends, strict=True):
        setattr(parent, name, _LinearSlice(joined, slice(end - layer.out_features, end)))
    return joined


class _LinearSlice(nn.Module):
    """Some outputs of a fused linear layer, in place of a layer that a plug-in's head may call."""

    def __init__(self, joined: nn.Linear, outputs: slice) -> None:
        super().__init__()
        self.joined = joined
        self.outputs = outputs

    @property
    def weight(self) -> Tensor:
        """Return the rows of the fused weight that were the replaced layer's."""
        return self.joined.weight[self.outputs]

    def forward(self, x: Tensor) -> Tensor:
        """Run the fused layer, and return only the replaced layer's outputs."""
        return self.joined(x)[..., self.outputs]
