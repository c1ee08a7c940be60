"""Grow a chain or a tree from any drafter that gives logits one depth at a time.

Shapes: B rows, W tokens at one depth, S tokens at all depths so far, V draft vocabulary.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.drafters.interface import DraftContext, DraftParams
from specdec.ops.attention import chain_mask
from specdec.ops.indexing import take
from specdec.ops.sampling import draw
from specdec.ops.verify import Draft


class Level(NamedTuple):
    """What may follow each token of one depth. At first that is the root alone."""

    logits: Tensor
    """[B, W, V]."""
    carry: Any = None
    """Whatever the next depth needs."""
    confidence: Tensor | None = None
    """[B, W]: the drafter's own estimate that its token passes. None takes the likeliest token's probability."""


class Frontier(NamedTuple):
    """The newest draft tokens."""

    depth: int
    """1 for the first."""
    tokens: Tensor
    """[B, W], as the target numbers them."""
    origin: Tensor
    """[B, W]: each one's parent among the tokens of the level before."""
    tree_mask: Tensor
    """[B or 1, S, S]: who descends from whom, among all frontiers so far. These are the last W."""


def tree_width(nodes: int | None) -> int:
    """How many tokens of each depth are expanded."""
    return min(math.isqrt(nodes) + 1, nodes) if nodes else 1


class SteppedDrafter(ABC):
    ids: Tensor
    """[V]: the target's number for each draft token. No two are equal."""
    vocab_size: int
    """The target's."""

    @abstractmethod
    def first(self, state: Any, context: DraftContext, params: DraftParams) -> Level:
        """Take in the positions that are waiting, and say what may follow the root."""

    @abstractmethod
    def deeper(self, state: Any, context: DraftContext, carry: Any, frontier: Frontier) -> Level: ...

    def propose(self, state: Any, context: DraftContext, params: DraftParams) -> Draft:
        return self._tree(state, context, params, params.nodes) if params.nodes else self._chain(state, context, params)

    def _chain(self, state: Any, context: DraftContext, params: DraftParams) -> Draft:
        level, tokens, drawn_from, confidences = self.first(state, context, params), [], [], []
        tree_mask, origin = (
            chain_mask(params.size, context.slots.device),
            torch.zeros_like(context.cache.length[:, None]),
        )
        for depth in range(1, params.size + 1):
            if params.draw:
                drawn_from.append(params.sampling.probs(level.logits))
                tokens.append(self.ids[draw(drawn_from[-1], context.noise[:, depth - 1, None])])
            else:
                tokens.append(self.ids[params.sampling.best(level.logits)])
            if params.rated:
                # Ending a draft by the drawn token's own probability would bias the output, so the best one's is used.
                own = level.confidence
                confidences.append(_log_probs(level, params).amax(-1).exp() if own is None else own.float())
            if depth == params.size or (params.go_on is not None and not params.go_on(confidences[-1][:, 0])):
                break
            frontier = Frontier(depth, tokens[-1], origin, tree_mask[:, :depth, :depth])
            level = self.deeper(state, context, level.carry, frontier)
        probs = None
        if params.draw:
            own_probs = torch.cat(drawn_from, 1)
            probs = torch.index_copy(own_probs.new_zeros(*own_probs.shape[:2], self.vocab_size), 2, self.ids, own_probs)
        return Draft(torch.cat(tokens, 1), probs, confidence=torch.cat(confidences, 1) if params.rated else None)

    def _tree(self, state: Any, context: DraftContext, params: DraftParams, nodes: int) -> Draft:
        """EAGLE-2: expand the likeliest paths of each depth, then keep the likeliest of all that were listed."""
        level, width = self.first(state, context, params), min(tree_width(nodes), len(self.ids))
        rows, device = len(context.live), context.slots.device
        # For each frontier token: its path's log probability, and its place in the list, counted from 1.
        score, number = torch.zeros(rows, 1, device=device), torch.zeros(rows, 1, dtype=torch.long, device=device)
        tree_mask = torch.zeros(rows, 0, 0, dtype=torch.bool, device=device)
        listed, confidences, count = [], [], 0
        for depth in range(1, params.size + 1):
            steps, children = _log_probs(level, params).topk(width)
            scores, tokens = (score[..., None] + steps).flatten(1), self.ids[children.flatten(1)]
            listed.append((scores, tokens, number.repeat_interleave(width, 1)))
            before, (score, picked) = score, scores.topk(width)
            confidences.append((score.logsumexp(1) - before.logsumexp(1)).exp())
            if depth == params.size or (params.go_on is not None and not params.go_on(confidences[-1])):
                break
            number, count, origin = count + 1 + picked, count + scores.shape[1], picked // width
            tree_mask = _extended(tree_mask, origin)
            frontier = Frontier(depth, tokens.gather(1, picked), origin, tree_mask)
            level = self.deeper(state, context, level.carry, frontier)
        scores, tokens, parents = (torch.cat(column, 1) for column in zip(*listed, strict=True))
        # No child outscores its parent, and a stable sort gives a tie to the parent, so the best nodes form a tree.
        kept = scores.argsort(dim=1, descending=True, stable=True)[:, :nodes].sort(1).values
        parents = (kept[:, None] < parents.gather(1, kept)[..., None]).sum(-1)
        return Draft(tokens.gather(1, kept), parents=parents, confidence=torch.stack(confidences, 1))


def _log_probs(level: Level, params: DraftParams) -> Tensor:
    return params.sampling.scaled(level.logits).log_softmax(-1)


def _extended(tree_mask: Tensor, origin: Tensor) -> Tensor:
    """Extend `tree_mask` by a further frontier, whose parents are `origin` [B, W] of the last one."""
    rows, width = origin.shape
    own = torch.eye(width, dtype=torch.bool, device=origin.device).expand(rows, -1, -1)
    if not tree_mask.shape[1]:
        return own
    ancestors = take(tree_mask[:, -width:], origin)
    return torch.cat([F.pad(tree_mask, (0, width)), torch.cat([ancestors, own], 2)], 1)
