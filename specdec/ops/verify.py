"""The acceptance rules. Each leaves the target's distribution exactly as it is.

Shapes: B rows, N draft tokens, V vocabulary. A round has N + 1 nodes: node 0 is the root, the newest emitted token,
and node j + 1 is draft token j.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.ops.attention import chain_mask
from specdec.ops.sampling import BatchSampling, draw


class Draft(NamedTuple):
    tokens: Tensor
    """[B, N]."""
    probs: Tensor | None = None
    """[B, N, V]: the distributions that a chain's tokens were really drawn from, or None if they were not drawn."""
    parents: Tensor | None = None
    """[B, N]: each token's parent node, or None for a chain. Parents come first, and siblings differ."""
    valid: Tensor | None = None
    """[B, N]: false where a row drafted nothing, or None if all rows are full."""
    forced: Tensor | None = None
    """[B, N]: whether each token of a chain passes, whatever the target says. Only a synthetic drafter gives it."""
    confidence: Tensor | None = None
    """[B, depths]: the drafter's estimate that each depth passes if those before it do. The verifier ignores it."""
    allowed: Tensor | None = None
    """[B, N + 1, V / 8 or more]: a bit for each token that a grammar allows after each node. The engine sets it."""

    def cut(self, length: int) -> "Draft":
        """A chain's first tokens. A tree is kept whole, or dropped."""
        if not length:
            return Draft(self.tokens[:, :0])
        parts = self._replace(confidence=None)
        return parts if self.parents is not None else Draft._make(x if x is None else x[:, :length] for x in parts)

    def tree_mask(self) -> Tensor:
        """[B or 1, N + 1, N + 1]: whether node j (last axis) is node i or one of its ancestors."""
        if self.parents is None:
            return chain_mask(self.tokens.shape[1] + 1, self.tokens.device)
        nodes = torch.arange(self.tokens.shape[1] + 1, device=self.tokens.device)
        reach = ((nodes == F.pad(self.parents, (1, 0))[..., None]) | (nodes == nodes[:, None])).float()
        for _ in range(self.tokens.shape[1].bit_length()):
            reach = (reach @ reach).clamp(max=1)
        return reach > 0


class Verification(NamedTuple):
    accepted: Tensor
    """[B]: how many draft tokens passed."""
    token: Tensor
    """[B]: the bonus token, which the target chose to follow them."""
    path: Tensor | None = None
    """[B, N + 1]: the root and the accepted nodes in order, then filler. None for a chain, whose path is 0, 1, 2..."""


def verify(
    draft: Draft, logits: Tensor, sampling: BatchSampling, noise: Tensor, as_block: bool = False
) -> Verification:
    """Judge a draft by the target's `logits` [B, N + 1, V] at every node. `noise` [B, N + 1] is uniform on [0, 1).

    A drawn chain is judged token by token, or `as_block`.
    """
    if draft.probs is None or draft.parents is not None or sampling.greedy:
        return _follow_matches(draft, sampling.choose(logits, noise))
    return (_reject_as_block if as_block else _reject)(draft, draft.probs, sampling.probs(logits), noise)


def _follow_matches(draft: Draft, choices: Tensor) -> Verification:
    """The target has chosen a token at every node; walk down while a child holds that token."""
    matches = draft.tokens == (choices[:, :-1] if draft.parents is None else choices.gather(1, draft.parents))
    if draft.forced is not None:
        matches = draft.forced
    if draft.valid is not None:
        matches = matches & draft.valid
    if draft.parents is None:
        accepted = matches.long().cumprod(1).sum(1)
        return Verification(accepted, choices.gather(1, accepted[:, None])[:, 0])
    tree_mask = draft.tree_mask()
    reached = ~(tree_mask[:, :, 1:] & ~matches[:, None]).any(-1)
    length, leaf = (tree_mask.sum(-1) * reached).max(1)
    rows = torch.arange(choices.shape[0], device=choices.device)
    return Verification(length - 1, choices[rows, leaf], (~tree_mask[rows, leaf]).long().argsort(dim=1, stable=True))


def _reject(draft: Draft, q: Tensor, p: Tensor, noise: Tensor) -> Verification:
    """Accept each token with probability p / q; after the first refusal draw from the positive part of p - q."""
    tokens = draft.tokens[..., None]
    passes = noise[:, :-1] * q.gather(2, tokens)[..., 0] < p[:, :-1].gather(2, tokens)[..., 0]
    if draft.valid is not None:
        passes, q = passes & draft.valid, q * draft.valid[..., None]
    accepted = passes.long().cumprod(1).sum(1)
    return Verification(accepted, _draw_residual(p, q, accepted, 1.0, noise[:, -1]))


def _reject_as_block(draft: Draft, q: Tensor, p: Tensor, noise: Tensor) -> Verification:
    """Block verification (Sun et al., 2024): test every prefix of the chain, and keep the longest that passes.

    A token that the target likes more than the drafter does can then make up for one before it that it likes less.
    """
    tokens = draft.tokens[..., None]
    ratios = p[:, :-1].gather(2, tokens)[..., 0] / q.gather(2, tokens)[..., 0].clamp(min=torch.finfo(q.dtype).tiny)
    if draft.valid is not None:
        ratios, q = ratios * draft.valid, q * draft.valid[..., None]
    # The chance that each prefix is kept, from the empty one on.
    chances = [torch.ones_like(noise[:, 0])]
    for ratio in ratios.unbind(1):
        chances.append((chances[-1] * ratio).clamp(max=1))
    kept = torch.stack(chances, 1)
    # How much of the target's next token each prefix must supply, because no longer prefix will.
    left = torch.cat([(kept[:, 1:-1, None] * p[:, 1:-1] - q[:, 1:]).clamp(min=0).sum(-1), kept[:, -1:]], 1)
    passes = (noise[:, :-1] * (left + 1 - kept[:, 1:]) < left) | (kept[:, 1:] == 1)
    accepted = (passes * torch.arange(1, kept.shape[1], device=p.device)).amax(1)
    return Verification(accepted, _draw_residual(p, q, accepted, kept.gather(1, accepted[:, None]), noise[:, -1]))


def _draw_residual(p: Tensor, q: Tensor, accepted: Tensor, share: Tensor | float, noise: Tensor) -> Tensor:
    """The bonus token: from the positive part of `share` * p - q after the accepted tokens."""
    rows, size = torch.arange(p.shape[0], device=p.device), q.shape[1]
    p_next = p[rows, accepted]
    q_next = q[rows, accepted.clamp(max=size - 1)] * (accepted < size)[:, None]
    residual = (share * p_next - q_next).clamp(min=0)
    # Rounding can refuse a token although p equals q, which leaves no residual.
    return draw(torch.where(residual.sum(-1, keepdim=True) > 0, residual, p_next), noise)
