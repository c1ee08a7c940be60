"""Draft with a head that runs once for each token, feeding on its own output."""

import torch
from torch import Tensor

from specdec.attention import CachedAttention
from specdec.drafters.head import HeadDrafter, HeadState
from specdec.sampling import Sampling
from specdec.verify import Draft


class SequentialDrafter(HeadDrafter):
    def propose(self, state: HeadState, slots: Tensor, size: int, sampling: Sampling, noise: Tensor) -> Draft:
        chain = Draft(state.tokens[:, 1:]).lineage()
        attend = CachedAttention(state.cache, slots, chain)
        output = self.head(state.tokens, self.head.project(state.features), attend.positions, attend)
        output = output.take_along_dim((state.waiting - 1).clamp(min=0)[:, None, None], 1)
        attend.commit(state.waiting)
        steps = [self._choose(output, sampling, noise[:, :1])]
        for depth in range(1, size):
            attend = CachedAttention(state.cache, slots, chain[:, :1, :1], offset=depth - 1)
            output = self.head(steps[-1].tokens, output, attend.positions, attend)
            steps.append(self._choose(output, sampling, noise[:, depth, None]))
        probs = [step.probs for step in steps if step.probs is not None]
        return Draft(torch.cat([step.tokens for step in steps], 1), torch.cat(probs, 1) if probs else None)
