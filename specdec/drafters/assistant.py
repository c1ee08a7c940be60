"""Draft with a Gemma 4 assistant, which keeps nothing between rounds and reads the target's KV cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from specdec.drafters.expansion import Frontier, Level
from specdec.drafters.head import HeadDrafter
from specdec.drafters.interface import DraftContext, DraftParams, History
from specdec.drafters.sequential import USEFUL_DEPTH
from specdec.heads.assistant import AssistantHead
from specdec.ops.attention import PLAIN, Recurrence, Scoring
from specdec.ops.backends import new_backend
from specdec.ops.backends.interface import AttentionBackend, AttentionMetadata
from specdec.ops.indexing import take
from specdec.ops.kv_cache import KVCache
from specdec.ops.packed_attention import Segment
from specdec.target.model import FINAL, Target


class TargetCacheAttention:
    """`count` queries in each row, all at the last position that the target has read, as in vLLM and SGLang."""

    def __init__(self, context: DraftContext, owners: Sequence[int], count: int) -> None:
        self._cache, self._owners, self._span = context.cache, owners, context.slots.shape[0]
        self.last = (context.cache.length - 1).clamp(min=0)
        self.positions = self.last[:, None].expand(-1, count)
        self._backends: dict[int | None, AttentionBackend] = {}

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN) -> Tensor:
        cache, window = self._cache, scoring.window
        if window not in self._backends:
            # To a backend, that last position is a tree of one node.
            sees = torch.ones(1, q.shape[2], 1, dtype=torch.bool, device=q.device)
            starts = (self.positions + 1 - window).clamp(min=0) if window else None
            metadata = AttentionMetadata(cache.table, self.last, sees, starts, self._span)
            self._backends[window] = new_backend(cache.backend, metadata)
        return self._backends[window](q, cache.keys[self._owners[layer]], cache.values[self._owners[layer]], scoring)

    def recur(self, layer: int, recurrence: Recurrence, inputs: list[Tensor]) -> Tensor:
        raise NotImplementedError("An assistant has no recurrent layers.")


class AssistantDrafter(HeadDrafter):
    head: AssistantHead

    def __init__(self, head: AssistantHead, target: Target) -> None:
        output = head.lm_head
        super().__init__(head, target)
        self.taps, self.longest = (FINAL,), max(self.longest, USEFUL_DEPTH)
        if head.masked_embedding is not None:
            head.lm_head = output  # Clusters look its rows up, which a packed copy does not allow.

    def read(self, state: KVCache, history: History, segments: Sequence[Segment]) -> None:
        """The target has read them."""

    def first(self, state: KVCache, context: DraftContext, params: DraftParams) -> Level:
        root, final = context.unread((context.cache.length - 1).clamp(min=0), 1, self.taps)
        return self._step(context, root, final)

    def deeper(self, state: KVCache, context: DraftContext, carry: Tensor, frontier: Frontier) -> Level:
        return self._step(context, frontier.tokens, take(carry, frontier.origin))

    def _step(self, context: DraftContext, tokens: Tensor, states: Tensor) -> Level:
        attend = TargetCacheAttention(context, self.head.owners, tokens.shape[1])
        output = self.head(tokens, states, attend.positions, attend)
        return Level(self.head.logits(output), output)
