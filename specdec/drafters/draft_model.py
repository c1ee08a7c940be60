"""Draft with a language model: a smaller one, or the target without some of its layers or most of its context."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from specdec.drafters.expansion import Frontier, Level, SteppedDrafter
from specdec.drafters.interface import DraftContext, DraftParams, History
from specdec.drafters.token_map import TokenMap
from specdec.errors import SpecdecError
from specdec.ops.attention import chain_mask
from specdec.ops.cached_attention import CachedAttention
from specdec.ops.indexing import take
from specdec.ops.kv_cache import KVCache
from specdec.ops.packed_attention import PackedAttention, Segment, rows_and_positions, set_lengths
from specdec.ops.sparse_attention import attention_for
from specdec.target.layer_skip import without_layers
from specdec.target.model import Target


class _LanguageModelDrafter(SteppedDrafter):
    taps: tuple[int, ...] = ()
    longest = 12
    budget = 0
    """The context tokens that it attends to, or 0 for all."""

    def __init__(self, model: Target, tokens: TokenMap) -> None:
        self.model, self.host_read, self.vocab_size = model, model.host_read, len(tokens.target_to_draft)
        self.network: nn.Module = model
        self.read_as, self.own_ids, self.ids = (part.to(model.device) for part in tokens)
        self._whole = torch.equal(tokens.draft_ids, torch.arange(model.info.vocab_size))

    def deeper(self, state: object, context: DraftContext, carry: KVCache, frontier: Frontier) -> Level:
        return self._level(self._guess(carry, context, frontier.tokens, frontier.tree_mask), carry)

    def _guess(self, scratch: KVCache, context: DraftContext, tokens: Tensor, tree_mask: Tensor) -> Tensor:
        attend = attention_for(scratch, context.slots, tree_mask, tokens.shape[1], self.budget)
        final = self.model(self.read_as[tokens], attend.rope_positions, attend).final
        if self.model.hybrid:
            attend.commit(torch.zeros_like(scratch.length))  # Moves only the recurrent states on.
        return final

    def _level(self, final: Tensor, scratch: KVCache) -> Level:
        logits = self.model.logits(final)
        return Level(logits if self._whole else logits[..., self.own_ids], scratch)


def _scratch(cache: KVCache) -> KVCache:
    """The cache to draft in. Draft keys land past the length, but a recurrent state needs a copy."""
    return cache._replace(recurrent={layer: [x.clone() for x in state] for layer, state in cache.recurrent.items()})


class ModelDrafter(_LanguageModelDrafter):
    """Its cache runs one position ahead of a head's, since it reads the root too."""

    def new_state(self, rows: int, capacity: int, params: DraftParams) -> KVCache:
        if params.nodes and self.model.hybrid:
            raise SpecdecError("A draft model with recurrent layers cannot draft a tree. Leave out --tree-nodes.")
        return self.model.new_cache(rows, 0)

    def read(self, state: KVCache, history: History, segments: Sequence[Segment]) -> None:
        # Position `past` is read again, since the prefix cache may not have restored it. A recurrent state has always
        # taken it in already, and cannot take it twice. After a one-token prompt it simply starts again from 0.
        own = [
            Segment(length, row, past + 1) if past and self.model.hybrid else Segment(length + 1, row, past)
            for length, row, past in segments
        ]
        if filled := [segment for segment in own if segment.length]:
            tokens = history.tokens[rows_and_positions(filled, self.model.device)][None]
            attend = PackedAttention(filled, self.model.device, state)
            self.model(self.read_as[tokens], attend.positions, attend)
        set_lengths(state, own)

    def first(self, state: KVCache, context: DraftContext, params: DraftParams) -> Level:
        waiting, tokens = context.waiting(state.length - 1), context.unread_tokens(state.length - 1, params.backlog)
        attend = CachedAttention(state, context.slots, chain_mask(params.backlog, tokens.device))
        final = self.model(self.read_as[tokens], attend.positions, attend).final
        attend.commit(waiting)
        return self._level(take(final, (waiting - 1).clamp(min=0)[:, None]), _scratch(state))


class SkipDrafter(_LanguageModelDrafter):
    """It has no cache of its own: it reads the target's, and guesses in the slots that verifying will overwrite."""

    def __init__(self, target: Target, skipped: Sequence[int]) -> None:
        size = target.info.vocab_size
        super().__init__(without_layers(target, skipped), TokenMap.alike(size, size))

    def new_state(self, rows: int, capacity: int, params: DraftParams) -> tuple[()]:
        return ()

    def read(self, state: tuple[()], history: History, segments: Sequence[Segment]) -> None:
        """The target has read them."""

    def first(self, state: tuple[()], context: DraftContext, params: DraftParams) -> Level:
        scratch, root = _scratch(context.cache), context.history.tokens.gather(1, context.cache.length[:, None])
        final = self._guess(scratch, context, root, chain_mask(1, root.device))
        return self._level(final, scratch._replace(length=scratch.length + 1))


class SparseDrafter(SkipDrafter):
    """The whole target, which attends to `budget` tokens of its cache."""

    def __init__(self, target: Target, budget: int) -> None:
        super().__init__(target, ())
        self.budget = budget
