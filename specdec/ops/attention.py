"""The attention interface, and dense attention under a mask.

Targets and heads compute queries, keys and values. They hand them to an `Attend`, which owns the cache and the mask.
Shapes: B rows, T queries, S keys, D head size. Queries, keys and values are [B, heads, T, D].
"""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

QUERY_BLOCK = 512
"""Explicit masks cover this many queries at a time, which keeps a long prompt's memory linear."""


class Scoring(NamedTuple):
    """How one layer departs from plain causal attention."""

    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    chunked: bool = False
    """Whether the sequence is cut into fixed chunks of the window's size, and a token sees only its own chunk."""

    def scale_for(self, dim: int) -> float:
        return dim**-0.5 if self.scale is None else self.scale


PLAIN = Scoring()


class Recurrence(Protocol):
    """What a linear-attention or convolution layer does along the sequence. Inputs and output are [B, T, ...]."""

    def empty_state(self, inputs: list[Tensor]) -> list[Tensor]: ...

    def scan(self, state: list[Tensor], inputs: list[Tensor], count: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        """The output, and the state after the first `count` [B] tokens, or after all of them."""


class Attend(Protocol):
    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN) -> Tensor:
        """The attention output, [B, T, heads, D]."""

    def recur(self, layer: int, recurrence: Recurrence, inputs: list[Tensor]) -> Tensor:
        """Run a recurrent layer, from the state that belongs to each sequence."""


def varying_shapes(device: torch.device) -> AbstractContextManager[object]:
    """For attention whose lengths keep changing. cuDNN, which some GPUs prefer, builds a new plan for each length."""
    if device.type != "cuda":
        return nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def bias_from(visible: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """Turn `visible` [B or 1, T, S] into the additive mask that `biased_attention` takes for `q` and `k`."""
    bias = torch.zeros_like(visible, dtype=q.dtype).masked_fill(~visible, -math.inf)
    return bias.repeat(1, q.shape[1] // k.shape[1], 1)[:, None]


def biased_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scoring: Scoring = PLAIN) -> Tensor:
    """Attention under the additive mask `bias`, as [B, T, heads, D]."""
    rows, heads, count, dim = q.shape
    # Query heads that share a key head are stacked as more queries, so keys are read once and never repeated.
    q = q.reshape(rows, k.shape[1], -1, dim)
    if scoring.softcap is None and scoring.sinks is None:
        out = F.scaled_dot_product_attention(q, k, v, attn_mask=bias, scale=scoring.scale)
    else:
        out = attention_weights(q @ k.transpose(2, 3), dim, bias, scoring).to(v.dtype) @ v
    return out.reshape(rows, heads, count, -1).transpose(1, 2)


def attention_weights(products: Tensor, dim: int, bias: Tensor, scoring: Scoring) -> Tensor:
    """Attention weights, given the products [B, key heads, stacked queries, S] of queries and keys of size `dim`."""
    scores = products.float() * scoring.scale_for(dim)
    if scoring.softcap is not None:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    scores = scores + bias
    if scoring.sinks is None:
        return scores.softmax(-1)
    rows, heads, queries, _ = scores.shape
    sinks = scoring.sinks.float().repeat_interleave(heads * queries // len(scoring.sinks))
    return torch.cat([scores, sinks.view(heads, queries, 1).expand(rows, -1, -1, -1)], -1).softmax(-1)[..., :-1]


def chain_mask(count: int, device: torch.device) -> Tensor:
    """The tree mask [1, count, count] of a chain, in which each token sees itself and those before it."""
    return torch.ones(1, count, count, dtype=torch.bool, device=device).tril_()


def oldest_seen(positions: Tensor, window: int, chunked: bool) -> Tensor:
    """The first position that a token at each of the `positions` attends to. It may be negative."""
    return positions - (positions % window if chunked else window - 1)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    """Causal attention for one sequence, whose queries are its last T positions."""
    total = k.shape[2]
    past, window = total - q.shape[2], scoring.window or total
    plain = window >= total and scoring.softcap is None and scoring.sinks is None
    if plain and past and q.is_cpu and q.shape[2] > QUERY_BLOCK and q.shape[3] == v.shape[3] and not q.requires_grad:
        return _after_prefix_on_cpu(q, k, v, scoring.scale)
    if plain and past == 0:
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scoring.scale, enable_gqa=True)
        return out.transpose(1, 2)
    positions = torch.arange(total, device=q.device)
    outputs = []
    for start in range(past, total, QUERY_BLOCK):
        seen = slice(max(0, start - window + 1), start + QUERY_BLOCK)
        queries, keys = positions[start : seen.stop, None], positions[seen]
        bias = bias_from(((keys <= queries) & (keys >= oldest_seen(queries, window, scoring.chunked)))[None], q, k)
        block = q[:, :, start - past : seen.stop - past]
        outputs.append(biased_attention(block, k[:, :, seen], v[:, :, seen], bias, scoring))
    return torch.cat(outputs, 1)


def _after_prefix_on_cpu(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    """Attend to the earlier keys and to the chunk's own apart, so that neither needs a mask, and merge the two."""
    past, flash = k.shape[2] - q.shape[2], torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    earlier, earlier_logsumexp = flash(q, k[:, :, :past], v[:, :, :past], scale=scale)
    own, own_logsumexp = flash(q, k[:, :, past:], v[:, :, past:], is_causal=True, scale=scale)
    own_share = torch.sigmoid(own_logsumexp - earlier_logsumexp)[..., None]
    return torch.lerp(earlier.float(), own.float(), own_share.float()).to(q.dtype).transpose(1, 2)
