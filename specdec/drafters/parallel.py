"""Draft with P-EAGLE, which predicts all draft tokens in one pass over placeholder inputs."""

import logging

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.drafters.expansion import Frontier, Level
from specdec.drafters.head import HeadDrafter
from specdec.drafters.interface import DraftContext, DraftParams
from specdec.heads.peagle import PEagleHead
from specdec.ops.attention import chain_mask
from specdec.ops.cached_attention import CachedAttention
from specdec.ops.indexing import take
from specdec.ops.kv_cache import KVCache

log = logging.getLogger(__name__)


class ParallelDrafter(HeadDrafter):
    """Runs a head once, on the newly verified positions and a placeholder per further token."""

    head: PEagleHead

    def new_state(self, rows: int, capacity: int, params: DraftParams) -> KVCache:
        """Return an empty KV cache, and warn if the draft is longer than in training."""
        if params.size > self.longest:
            log.warning(
                "This P-EAGLE head was trained for %d draft tokens, not %d. It has never seen the "
                "further positions, so they will cost time and rarely be accepted.",
                self.longest,
                params.size,
            )
        return super().new_state(rows, capacity, params)

    def first(self, state: KVCache, context: DraftContext, params: DraftParams) -> Level:
        """Compute the logits of every draft position in one pass, and return those of the first.

        The pass commits the newly verified positions. All the logits are the level's `carry`.
        """
        num_verified = context.waiting(state.length)
        tokens, aux_states = context.unread(state.length, params.backlog, self.taps)
        # Each row's placeholders start right after its own verified positions. Those past the
        # draft's length are padding.
        num_placeholders = params.size - 1
        width = params.backlog + num_placeholders
        is_verified = torch.arange(width, device=self.device) < num_verified[:, None]
        tokens = F.pad(tokens, (0, num_placeholders))
        tokens = torch.where(is_verified, tokens, self.head.mask_token)
        aux_states = F.pad(aux_states, (0, 0, 0, num_placeholders))
        aux_states = torch.where(is_verified[..., None], aux_states, self.head.mask_hidden)
        attend = CachedAttention(state, context.slots, chain_mask(width, self.device))
        output = self.head(tokens, self.head.project(aux_states), attend.positions, attend)
        attend.commit(num_verified)
        last_verified = (num_verified[:, None] - 1).clamp(min=0)
        draft_columns = last_verified + torch.arange(params.size, device=self.device)
        logits = self.head.logits(take(output, draft_columns))
        return Level(logits[:, :1], logits)

    def deeper(
        self, state: KVCache, context: DraftContext, carry: Tensor, frontier: Frontier
    ) -> Level:
        """Return the next position's logits from `carry`, the same for every frontier token."""
        return Level(carry[:, frontier.depth, None].expand(-1, frontier.tokens.shape[1], -1), carry)
