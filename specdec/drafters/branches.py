"""One request's drafts by a draft model, for several outcomes of a verification at once.

An outcome is how many drafts pass, and the bonus token. Shapes: G outcomes, K drafts, V draft vocabulary.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specdec.drafters.ngram_index import agreement
from specdec.drafters.token_map import TokenMap
from specdec.ops.attention import chain_mask
from specdec.ops.cached_attention import CachedAttention
from specdec.ops.packed_attention import PackedAttention, Segment
from specdec.ops.sampling import BatchSampling, draw
from specdec.target.model import Target

Outcome = tuple[int, int]
MISS_EXPONENT = 1.0
"""The chance of a miss is taken to fall as this power of the number of guesses."""


def split_guesses(total: int, size: int, acceptance: float) -> list[int]:
    """The guesses for each count of accepted drafts, from 0 to `size`: the best split, if misses fall as that power."""
    chances = acceptance ** np.arange(size + 1) * np.append(np.full(size, 1 - acceptance), 1)
    shares = np.cumsum(chances ** (1 / (1 + MISS_EXPONENT)))
    return np.diff(np.round(total * shares / shares[-1]), prepend=0).astype(int).tolist()


class Style(NamedTuple):
    """How one round's drafts are chosen."""

    sampling: BatchSampling
    noise: Tensor | None
    """[K]: the same for every outcome, since only one is used. None takes the likeliest tokens."""
    guesses: list[int]
    saguaro: float


class Chain(NamedTuple):
    tokens: list[int]
    """As the target numbers them."""
    probs: Tensor | None
    """[K, V]: what they were drawn from."""


class Branches:
    """Has a cache of its own, in which the last text and its chain stay for the next call."""

    def __init__(self, model: Target, tokens: TokenMap, size: int, guesses: int) -> None:
        self._model, self._size, self._scratch = model, size, 1 + size + guesses * size
        self._tokens = TokenMap._make(part.to(model.device) for part in tokens)
        self._cache, self._capacity, self._read = model.new_cache(1, 0), 0, list[int]()

    def settle(self, text: list[int]) -> None:
        """Have the cache hold all of `text` but its last token."""
        if len(text) + self._scratch > self._capacity:
            self._capacity = 2 * len(text) + self._scratch
            self._cache, self._read = self._model.new_cache(1, self._capacity), []
        if (known := agreement(self._read, text[:-1])) < len(text) - 1:
            attend = PackedAttention([Segment(len(text) - 1 - known, 0, known)], self._model.device, self._cache)
            self._model(self._tokens.read_as[self._tensor(text[known:-1])][None], attend.positions, attend)
        self._cache.length.fill_(len(text) - 1)
        self._read = text[:-1]

    def after(self, text: list[int], style: Style) -> Chain:
        """The ordinary draft."""
        self.settle(text)
        return self._grow(0, [(0, text[-1])], style, lambda: True)[0]

    def guess(self, text: list[int], chain: Chain, guesses: Sequence[int]) -> list[Outcome]:
        """The likeliest bonus tokens at each depth. A refused token cannot be one, so the drafted ones are left out."""
        self.settle(text)
        nodes = self._tensor([text[-1], *chain.tokens])
        logits = self._logits(nodes, chain_mask(len(nodes), nodes.device)[0])
        self._cache.length.add_(1)
        self._read = text + chain.tokens
        best = self._tokens.target_ids[logits.topk(min(max(guesses) + 1, logits.shape[-1])).indices].tolist()
        drafted = [*chain.tokens, None]
        others = ([token for token in own if token != drafted[depth]] for depth, own in enumerate(best))
        return [(depth, token) for depth, own in enumerate(others) for token in own[: guesses[depth]]]

    def for_each(self, outcomes: Sequence[Outcome], style: Style, wanted: Callable[[], bool]) -> list[Chain]:
        """Follows `guess`. It gives up, with no chains, once they are no longer `wanted`."""
        return self._grow(self._size, outcomes, style, wanted) if outcomes else []

    def _grow(self, stem: int, outcomes: Sequence[Outcome], style: Style, wanted: Callable[[], bool]) -> list[Chain]:
        """K passes of G tokens. Each sees its own part of the `stem` tokens that lie past the cache's length."""
        depths, tokens = self._tensor(outcomes).T
        count, device = len(outcomes), tokens.device
        mask = chain_mask(stem + count * self._size, device)[0]
        mask[stem:, :stem] = (torch.arange(stem, device=device) < depths[:, None]).repeat(self._size, 1)
        mask[stem:, stem:] &= torch.eye(count, dtype=torch.bool, device=device).repeat(self._size, self._size)
        drafted, drawn_from = [], []
        for depth in range(self._size):
            if not wanted():
                return []
            nodes = stem + count * (depth + 1)
            logits = self._logits(tokens, mask[:nodes, :nodes])
            if style.noise is None:
                tokens = self._tokens.target_ids[logits.argmax(-1)]
            else:
                drawn_from.append(_saguaro(style.sampling.probs(logits[None])[0], style.guesses[depth], style.saguaro))
                tokens = self._tokens.target_ids[draw(drawn_from[-1], style.noise[depth].expand(count))]
            drafted.append(tokens)
        probs = torch.stack(drawn_from, 1) if drawn_from else [None] * count
        return list(map(Chain, torch.stack(drafted, 1).tolist(), probs))

    def _logits(self, tokens: Tensor, mask: Tensor) -> Tensor:
        slots = torch.arange(len(self._read) + len(mask), device=tokens.device)
        attend = CachedAttention(self._cache, slots, mask[None], len(tokens))
        final = self._model(self._tokens.read_as[tokens][None], attend.positions, attend).final
        return self._model.logits(final)[0].index_select(1, self._tokens.own_ids)

    def _tensor(self, numbers: Sequence[object]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.long, device=self._model.device)


def _saguaro(probs: Tensor, guesses: int, factor: float) -> Tensor:
    """Drafting the likeliest tokens less often leaves more of the residual on them, and they are the ones guessed."""
    if factor == 1:
        return probs
    top = probs.topk(min(guesses + 1, probs.shape[-1]))
    lowered = probs.scatter(-1, top.indices, top.values * factor)
    return lowered / lowered.sum(-1, keepdim=True)
