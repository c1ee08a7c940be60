"""Draft with a language model: a smaller one, or the target without some of its layers."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from specdec.attention import CachedAttention, PackedAttention, Segment, chain_lineage
from specdec.cache import KVCache
from specdec.drafters.base import Ask, History, Scene
from specdec.drafters.growth import Frontier, Level, SteppedDrafter
from specdec.drafters.vocabulary import TokenMap
from specdec.errors import SpecdecError
from specdec.indexing import take
from specdec.target.model import Target
from specdec.target.skipping import without_layers


class _LanguageModelDrafter(SteppedDrafter):
    taps: tuple[int, ...] = ()
    longest = 12

    def __init__(self, model: Target, tokens: TokenMap) -> None:
        self.model, self.host_read, self.vocab_size = model, model.host_read, len(tokens.read_as)
        self.network: nn.Module = model
        self.read_as, self.own_ids, self.ids = (part.to(model.device) for part in tokens)
        self._whole = torch.equal(tokens.own_ids, torch.arange(model.info.vocab_size))

    def deeper(self, state: object, scene: Scene, carry: KVCache, frontier: Frontier) -> Level:
        return self._level(self._guess(carry, scene, frontier.tokens, frontier.lineage), carry)

    def _guess(self, scratch: KVCache, scene: Scene, tokens: Tensor, lineage: Tensor) -> Tensor:
        attend = CachedAttention(scratch, scene.slots, lineage, tokens.shape[1])
        final = self.model(self.read_as[tokens], attend.positions, attend).final
        if self.model.hybrid:
            attend.commit(torch.zeros_like(scratch.length))  # Moves only the recurrent states on.
        return final

    def _level(self, final: Tensor, scratch: KVCache) -> Level:
        logits = self.model.logits(final)
        return Level(logits if self._whole else logits[..., self.own_ids], scratch)


def _scratch(cache: KVCache) -> KVCache:
    """Guessed keys land past the length, but a recurrent state would be overwritten."""
    return cache._replace(recurrent=tree_map(torch.clone, cache.recurrent))


class ModelDrafter(_LanguageModelDrafter):
    """Its cache runs one position ahead of a head's, since it reads the root too."""

    def new_state(self, rows: int, capacity: int, ask: Ask) -> KVCache:
        if ask.nodes and self.model.hybrid:
            raise SpecdecError("A draft model with recurrent layers cannot draft a tree. Leave out --tree-nodes.")
        return self.model.new_cache(rows, capacity)

    def read(self, state: KVCache, history: History, segments: Sequence[Segment]) -> None:
        own = [Segment(length, row, past + 1) if past else Segment(length + 1, row) for length, row, past in segments]
        # A one-token prompt leaves a row with `past` 0 after its first reading, and is then simply read again.
        tokens = torch.cat([history.tokens[row, past : past + length] for length, row, past in own])[None]
        attend = PackedAttention(own, self.model.device, state)
        self.model(self.read_as[tokens], attend.positions, attend)
        for length, row, past in own:
            state.length[row] = past + length

    def first(self, state: KVCache, scene: Scene, ask: Ask) -> Level:
        waiting, tokens = scene.waiting(state.length - 1), scene.unread_tokens(state.length - 1, ask.backlog)
        attend = CachedAttention(state, scene.slots, chain_lineage(ask.backlog, tokens.device))
        final = self.model(self.read_as[tokens], attend.positions, attend).final
        attend.commit(waiting)
        return self._level(take(final, (waiting - 1).clamp(min=0)[:, None]), _scratch(state))


class SkipDrafter(_LanguageModelDrafter):
    """It has no cache of its own: it reads the target's, and guesses in the slots that verifying will overwrite."""

    def __init__(self, target: Target, skipped: Sequence[int]) -> None:
        size = target.info.vocab_size
        super().__init__(without_layers(target, skipped), TokenMap.alike(size, size))

    def new_state(self, rows: int, capacity: int, ask: Ask) -> tuple[()]:
        return ()

    def read(self, state: tuple[()], history: History, segments: Sequence[Segment]) -> None:
        """The target has read them."""

    def first(self, state: tuple[()], scene: Scene, ask: Ask) -> Level:
        scratch, root = _scratch(scene.cache), scene.history.tokens.gather(1, scene.cache.length[:, None])
        final = self._guess(scratch, scene, root, chain_lineage(1, root.device))
        return self._level(final, scratch._replace(length=scratch.length + 1))
