"""What all drafters that run a head share: its cache, and the verified tokens that it has yet to read."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from specdec.attention import PackedAttention, Segment
from specdec.cache import KVCache, new_cache
from specdec.heads.base import Head
from specdec.kernels import pack_linears
from specdec.sampling import Sampling, best, draw
from specdec.target.model import Target, experts_host_read
from specdec.verify import Draft


class HeadState(NamedTuple):
    cache: KVCache
    """Slot t pairs the target's features at t with token t + 1. Guessed slots are never committed."""
    tokens: Tensor
    """[B, N + 1]: with `features`, the verified slots that the head has yet to read."""
    features: Tensor
    waiting: Tensor
    """[B]: how many of them there are."""


class HeadDrafter(ABC):
    """Takes over `head`: moves it to the target's device and type, and packs it if the target is tuned."""

    def __init__(self, head: Head, target: Target) -> None:
        self.head = head.cast(target.dtype).to(target.device).eval().requires_grad_(False)
        self.dtype, self.device = target.dtype, target.device
        self.taps, self.depth = head.config.taps, head.config.specdec.depth
        self.host_read = experts_host_read(head, target.device, target.dtype)
        self.width, self.vocab_size = head.config.hidden_size, head.config.vocab_size
        self.ids = self.head.target_ids()
        if target.tuned:
            pack_linears(self.head)

    def new_state(self, rows: int, capacity: int, size: int) -> HeadState:
        cache = new_cache(self.head.cache_shapes(), rows, capacity, self.dtype, self.device)
        features = cache.keys[0].new_zeros(rows, size + 1, len(self.taps) * self.width)
        return HeadState(cache, cache.length.new_zeros(rows, size + 1), features, cache.length.clone())

    def admit(self, state: HeadState, row: int, tokens: Tensor, features: Tensor) -> None:
        known = len(features) - 1
        if known:
            attend = PackedAttention([Segment(known, row)], tokens.device, state.cache)
            self.head(tokens[None, 1:-1], self.head.project(features[None, :-1]), attend.positions, attend)
        # The last slot waits for `propose`, whose first pass then yields the first draft.
        state.cache.length[row] = known
        state.tokens[row, 0], state.features[row, 0], state.waiting[row] = tokens[-1], features[-1], 1

    @abstractmethod
    def propose(self, state: HeadState, slots: Tensor, size: int, sampling: Sampling, noise: Tensor) -> Draft: ...

    def observe(self, state: HeadState, tokens: Tensor, features: Tensor, count: Tensor) -> None:
        state.tokens.copy_(tokens)
        state.features.copy_(features)
        state.waiting.copy_(count)

    def _choose(self, output: Tensor, sampling: Sampling, noise: Tensor) -> Draft:
        """A token for each of the head's outputs [B, T, H]."""
        logits = self.head.logits(output)
        if sampling.greedy:
            return Draft(self.ids[best(logits)])
        probs = sampling.probs(logits)
        spread = torch.index_copy(probs.new_zeros(*probs.shape[:2], self.vocab_size), 2, self.ids, probs)
        return Draft(self.ids[draw(probs, noise)], spread)
