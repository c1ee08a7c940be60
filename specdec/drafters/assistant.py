"""Draft with a Gemma 4 assistant, which has no KV cache of its own and attends to the target's."""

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
    """Read-only attention over the target's KV cache, for `num_queries` queries in each row.

    All queries sit at the target's last cached position, as in vLLM and SGLang. `target_layers`
    gives, for each of the assistant's layers, the target layer whose keys and values it uses.
    """

    def __init__(
        self, context: DraftContext, target_layers: Sequence[int], num_queries: int
    ) -> None:
        self._cache = context.cache
        self._target_layers = target_layers
        self._span = context.slots.shape[0]
        self._last_position = (context.cache.length - 1).clamp(min=0)
        self.positions = self._last_position[:, None].expand(-1, num_queries)
        self._backends: dict[int | None, AttentionBackend] = {}

    def __call__(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN
    ) -> Tensor:
        """Attend from `q` to the target's cached keys and values. `k` and `v` are ignored."""
        cache = self._cache
        window = scoring.window
        if window not in self._backends:
            # To a backend, the last cached position is a tree of one node.
            tree_mask = torch.ones(1, q.shape[2], 1, dtype=torch.bool, device=q.device)
            starts = (self.positions + 1 - window).clamp(min=0) if window else None
            metadata = AttentionMetadata(
                cache.block_table, self._last_position, tree_mask, starts, self._span
            )
            self._backends[window] = new_backend(cache.backend, metadata)
        source = self._target_layers[layer]
        return self._backends[window](q, cache.keys[source], cache.values[source], scoring)

    def recur(self, layer: int, recurrence: Recurrence, inputs: list[Tensor]) -> Tensor:
        """Raise `NotImplementedError`, since an assistant has no recurrent layers."""
        raise NotImplementedError("An assistant has no recurrent layers.")


class AssistantDrafter(HeadDrafter):
    """Runs a Gemma 4 assistant once per depth, starting from the target's final hidden state."""

    head: AssistantHead

    def __init__(self, head: AssistantHead, target: Target) -> None:
        unpacked_lm_head = head.lm_head
        super().__init__(head, target)
        self.taps = (FINAL,)
        self.longest = max(self.longest, USEFUL_DEPTH)
        if head.masked_embedding is not None:
            # Token clusters index the weight's rows, which a packed copy does not allow.
            head.lm_head = unpacked_lm_head

    def read(self, state: KVCache, history: History, segments: Sequence[Segment]) -> None:
        """Do nothing: the assistant uses the target's KV cache, so it has nothing to prefill."""

    def first(self, state: KVCache, context: DraftContext, params: DraftParams) -> Level:
        """Return the first draft token's logits, from the root and the last final hidden state."""
        last_position = (context.cache.length - 1).clamp(min=0)
        root, final_states = context.unread(last_position, 1, self.taps)
        return self._forward(context, root, final_states)

    def deeper(
        self, state: KVCache, context: DraftContext, carry: Tensor, frontier: Frontier
    ) -> Level:
        """Return the logits after each frontier token, from its parent's state in `carry`."""
        return self._forward(context, frontier.tokens, take(carry, frontier.origin))

    def _forward(self, context: DraftContext, tokens: Tensor, hidden_states: Tensor) -> Level:
        """Run the assistant on one depth's tokens, and return its logits and hidden states."""
        attend = TargetCacheAttention(context, self.head.owners, tokens.shape[1])
        output = self.head(tokens, hidden_states, attend.positions, attend)
        return Level(self.head.logits(output), output)
