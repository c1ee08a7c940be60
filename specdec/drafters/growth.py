"""Grow a chain or a tree from any drafter that gives logits one depth at a time.

Shapes: B rows, W tokens at one depth, S tokens at all depths so far, V draft vocabulary.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.drafters.base import Ask, Scene
from specdec.indexing import take
from specdec.sampling import best, draw
from specdec.verify import Draft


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
    lineage: Tensor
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
    def first(self, state: Any, scene: Scene, ask: Ask) -> Level:
        """Take in the positions that are waiting, and say what may follow the root."""

    @abstractmethod
    def deeper(self, state: Any, scene: Scene, carry: Any, frontier: Frontier) -> Level: ...

    def propose(self, state: Any, scene: Scene, ask: Ask) -> Draft:
        return self._tree(state, scene, ask, ask.nodes) if ask.nodes else self._chain(state, scene, ask)

    def _chain(self, state: Any, scene: Scene, ask: Ask) -> Draft:
        level, tokens, laws, confidences = self.first(state, scene, ask), [], [], []
        lineage = torch.ones(1, ask.size, ask.size, dtype=torch.bool, device=scene.slots.device).tril()
        for depth in range(1, ask.size + 1):
            if ask.draw:
                laws.append(ask.sampling.probs(level.logits))
            tokens.append(self.ids[draw(laws[-1], scene.noise[:, depth - 1, None]) if ask.draw else best(level.logits)])
            if ask.rated:
                # Never the drawn token's own probability: ending a draft by that would bias the output.
                own = level.confidence
                confidences.append(_log_law(level, ask).amax(-1).exp() if own is None else own.float())
            if depth == ask.size or (ask.go_on is not None and not ask.go_on(confidences[-1][:, 0])):
                break
            frontier = Frontier(depth, tokens[-1], torch.zeros_like(tokens[-1]), lineage[:, :depth, :depth])
            level = self.deeper(state, scene, level.carry, frontier)
        probs = None
        if ask.draw:
            law = torch.cat(laws, 1)
            probs = torch.index_copy(law.new_zeros(*law.shape[:2], self.vocab_size), 2, self.ids, law)
        return Draft(torch.cat(tokens, 1), probs, confidence=torch.cat(confidences, 1) if ask.rated else None)

    def _tree(self, state: Any, scene: Scene, ask: Ask, nodes: int) -> Draft:
        """EAGLE-2: expand the likeliest paths of each depth, then keep the likeliest of all that were listed."""
        level, width = self.first(state, scene, ask), min(tree_width(nodes), len(self.ids))
        rows, device = len(scene.live), scene.slots.device
        # Of the frontier: each path's log probability, and each token's place in the list, counted from 1.
        score, number = torch.zeros(rows, 1, device=device), torch.zeros(rows, 1, dtype=torch.long, device=device)
        lineage = torch.zeros(rows, 0, 0, dtype=torch.bool, device=device)
        listed, confidences, count = [], [], 0
        for depth in range(1, ask.size + 1):
            steps, children = _log_law(level, ask).topk(width)
            scores, tokens = (score[..., None] + steps).flatten(1), self.ids[children.flatten(1)]
            listed.append((scores, tokens, number.repeat_interleave(width, 1)))
            before, (score, picked) = score, scores.topk(width)
            confidences.append((score.logsumexp(1) - before.logsumexp(1)).exp())
            if depth == ask.size or (ask.go_on is not None and not ask.go_on(confidences[-1])):
                break
            number, count, origin = count + 1 + picked, count + scores.shape[1], picked // width
            lineage = _extended(lineage, origin)
            level = self.deeper(state, scene, level.carry, Frontier(depth, tokens.gather(1, picked), origin, lineage))
        scores, tokens, parents = (torch.cat(column, 1) for column in zip(*listed, strict=True))
        # No child outscores its parent, and a stable sort gives a tie to the parent, so the best nodes form a tree.
        kept = scores.argsort(dim=1, descending=True, stable=True)[:, :nodes].sort(1).values
        parents = (kept[:, None] < parents.gather(1, kept)[..., None]).sum(-1)
        return Draft(tokens.gather(1, kept), parents=parents, confidence=torch.stack(confidences, 1))


def _log_law(level: Level, ask: Ask) -> Tensor:
    return (level.logits.float() / (ask.sampling.temperature or 1.0)).log_softmax(-1)


def _extended(lineage: Tensor, origin: Tensor) -> Tensor:
    """`lineage` with a further frontier, whose parents are `origin` [B, W] of the last one."""
    rows, width = origin.shape
    own = torch.eye(width, dtype=torch.bool, device=origin.device).expand(rows, -1, -1)
    if not lineage.shape[1]:
        return own
    ancestors = take(lineage[:, -width:], origin)
    return torch.cat([F.pad(lineage, (0, width)), torch.cat([ancestors, own], 2)], 1)
