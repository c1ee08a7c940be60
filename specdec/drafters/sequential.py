"""Draft with a head that runs once for each token, feeding on its own output."""

from typing import NamedTuple

import torch
from torch import Tensor

from specdec.attention import CachedAttention, PackedAttention, Segment
from specdec.cache import KVCache, new_cache
from specdec.heads.base import Head
from specdec.kernels import pack_linears
from specdec.sampling import Sampling, draw
from specdec.target.model import Target
from specdec.verify import Draft


class SequentialState(NamedTuple):
    cache: KVCache
    """Slot t pairs the target's features at t with token t + 1. Guessed slots are never committed."""
    tokens: Tensor
    """[B, N + 1]: with `features`, the verified slots that the head has yet to read."""
    features: Tensor
    waiting: Tensor


class SequentialDrafter:
    """Takes over `head`: moves it to the target's device and type, and packs it if the target is tuned."""

    def __init__(self, head: Head, target: Target) -> None:
        self.head = head.cast(target.dtype).to(target.device).eval().requires_grad_(False)
        self.target = target
        self.taps, self.depth = head.config.taps, head.config.specdec.depth
        self.vocab_size = head.config.vocab_size
        self.ids = self.head.target_ids()
        if target.tuned:
            pack_linears(self.head)

    def new_state(self, rows: int, capacity: int, size: int) -> SequentialState:
        cache = new_cache(self.head.cache_shapes(), rows, capacity, self.target.dtype, self.target.device)
        features = cache.keys[0].new_zeros(rows, size + 1, len(self.taps) * self.target.info.width)
        return SequentialState(cache, cache.length.new_zeros(rows, size + 1), features, cache.length.clone())

    def admit(self, state: SequentialState, row: int, tokens: Tensor, features: Tensor) -> None:
        known = len(features) - 1
        if known:
            attend = PackedAttention([Segment(known, row)], tokens.device, state.cache)
            states = self.head.project(features[None, :-1])
            self.head(self.target.embed(tokens[None, 1:-1]), states, attend.positions, attend)
        # The last slot waits for `propose`, whose first pass then yields the first draft.
        state.cache.length[row] = known
        state.tokens[row, 0], state.features[row, 0], state.waiting[row] = tokens[-1], features[-1], 1

    def propose(self, state: SequentialState, slots: Tensor, size: int, sampling: Sampling, noise: Tensor) -> Draft:
        chain = Draft(state.tokens[:, 1:]).lineage()
        attend = CachedAttention(state.cache, slots, chain)
        output = self.head(self.target.embed(state.tokens), self.head.project(state.features), attend.positions, attend)
        output = output.take_along_dim((state.waiting - 1).clamp(min=0)[:, None, None], 1)
        state.cache.commit(state.waiting)
        tokens: list[Tensor] = []
        probs = []
        for depth in range(size):
            if depth:
                attend = CachedAttention(state.cache, slots, chain[:, :1, :1], offset=depth - 1)
                output = self.head(self.target.embed(tokens[-1]), output, attend.positions, attend)
            logits = self.head.logits(output)
            if sampling.greedy:
                tokens.append(self.ids[logits.argmax(-1)])
            else:
                probs.append(sampling.probs(logits))
                tokens.append(self.ids[draw(probs[-1], noise[:, depth, None])])
        if sampling.greedy:
            return Draft(torch.cat(tokens, 1))
        drawn_from = torch.cat(probs, 1)
        spread = drawn_from.new_zeros(*drawn_from.shape[:2], self.vocab_size).index_copy(2, self.ids, drawn_from)
        return Draft(torch.cat(tokens, 1), spread)

    def observe(self, state: SequentialState, tokens: Tensor, features: Tensor, count: Tensor) -> None:
        state.tokens.copy_(tokens)
        state.features.copy_(features)
        state.waiting.copy_(count)
