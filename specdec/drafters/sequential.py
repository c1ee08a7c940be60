"""Draft with a head that runs once for each depth, feeding on its own output."""

from torch import Tensor

from specdec.attention import CachedAttention, chain_lineage
from specdec.cache import KVCache
from specdec.drafters.base import Ask, Scene
from specdec.drafters.growth import Frontier, Level
from specdec.drafters.head import HeadDrafter
from specdec.heads.base import Head
from specdec.indexing import take
from specdec.target.model import Target

USEFUL_DEPTH = 8
"""Such a head keeps drafting well past the depth that it was trained to."""


class SequentialDrafter(HeadDrafter):
    def __init__(self, head: Head, target: Target) -> None:
        super().__init__(head, target)
        self.longest = max(self.longest, USEFUL_DEPTH)

    def first(self, state: KVCache, scene: Scene, ask: Ask) -> Level:
        waiting, (tokens, features) = scene.waiting(state.length), scene.unread(state.length, ask.backlog, self.taps)
        attend = CachedAttention(state, scene.slots, chain_lineage(ask.backlog, self.device))
        output = self.head(tokens, self.head.project(features), attend.positions, attend)
        attend.commit(waiting)
        output = take(output, (waiting - 1).clamp(min=0)[:, None])
        return Level(self.head.logits(output), output)

    def deeper(self, state: KVCache, scene: Scene, carry: Tensor, frontier: Frontier) -> Level:
        attend = CachedAttention(state, scene.slots, frontier.lineage, frontier.tokens.shape[1])
        parents = take(carry, frontier.origin)
        output = self.head(frontier.tokens, parents, attend.positions, attend)
        return Level(self.head.logits(output), output)
