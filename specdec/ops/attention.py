"""The attention interface, and dense attention under an explicit mask.

Targets and heads compute queries, keys and values, and hand them to an `Attend`, which owns the KV
cache and the mask. Shapes: B batch, T queries, S keys, D head size. Queries, keys and values are
[B, heads, T, D].
"""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

QUERY_BLOCK = 512
"""An explicit mask covers this many queries at a time, so a long prompt's memory stays linear."""


class Scoring(NamedTuple):
    """One layer's attention settings: softmax scale, sliding window, logit soft cap and sinks."""

    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    chunked: bool = False
    """Whether the window is a fixed chunk of the sequence, as in Llama 4, and does not slide."""

    def scale_for(self, dim: int) -> float:
        """Return the softmax scale for heads of size `dim`, which is 1/sqrt(dim) by default."""
        return dim**-0.5 if self.scale is None else self.scale


PLAIN = Scoring()


class Recurrence(Protocol):
    """The sequence mixing of a linear-attention or convolution layer, on tensors [B, T, ...]."""

    def empty_state(self, inputs: list[Tensor]) -> list[Tensor]:
        """Return the recurrent state before a sequence's first token."""

    def scan(
        self, state: list[Tensor], inputs: list[Tensor], count: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Run the layer from `state`, and return its output and its new state.

        The new state is the one after the first `count` [B] tokens, or after all if that is None.
        """


class Attend(Protocol):
    """Computes attention for a model's layers, and owns their KV cache and their mask."""

    def __call__(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN
    ) -> Tensor:
        """Return one layer's attention output, [B, T, heads, D]."""

    def recur(self, layer: int, recurrence: Recurrence, inputs: list[Tensor]) -> Tensor:
        """Run a recurrent layer from each sequence's own state, and return its output."""


def varying_shapes(device: torch.device) -> AbstractContextManager[object]:
    """Return a context in which SDPA avoids cuDNN, which builds a new plan for each length."""
    if device.type != "cuda":
        return nullcontext()
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(backends)


def bias_from(visible: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """Convert a boolean mask [B or 1, T, S] to the additive mask that `biased_attention` takes."""
    bias = torch.zeros_like(visible, dtype=q.dtype).masked_fill(~visible, -math.inf)
    queries_per_kv_head = q.shape[1] // k.shape[1]
    return bias.repeat(1, queries_per_kv_head, 1)[:, None]


def biased_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scoring: Scoring = PLAIN
) -> Tensor:
    """Compute attention under the additive mask `bias`, and return [B, T, heads, D]."""
    batch_size, num_heads, num_queries, head_dim = q.shape
    # Query heads that share a KV head are stacked as more queries, so keys are never repeated.
    q = q.reshape(batch_size, k.shape[1], -1, head_dim)
    if scoring.softcap is None and scoring.sinks is None:
        output = F.scaled_dot_product_attention(q, k, v, attn_mask=bias, scale=scoring.scale)
    else:
        weights = attention_weights(q @ k.transpose(2, 3), head_dim, bias, scoring)
        output = weights.to(v.dtype) @ v
    return output.reshape(batch_size, num_heads, num_queries, -1).transpose(1, 2)


def attention_weights(products: Tensor, dim: int, bias: Tensor, scoring: Scoring) -> Tensor:
    """Turn query-key dot products into softmax weights, with the scale, soft cap, mask and sinks.

    `products` is [B, KV heads, stacked queries, S], for heads of size `dim`.
    """
    scores = products.float() * scoring.scale_for(dim)
    if scoring.softcap is not None:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    scores = scores + bias
    if scoring.sinks is None:
        return scores.softmax(-1)
    batch_size, num_kv_heads, num_queries, _ = scores.shape
    queries_per_sink = num_kv_heads * num_queries // len(scoring.sinks)
    sinks = scoring.sinks.float().repeat_interleave(queries_per_sink)
    sinks = sinks.view(num_kv_heads, num_queries, 1).expand(batch_size, -1, -1, -1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


def chain_mask(count: int, device: torch.device) -> Tensor:
    """Return the tree mask [1, count, count] of a chain of tokens, which is the causal mask."""
    return torch.ones(1, count, count, dtype=torch.bool, device=device).tril_()


def oldest_seen(positions: Tensor, window: int, chunked: bool) -> Tensor:
    """Return where the attention window of each position starts. That may be negative."""
    return positions - (positions % window if chunked else window - 1)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    """Compute causal attention for one sequence, whose queries are its last T positions."""
    seq_len = k.shape[2]
    prefix_len = seq_len - q.shape[2]
    window = scoring.window or seq_len
    is_plain = window >= seq_len and scoring.softcap is None and scoring.sinks is None
    if is_plain and prefix_len == 0:
        output = F.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=scoring.scale, enable_gqa=True
        )
        return output.transpose(1, 2)
    fits_cpu_kernel = q.is_cpu and q.shape[3] == v.shape[3] and not q.requires_grad
    if is_plain and fits_cpu_kernel and q.shape[2] > QUERY_BLOCK:
        return _attend_after_prefix_on_cpu(q, k, v, scoring.scale)
    positions = torch.arange(seq_len, device=q.device)
    outputs = []
    for start in range(prefix_len, seq_len, QUERY_BLOCK):
        end = start + QUERY_BLOCK
        key_range = slice(max(0, start - window + 1), end)
        query_positions = positions[start:end, None]
        key_positions = positions[key_range]
        window_starts = oldest_seen(query_positions, window, scoring.chunked)
        visible = (key_positions <= query_positions) & (key_positions >= window_starts)
        bias = bias_from(visible[None], q, k)
        queries = q[:, :, start - prefix_len : end - prefix_len]
        outputs.append(
            biased_attention(queries, k[:, :, key_range], v[:, :, key_range], bias, scoring)
        )
    return torch.cat(outputs, 1)


def _attend_after_prefix_on_cpu(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    """Compute causal attention for a prefill chunk that follows a prefix, without a mask.

    The chunk attends to the prefix and to itself apart, and the two are merged by log-sum-exp.
    """
    prefix_len = k.shape[2] - q.shape[2]
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    prefix_output, prefix_lse = flash(q, k[:, :, :prefix_len], v[:, :, :prefix_len], scale=scale)
    chunk_output, chunk_lse = flash(
        q, k[:, :, prefix_len:], v[:, :, prefix_len:], is_causal=True, scale=scale
    )
    chunk_share = torch.sigmoid(chunk_lse - prefix_lse)[..., None]
    merged = torch.lerp(prefix_output.float(), chunk_output.float(), chunk_share.float())
    return merged.to(q.dtype).transpose(1, 2)
