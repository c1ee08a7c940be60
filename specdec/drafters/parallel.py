"""Draft with P-EAGLE: one pass over the newly verified slots and a placeholder for each further token."""

import logging

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.attention import CachedAttention
from specdec.drafters.head import HeadDrafter, HeadState
from specdec.heads.peagle import PEagleHead
from specdec.sampling import Sampling
from specdec.verify import Draft

log = logging.getLogger(__name__)


class ParallelDrafter(HeadDrafter):
    head: PEagleHead

    def new_state(self, rows: int, capacity: int, size: int) -> HeadState:
        if size > self.depth:
            log.warning(
                "This P-EAGLE head was trained for %d draft tokens, not %d. It has never seen the further positions, "
                "so they will cost time and rarely be accepted.",
                *(self.depth, size),
            )
        return super().new_state(rows, capacity, size)

    def propose(self, state: HeadState, slots: Tensor, size: int, sampling: Sampling, noise: Tensor) -> Draft:
        # Each row's placeholders start right after its own verified slots; those past the draft are filler.
        real = torch.arange(2 * size, device=slots.device) < state.waiting[:, None]
        tokens = torch.where(real, F.pad(state.tokens, (0, size - 1)), self.head.mask_token)
        features = torch.where(real[..., None], F.pad(state.features, (0, 0, 0, size - 1)), self.head.mask_hidden)
        attend = CachedAttention(state.cache, slots, Draft(tokens[:, 1:]).lineage())
        output = self.head(tokens, self.head.project(features), attend.positions, attend)
        drafting = (state.waiting[:, None] - 1).clamp(min=0) + torch.arange(size, device=slots.device)
        attend.commit(state.waiting)
        return self._choose(output.take_along_dim(drafting[..., None], 1), sampling, noise)
