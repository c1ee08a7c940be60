"""One round, as a fixed-shape tensor program with no host read. Shapes: B rows, N draft tokens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from specdec.attention import CachedAttention
from specdec.cache import KVCache
from specdec.drafters.base import Drafter
from specdec.sampling import Sampling
from specdec.target.model import Target
from specdec.verify import Draft, verify


class Plan(NamedTuple):
    """What a compiled round is specialised on."""

    size: int
    sampling: Sampling
    taps: tuple[int, ...]
    keep_states: bool
    draft_sampling: Sampling
    probe: bool


class Rows(NamedTuple):
    """Everything that a round reads and changes. The first axis of every tensor is the row."""

    cache: KVCache
    root: Tensor
    """[B]: the newest emitted token, which the target has yet to read."""
    live: Tensor
    """[B]: an idle row computes, but does not advance."""
    noise: Tensor
    """[B, 2N + 1]: fresh uniform numbers, N to draft with and N + 1 to verify with."""
    drafter: Any


class Outcome(NamedTuple):
    summary: Tensor
    """[B, N + 3]: tokens drafted, tokens accepted, then the emitted tokens. One tensor, for one transfer."""
    states: Tensor | None
    """[B, N + 1, (taps + 1) * H]: features and final states at the position before each emitted token, if kept."""


def run_round(target: Target, drafter: Drafter[Any] | None, rows: Rows, slots: Tensor, plan: Plan) -> Outcome:
    root = rows.root[:, None]
    draft = Draft(root[:, :0])
    if drafter is not None:
        draft = drafter.propose(rows.drafter, slots, plan.size, plan.draft_sampling, rows.noise[:, : plan.size])
    nodes = torch.cat([root, draft.tokens], 1)
    attend = CachedAttention(rows.cache, slots, draft.lineage())
    features, final = target(nodes, attend.positions, attend, plan.taps)
    accepted, token, path = verify(draft, target.logits(final), plan.sampling, rows.noise[:, plan.size :])
    if path is not None:
        nodes = nodes.gather(1, path)
        features, final = features.take_along_dim(path[..., None], 1), final.take_along_dim(path[..., None], 1)
    emitted = nodes.roll(-1, 1).scatter(1, accepted[:, None], token[:, None])
    count = rows.live.long() if plan.probe else (accepted + 1) * rows.live
    attend.commit(count, path)
    rows.root.copy_(emitted[:, 0] if plan.probe else token)
    if drafter is not None:
        drafter.observe(rows.drafter, emitted, features, count)
    drafted = torch.full_like(accepted, plan.size) if draft.valid is None else draft.valid.sum(1)
    summary = torch.cat([drafted[:, None], accepted[:, None], emitted], 1)
    return Outcome(summary, torch.cat([features, final], -1) if plan.keep_states else None)
