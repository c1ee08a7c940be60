"""The two halves of a round, as fixed-shape tensor programs with no host read. Shapes: B rows, N draft tokens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from specdec.drafters.interface import DraftContext, Drafter, DraftParams, History, store_features
from specdec.ops.indexing import take
from specdec.ops.kv_cache import KVCache
from specdec.ops.penalties import BatchPenalties, Preceding, masked
from specdec.ops.sampling import BatchSampling
from specdec.ops.sparse_attention import attention_for
from specdec.ops.verify import Draft, verify
from specdec.target.model import Target


class BatchState(NamedTuple):
    """What a round reads and changes, apart from the drafter's own state."""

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


def run_drafter(drafter: Drafter[Any], state: Any, batch: BatchState, slots: Tensor, params: DraftParams) -> Draft:
    context = DraftContext(batch.cache, batch.history, batch.live, slots, batch.noise[:, 0])
    return drafter.propose(state, context, params)


def run_target(
    target: Target,
    draft: Draft,
    batch: BatchState,
    slots: Tensor,
    sampling: BatchSampling,
    adjustments: BatchPenalties | None,
    probe: bool,
    as_block: bool,
    sparse: int,
) -> Tensor:
    """Read the root and the draft, verify, and commit. A `probe` commits one token, however many passed.

    Returns [B, N + 3], for a single transfer to the host: the number of tokens drafted, the number accepted, and
    then the accepted tokens followed by the bonus token.
    """
    history, start, size = batch.history, batch.cache.length[:, None], draft.tokens.shape[1]
    nodes = torch.cat([history.tokens.gather(1, start), draft.tokens], 1)
    attend = attention_for(batch.cache, slots, tree_mask := draft.tree_mask(), None, sparse)
    features, final = target(nodes, attend.rope_positions, attend, tuple(history.features))
    noise = batch.uniforms.gather(1, attend.positions + 1) if draft.probs is None else batch.noise[:, 1, : size + 1]
    logits = target.logits(final) if draft.allowed is None else masked(target.logits(final), draft.allowed)
    if adjustments is not None:
        before = Preceding.of_draft(history.tokens, batch.cache.length, slots, draft.tokens, tree_mask)
        logits = adjustments.apply(logits, before)
    accepted, bonus, path = verify(draft, logits, sampling, noise, as_block)
    if path is not None:
        nodes, features = nodes.gather(1, path), take(features, path)
    emitted = nodes.roll(-1, 1).scatter(1, accepted[:, None], bonus[:, None])
    history.tokens.scatter_(1, start + torch.arange(1, size + 2, device=slots.device), emitted)
    store_features(history.features, attend.written, features)
    attend.commit(batch.live.long() if probe else (accepted + 1) * batch.live, path)
    drafted = torch.full_like(accepted, size) if draft.valid is None else draft.valid.sum(1)
    return torch.cat([drafted[:, None], accepted[:, None], emitted], 1)
