"""Measure how far sparse attention moves the target's distribution from the dense one."""

import copy
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from specdec.engine.requests import RequestOutput
from specdec.ops.attention import chain_mask
from specdec.ops.kv_cache import BLOCK_SIZE, KVCache
from specdec.ops.packed_attention import PackedAttention, Segment
from specdec.ops.sparse_attention import MAX_SPARSE_DRAFT_DEPTH, BlockSelector, decode_attention
from specdec.support.images import images_of
from specdec.target.model import Target

MAX_OUTPUTS = 8
"""The divergence is measured on at most this many outputs, evenly spaced."""


@torch.inference_mode()
def sparse_divergence(
    target: Target, outputs: Sequence[RequestOutput], budget: int
) -> dict[str, float]:
    """Compare the target under sparse attention with the dense target, along a few `outputs`.

    `budget` is the `sparse_verify` setting. Return `kl`, the mean KL(dense || sparse) per token in
    nats, and `same_best_token`, the fraction of positions where the likeliest tokens agree.
    """
    decoded = [output for output in outputs if len(output.token_ids) > 1]
    stride = max(1, len(decoded) // MAX_OUTPUTS)
    divergences = []
    agreements = []
    for output in decoded[::stride][:MAX_OUTPUTS]:
        for dense, sparse in _dense_and_sparse_log_probs(target, output, budget):
            divergences.append((dense.exp() * (dense - sparse)).sum(-1))
            agreements.append(dense.argmax(-1) == sparse.argmax(-1))
    return {
        "kl": float(torch.cat(divergences).mean().clamp(min=0)),
        "same_best_token": float(torch.cat(agreements).float().mean()),
    }


def _dense_and_sparse_log_probs(
    target: Target, output: RequestOutput, budget: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Teacher-force a completion in chunks, and yield each one's dense and sparse log-probs [T, V].

    The prompt is prefilled densely. After it, the two kinds of attention have separate KV caches.
    """
    device = target.device
    slots = torch.arange(len(output.prompt_ids) + len(output.token_ids), device=device)
    sparse_cache = _prefill(target, output.prompt_ids, len(slots))
    selector = BlockSelector.for_cache(budget, sparse_cache)
    dense_cache = copy.deepcopy(sparse_cache)
    summarised_blocks = 0
    for tokens in torch.tensor([output.token_ids[:-1]], device=device).split(
        MAX_SPARSE_DRAFT_DEPTH, 1
    ):
        full_blocks = int(sparse_cache.length) // BLOCK_SIZE
        selector.summarise(sparse_cache, sparse_cache.block_table[0, summarised_blocks:full_blocks])
        summarised_blocks = full_blocks
        dense = _append_tokens(target, dense_cache, tokens, slots, selector=None)
        sparse = _append_tokens(target, sparse_cache, tokens, slots, selector)
        yield dense, sparse


def _prefill(target: Target, prompt_ids: list[int], capacity: int) -> KVCache:
    """Prefill one prompt into a new KV cache of `capacity` tokens, and return the cache."""
    device = target.device
    images = images_of(prompt_ids)
    cache = target.new_cache(1, capacity)
    attend = PackedAttention([Segment(len(prompt_ids))], device, cache)
    target.prefill(torch.tensor([prompt_ids], device=device), attend, (), [images])
    cache.length.fill_(len(prompt_ids))
    if cache.shift is not None and target.vision:
        cache.shift.fill_(target.vision.shift(images))
    return cache


def _append_tokens(
    target: Target, cache: KVCache, tokens: Tensor, slots: Tensor, selector: BlockSelector | None
) -> Tensor:
    """Run the target on `tokens` [1, T], append them to `cache`, and return log-probs [T, V].

    `slots` lists the cache's positions. Attention is sparse with a `selector`, or else dense.
    """
    token_count = tokens.shape[1]
    mask = chain_mask(token_count, target.device)
    attend = decode_attention(cache, slots, mask, None, selector)
    hidden_states = target(tokens, attend.rope_positions, attend).final
    log_probs = target.logits(hidden_states)[0].float().log_softmax(-1)
    attend.commit(torch.full_like(cache.length, token_count))
    return log_probs
