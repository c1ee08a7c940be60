"""Draft with P-EAGLE: one pass over the newly verified slots and a placeholder for each further token."""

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
    head: PEagleHead

    def new_state(self, rows: int, capacity: int, params: DraftParams) -> KVCache:
        if params.size > self.longest:
            log.warning(
                "This P-EAGLE head was trained for %d draft tokens, not %d. It has never seen the further positions, "
                "so they will cost time and rarely be accepted.",
                *(self.longest, params.size),
            )
        return super().new_state(rows, capacity, params)

    def first(self, state: KVCache, context: DraftContext, params: DraftParams) -> Level:
        waiting, (tokens, features) = (
            context.waiting(state.length),
            context.unread(state.length, params.backlog, self.taps),
        )
        # Each row's placeholders start right after its own verified slots; those past the draft are filler.
        count, extra = params.backlog + params.size - 1, params.size - 1
        real = torch.arange(count, device=self.device) < waiting[:, None]
        tokens = torch.where(real, F.pad(tokens, (0, extra)), self.head.mask_token)
        features = torch.where(real[..., None], F.pad(features, (0, 0, 0, extra)), self.head.mask_hidden)
        attend = CachedAttention(state, context.slots, chain_mask(count, self.device))
        output = self.head(tokens, self.head.project(features), attend.positions, attend)
        attend.commit(waiting)
        drafting = (waiting[:, None] - 1).clamp(min=0) + torch.arange(params.size, device=self.device)
        logits = self.head.logits(take(output, drafting))
        return Level(logits[:, :1], logits)

    def deeper(self, state: KVCache, context: DraftContext, carry: Tensor, frontier: Frontier) -> Level:
        return Level(carry[:, frontier.depth, None].expand(-1, frontier.tokens.shape[1], -1), carry)
