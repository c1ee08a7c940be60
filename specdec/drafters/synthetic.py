"""A stand-in for a head that is not trained yet: its cost is real, and its acceptance is forced."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specdec.drafters.expansion import Frontier, Level
from specdec.drafters.interface import DraftContext, DraftParams
from specdec.drafters.sequential import SequentialDrafter
from specdec.errors import SpecdecError
from specdec.heads.config import HeadConfig, block_like, choose_taps, origin_for
from specdec.heads.eagle3 import Eagle3Head
from specdec.ops.kv_cache import KVCache
from specdec.ops.verify import Draft
from specdec.support.hardware import send
from specdec.target.model import Target


class SyntheticDrafter(SequentialDrafter):
    """A random EAGLE-3 head whose drafts pass by chance. The output is not the target's.

    `rate` is each token's chance, or the share of rounds that accept up to each position, past which none do. With a
    `length`, each token has the chance that gives the longest draft that accept length.
    """

    def __init__(self, target: Target, rate: float | Sequence[float], vocab: int, length: float | None = None) -> None:
        info = target.info
        shape: dict[str, Any] = block_like(info) | {"draft_vocab_size": min(vocab, info.vocab_size), "fc_norm": True}
        origin, taps = origin_for(info, "eagle3", 1), choose_taps(info)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            head = Eagle3Head(HeadConfig(**shape, specdec=origin, eagle_aux_hidden_state_layer_ids=taps), target)
        super().__init__(head, target)
        self.rate, self.length = rate, length
        if isinstance(rate, Sequence) and rate:
            self.longest = len(rate)

    def new_state(self, rows: int, capacity: int, params: DraftParams) -> KVCache:
        self._chances = self._by_position(params.size)
        self._on_device = send(torch.tensor(self._chances), self.device)
        return super().new_state(rows, capacity, params)

    def _by_position(self, size: int) -> list[float]:
        """Each token's chance, given that those before it pass."""
        if self.length is not None:
            if self.length > size + 1:
                raise SpecdecError(f"{size} drafts cannot give an accept length of {self.length:g}. Draft more tokens.")
            # The accept length is the sum of the chance's powers from 0 to `size`, which has one root from 0 to 1.
            roots = np.roots([*[1] * size, 1 - self.length])
            return [float(roots[np.isreal(roots)].real.max())] * size
        if not isinstance(self.rate, Sequence):
            return [self.rate] * size
        shares = [1, *self.rate, *[0] * size][: size + 1]
        return [later / earlier if earlier else 0.0 for earlier, later in pairwise(shares)]

    def first(self, state: KVCache, context: DraftContext, params: DraftParams) -> Level:
        return self._sure(super().first(state, context, params), 0)

    def deeper(self, state: KVCache, context: DraftContext, carry: Tensor, frontier: Frontier) -> Level:
        return self._sure(super().deeper(state, context, carry, frontier), frontier.depth)

    def _sure(self, level: Level, depth: int) -> Level:
        return level._replace(confidence=torch.full(level.logits.shape[:2], self._chances[depth], device=self.device))

    def propose(self, state: KVCache, context: DraftContext, params: DraftParams) -> Draft:
        draft = super().propose(state, context, params._replace(draw=False, nodes=None))
        forced = context.noise[:, : draft.tokens.shape[1]] < self._on_device[: draft.tokens.shape[1]]
        # Not `_replace`, whose result torch 2.11 cannot return from a graph.
        return Draft(draft.tokens, draft.probs, draft.parents, draft.valid, forced, draft.confidence)
