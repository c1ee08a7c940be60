"""A stand-in for a head that is not trained yet: its cost is real, and its acceptance is forced."""

from typing import Any

import torch
from torch import Tensor

from specdec.drafters.expansion import Frontier, Level
from specdec.drafters.interface import DraftContext, DraftParams
from specdec.drafters.sequential import SequentialDrafter
from specdec.heads.config import HeadConfig, block_like, choose_taps, origin_for
from specdec.heads.eagle3 import Eagle3Head
from specdec.ops.kv_cache import KVCache
from specdec.ops.verify import Draft
from specdec.target.model import Target


class SyntheticDrafter(SequentialDrafter):
    """A random EAGLE-3 head, each of whose tokens passes with probability `rate`. The output is not the target's."""

    def __init__(self, target: Target, rate: float, vocab: int) -> None:
        info = target.info
        shape: dict[str, Any] = block_like(info) | {"draft_vocab_size": min(vocab, info.vocab_size), "fc_norm": True}
        origin, taps = origin_for(info, "eagle3", 1), choose_taps(info)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            head = Eagle3Head(HeadConfig(**shape, specdec=origin, eagle_aux_hidden_state_layer_ids=taps), target)
        super().__init__(head, target)
        self.rate = rate

    def first(self, state: KVCache, context: DraftContext, params: DraftParams) -> Level:
        return self._sure(super().first(state, context, params))

    def deeper(self, state: KVCache, context: DraftContext, carry: Tensor, frontier: Frontier) -> Level:
        return self._sure(super().deeper(state, context, carry, frontier))

    def _sure(self, level: Level) -> Level:
        return level._replace(confidence=torch.full(level.logits.shape[:2], self.rate, device=self.device))

    def propose(self, state: KVCache, context: DraftContext, params: DraftParams) -> Draft:
        draft = super().propose(state, context, params._replace(draw=False, nodes=None))
        forced = context.noise[:, : draft.tokens.shape[1]] < self.rate
        # Not `_replace`, whose result torch 2.11 cannot return from a graph.
        return Draft(draft.tokens, draft.probs, draft.parents, draft.valid, forced, draft.confidence)
