"""How far sparse attention is from the dense target, along the answers that it wrote."""

import copy
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from specdec.engine.requests import RequestOutput
from specdec.ops.attention import chain_mask
from specdec.ops.kv_cache import BLOCK_SIZE
from specdec.ops.packed_attention import PackedAttention, Segment
from specdec.ops.sparse_attention import DEEPEST_DRAFT, attention_for
from specdec.support.images import images_of
from specdec.target.model import Target

MOST_ANSWERS = 8


@torch.inference_mode()
def sparse_divergence(target: Target, answers: Sequence[RequestOutput], budget: int) -> dict[str, float]:
    """The mean KL divergence from the dense model, and the share of positions where both have the same best token."""
    spread = [each for each in answers if len(each.token_ids) > 1]
    gaps, agreements = [], []
    for answer in spread[:: max(1, len(spread) // MOST_ANSWERS)][:MOST_ANSWERS]:
        for dense, sparse in _log_probs(target, answer, budget):
            gaps.append((dense.exp() * (dense - sparse)).sum(-1))
            agreements.append(dense.argmax(-1) == sparse.argmax(-1))
    return {
        "kl": float(torch.cat(gaps).mean().clamp(min=0)),
        "same_best_token": float(torch.cat(agreements).float().mean()),
    }


def _log_probs(target: Target, answer: RequestOutput, budget: int) -> Iterator[list[Tensor]]:
    prompt, images, device = answer.prompt_ids, images_of(answer.prompt_ids), target.device
    slots = torch.arange(len(prompt) + len(answer.token_ids), device=device)
    cache = target.new_cache(1, len(slots)).with_summaries()
    attend = PackedAttention([Segment(len(prompt))], device, cache)
    target.prefill(torch.tensor([prompt], device=device), attend, (), [images])
    cache.length.fill_(len(prompt))
    if cache.shift is not None and target.vision:
        cache.shift.fill_(target.vision.shift(images))
    dense, done = copy.deepcopy(cache), 0
    for tokens in torch.tensor([answer.token_ids[:-1]], device=device).split(DEEPEST_DRAFT, 1):
        cache.summarise(cache.table[0, done : (done := int(cache.length) // BLOCK_SIZE)])
        pair = []
        for own, most in ((dense, 0), (cache, budget)):
            reading = attention_for(own, slots, chain_mask(tokens.shape[1], device), None, most)
            pair.append(target.logits(target(tokens, reading.rope_positions, reading).final)[0].float().log_softmax(-1))
            reading.commit(torch.full_like(own.length, tokens.shape[1]))
        yield pair
