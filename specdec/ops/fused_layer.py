"""A decoder layer for inference, of four matrix products, which targets and heads share. Shapes: B rows, T tokens.

Its operators are written here in torch. The `native` and `triton` backends have kernels for them.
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
    """Whether to call the kernels of the backend `name`. Torch's compiler gets the torch code, and fuses it itself."""
    return backend == name and not torch.compiler.is_compiling()


class FusedNorm(nn.Module):
    """An RMS norm that scales by `offset` plus its weight."""

    def __init__(self, weight: Tensor, eps: float, backend: str, offset: float = 0) -> None:
        super().__init__()
        self.weight, self.eps, self.backend = weight.detach(), eps, backend
        self.gain = self.weight.float() + offset

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype != self.weight.dtype:
            x = x.to(self.weight.dtype)
        size = x.shape[-1]
        if size == len(self.gain) and runs(self.backend, "triton"):
            return triton_kernels("layer").rms_norm(x, None, self.gain, self.eps)[1]
        if size == len(self.gain) and runs(self.backend, "native"):
            x, y = x.contiguous(), x.new_empty(x.shape)
            sizes = x.numel() // size, size
            library.kernel("norm")(x.dtype, x.data_ptr(), self.gain.data_ptr(), self.eps, *sizes, y.data_ptr())
            return y
        return _normalised(x, self.gain, self.eps)

    def after_adding(self, x: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
        """The sum, and its norm."""
        if update is not None and runs(self.backend, "triton"):
            return triton_kernels("layer").rms_norm(x, update, self.gain, self.eps)
        x = x if update is None else x + update
        return x, self(x)


def _normalised(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """On a CPU, torch's own norm takes twice as many small operations."""
    wide = x.float()
    squares = torch.linalg.vecdot(wide, wide)[..., None]
    return (wide * squares.div_(x.shape[-1]).add_(eps).rsqrt_()).mul_(gain).to(x.dtype)


class GatedMLP(nn.Module):
    """With SiLU, or with the tanh form of GELU."""

    def __init__(self, mlp: Any, backend: str, gelu: bool = False) -> None:
        super().__init__()
        self.gate_up, self.down = join_linears(mlp, "gate_proj", "up_proj"), mlp.down_proj
        self.backend, self.gelu = backend, gelu

    def forward(self, x: Tensor) -> Tensor:
        if runs(self.backend, "triton"):
            return self.down(triton_kernels("layer").gate(self.gate_up(x), self.gelu))
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down((F.gelu(gate, approximate="tanh") if self.gelu else F.silu(gate)).mul_(up))


class LayerNorms(NamedTuple):
    attention: FusedNorm
    mlp: FusedNorm
    query: FusedNorm | None = None
    key: FusedNorm | None = None
    attention_out: FusedNorm | None = None
    mlp_out: FusedNorm | None = None
    token: FusedNorm | None = None
    """With this, attention reads the token's embedding before the state, as in EAGLE-3's first block."""
    before_residual: bool = False
    """Whether the residual stream goes on from the attention norm's output."""


class FusedLayer(nn.Module):
    """Takes over the linear layers of `attention`, which has transformers' names. `index` is its layer of the cache."""

    def __init__(self, index: int, attention: Any, mlp: nn.Module, norms: LayerNorms, scoring: Scoring) -> None:
        super().__init__()
        self.index, self.mlp, self.norms, self.scoring = index, mlp, norms, scoring
        self.backend, self.eps, self.head_dim = norms.attention.backend, norms.attention.eps, attention.head_dim
        self.heads, self.key_heads = (x.out_features // self.head_dim for x in (attention.q_proj, attention.k_proj))
        self.qkv, self.out = join_linears(attention, "q_proj", "k_proj", "v_proj"), attention.o_proj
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
        """Takes the stream and its attention norm. Returns the stream, and an update that the next norm adds to it."""
        norms = self.norms
        x = normed if norms.before_residual else x
        qkv = self.qkv(normed if norms.token is None else torch.cat([norms.token(embeddings), normed], -1))
        mixed = self._attention(qkv.unflatten(-1, (-1, self.head_dim)), cos_sin, attend, window)
        update = self.out(mixed.flatten(2))
        x, normed = norms.mlp.after_adding(x, update if norms.attention_out is None else norms.attention_out(update))
        update = self.mlp(normed)
        return x, update if norms.mlp_out is None else norms.mlp_out(update)

    def _attention(self, qkv: Tensor, cos_sin: Rotation, attend: Attend, window: int | None) -> Tensor:
        scoring = self.scoring._replace(window=window)
        if type(attend) is CachedAttention and runs(self.backend, "triton"):
            stores = attend.cache.keys[self.index], attend.cache.values[self.index]
            q = triton_kernels("layer").rotate_and_store(qkv, cos_sin, self.qk_gain, self.eps, stores, attend.written)
            return attend.over_stored(self.index, q.transpose(1, 2), scoring)
        qk, v = qkv.split([self.heads + self.key_heads, self.key_heads], 2)
        if self.qk_gain is not None:
            qk = _normalised(qk, self.qk_gain, self.eps)
        q, k = rotate(qk, cos_sin).transpose(1, 2).split([self.heads, self.key_heads], 1)
        return attend(self.index, q, k, v.transpose(1, 2), scoring)

    @cached_property
    def native(self) -> int:
        """The address of this layer's description for the CPU kernel, or 0 if that cannot run it."""
        if not isinstance(self.mlp, GatedMLP) or self.scoring.sinks is not None:
            return 0
        linears = self.qkv, self.out, self.mlp.gate_up, self.mlp.down
        matrices = [addressof(each.matrix) for each in linears if isinstance(each, NativeLinear)]
        if len(matrices) < len(linears):
            return 0
        norms, dim = self.norms, self.head_dim
        in_order = norms.attention, norms.token, norms.attention_out, norms.mlp, norms.mlp_out
        attention, token, *later = (None if norm is None else norm.gain for norm in in_order)
        heads = library.Heads(
            self.heads, self.key_heads, dim, dim, self.scoring.scale_for(dim), self.scoring.softcap or 0
        )
        gains = map(library.address, (attention, token, self.qk_gain, *later))
        self._description = library.Layer(*matrices, *gains, heads, self.eps, self.mlp.gelu, norms.before_residual)
        return addressof(self._description)


def join_linears(parent: nn.Module, *names: str) -> nn.Linear:
    """One layer for several of `parent`'s that read the same input. They give up their weights to it."""
    parts = [getattr(parent, name) for name in names]
    ends = list(accumulate(part.out_features for part in parts))
    joined = nn.Linear(parts[0].in_features, ends[-1], bias=False, device="meta")
    weights = [part.weight.detach() for part in parts]
    # On a CPU the rows go straight to where the kernel wants them, which saves a start one copy of them.
    room = new_weights(joined.weight.shape, weights[0].dtype) if weights[0].is_cpu else None
    joined.weight = nn.Parameter(torch.cat(weights, out=room), requires_grad=False)
    if any(part.bias is not None for part in parts):
        biases = [part.weight.new_zeros(part.out_features) if part.bias is None else part.bias for part in parts]
        joined.bias = nn.Parameter(torch.cat(biases), requires_grad=False)
    for name, part, end in zip(names, parts, ends, strict=True):
        setattr(parent, name, _SomeOutputs(joined, slice(end - part.out_features, end)))
    return joined


class _SomeOutputs(nn.Module):
    """Stands in for a layer that was joined to others, since a plug-in's head may still call it."""

    def __init__(self, joined: nn.Linear, outputs: slice) -> None:
        super().__init__()
        self.joined, self.outputs = joined, outputs

    @property
    def weight(self) -> Tensor:
        return self.joined.weight[self.outputs]

    def forward(self, x: Tensor) -> Tensor:
        return self.joined(x)[..., self.outputs]
