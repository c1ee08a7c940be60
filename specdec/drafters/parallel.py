"""Draft with P-EAGLE: one pass over the newly verified slots and a placeholder for each further token."""

import logging

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.attention import CachedAttention, chain_lineage
from specdec.cache import KVCache
from specdec.drafters.base import Ask, Scene
from specdec.drafters.growth import Frontier, Level
from specdec.drafters.head import HeadDrafter
from specdec.heads.peagle import PEagleHead
from specdec.indexing import take

log = logging.getLogger(__name__)


class ParallelDrafter(HeadDrafter):
    head: PEagleHead

    def new_state(self, rows: int, capacity: int, ask: Ask) -> KVCache:
        if ask.size > self.longest:
            log.warning(
                "This P-EAGLE head was trained for %d draft tokens, not %d. It has never seen the further positions, "
                "so they will cost time and rarely be accepted.",
                *(self.longest, ask.size),
            )
        return super().new_state(rows, capacity, ask)

    def first(self, state: KVCache, scene: Scene, ask: Ask) -> Level:
        waiting, (tokens, features) = scene.waiting(state.length), scene.unread(state.length, ask.backlog, self.taps)
        # Each row's placeholders start right after its own verified slots; those past the draft are filler.
        count, extra = ask.backlog + ask.size - 1, ask.size - 1
        real = torch.arange(count, device=self.device) < waiting[:, None]
        tokens = torch.where(real, F.pad(tokens, (0, extra)), self.head.mask_token)
        features = torch.where(real[..., None], F.pad(features, (0, 0, 0, extra)), self.head.mask_hidden)
        attend = CachedAttention(state, scene.slots, chain_lineage(count, self.device))
        output = self.head(tokens, self.head.project(features), attend.positions, attend)
        attend.commit(waiting)
        drafting = (waiting[:, None] - 1).clamp(min=0) + torch.arange(ask.size, device=self.device)
        logits = self.head.logits(take(output, drafting))
        return Level(logits[:, :1], logits)

    def deeper(self, state: KVCache, scene: Scene, carry: Tensor, frontier: Frontier) -> Level:
        return Level(carry[:, frontier.depth, None].expand(-1, frontier.tokens.shape[1], -1), carry)
