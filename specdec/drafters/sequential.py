"""Draft with an autoregressive head, such as EAGLE-3 or MTP."""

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
"""The depth that `auto` may ask of such a head, which drafts well past its training depth."""


class SequentialDrafter(HeadDrafter):
    """Runs a head once for each depth, on the hidden states from its previous depth."""

    def __init__(self, head: Head, target: Target) -> None:
        super().__init__(head, target)
        self.longest = max(self.longest, USEFUL_DEPTH)

    def first(self, state: KVCache, context: DraftContext, params: DraftParams) -> Level:
        """Run and commit the newly verified positions, and return the logits after the root."""
        num_verified = context.waiting(state.length)
        tokens, aux_states = context.unread(state.length, params.backlog, self.taps)
        attend = CachedAttention(state, context.slots, chain_mask(params.backlog, self.device))
        output = self.head(tokens, self.head.project(aux_states), attend.positions, attend)
        attend.commit(num_verified)
        output = take(output, (num_verified - 1).clamp(min=0)[:, None])
        return Level(self.head.logits(output), output)

    def deeper(
        self, state: KVCache, context: DraftContext, carry: Tensor, frontier: Frontier
    ) -> Level:
        """Return the logits after each frontier token, from its parent's state in `carry`."""
        attend = CachedAttention(state, context.slots, frontier.tree_mask, frontier.tokens.shape[1])
        parent_states = take(carry, frontier.origin)
        output = self.head(frontier.tokens, parent_states, attend.positions, attend)
        return Level(self.head.logits(output), output)
