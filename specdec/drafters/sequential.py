"""Draft with a head that runs once for each depth, feeding on its own output."""

from torch import Tensor

from specdec.drafters.expansion import Frontier, Level
from specdec.drafters.head import HeadDrafter
from specdec.drafters.interface import DraftContext, DraftParams
from specdec.heads.base import Head
from specdec.ops.attention import chain_mask
from specdec.ops.cached_attention import CachedAttention
from specdec.ops.indexing import take
from specdec.ops.kv_cache import KVCache
from specdec.target.model import Target

USEFUL_DEPTH = 8
"""Such a head keeps drafting well past the depth that it was trained to."""


class SequentialDrafter(HeadDrafter):
    def __init__(self, head: Head, target: Target) -> None:
        super().__init__(head, target)
        self.longest = max(self.longest, USEFUL_DEPTH)

    def first(self, state: KVCache, context: DraftContext, params: DraftParams) -> Level:
        waiting, (tokens, features) = (
            context.waiting(state.length),
            context.unread(state.length, params.backlog, self.taps),
        )
        attend = CachedAttention(state, context.slots, chain_mask(params.backlog, self.device))
        output = self.head(tokens, self.head.project(features), attend.positions, attend)
        attend.commit(waiting)
        output = take(output, (waiting - 1).clamp(min=0)[:, None])
        return Level(self.head.logits(output), output)

    def deeper(self, state: KVCache, context: DraftContext, carry: Tensor, frontier: Frontier) -> Level:
        attend = CachedAttention(state, context.slots, frontier.tree_mask, frontier.tokens.shape[1])
        parents = take(carry, frontier.origin)
        output = self.head(frontier.tokens, parents, attend.positions, attend)
        return Level(self.head.logits(output), output)
