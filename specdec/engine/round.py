"""The two halves of a round, as fixed-shape tensor programs with no host read. Shapes: B rows, N draft tokens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from specdec.drafters.interface import DraftContext, Drafter, DraftParams, History
from specdec.ops.attention import CachedAttention
from specdec.ops.indexing import take
from specdec.ops.kv_cache import KVCache
from specdec.ops.sampling import Sampling
from specdec.ops.verify import Draft, verify
from specdec.target.model import Target


class Plan(NamedTuple):
    """What a compiled verification is specialised on."""

    sampling: Sampling
    taps: tuple[int, ...]
    keep_states: bool
    probe: bool


class Rows(NamedTuple):
    """Everything that a round reads and changes. The first axis of every tensor is the row."""

    cache: KVCache
    history: History
    """Its token at the cache's length is the root: the newest, which the target has yet to read."""
    live: Tensor
    """[B]: an idle row computes, but does not advance."""
    uniforms: Tensor
    """[B, capacity]: the uniform number that chooses the token at each position. So drafts that are not themselves
    drawn leave a sampled answer just as plain decoding gives it."""
    noise: Tensor
    """[B, 2, N + 1 or more]: fresh uniform numbers, to draw drafts with and to judge those by."""
    drafters: dict[int, Any]
    """Their states."""


class Outcome(NamedTuple):
    summary: Tensor
    """[B, N + 3]: tokens drafted, tokens accepted, then the emitted tokens. One tensor, for one transfer."""
    states: Tensor | None
    """[B, N + 1, (taps + 1) * H]: features and final states at the position before each emitted token, if kept."""


def run_drafter(drafter: Drafter[Any], state: Any, rows: Rows, slots: Tensor, params: DraftParams) -> Draft:
    return drafter.propose(state, DraftContext(rows.cache, rows.history, rows.live, slots, rows.noise[:, 0]), params)


def run_target(target: Target, draft: Draft, rows: Rows, slots: Tensor, plan: Plan) -> Outcome:
    start, size = rows.cache.length[:, None], draft.tokens.shape[1]
    nodes = torch.cat([rows.history.tokens.gather(1, start), draft.tokens], 1)
    attend = CachedAttention(rows.cache, slots, draft.tree_mask())
    features, final = target(nodes, attend.positions, attend, plan.taps)
    noise = rows.uniforms.gather(1, attend.positions + 1) if draft.probs is None else rows.noise[:, 1, : size + 1]
    accepted, token, path = verify(draft, target.logits(final), plan.sampling, noise)
    if path is not None:
        nodes = nodes.gather(1, path)
        features, final = take(features, path), take(final, path)
    emitted = nodes.roll(-1, 1).scatter(1, accepted[:, None], token[:, None])
    at = start + torch.arange(size + 1, device=slots.device)
    rows.history.tokens.scatter_(1, at + 1, emitted)
    own = torch.arange(len(at), device=slots.device)[:, None]
    for index, store in enumerate(rows.history.features.values()):
        # Not `scatter_`, which on a CPU copies a whole half-precision store to float32 and back.
        store[own, at] = features.narrow(-1, index * final.shape[-1], final.shape[-1])
    attend.commit(rows.live.long() if plan.probe else (accepted + 1) * rows.live, path)
    drafted = torch.full_like(accepted, size) if draft.valid is None else draft.valid.sum(1)
    summary = torch.cat([drafted[:, None], accepted[:, None], emitted], 1)
    return Outcome(summary, torch.cat([features, final], -1) if plan.keep_states else None)
