"""The two halves of a round, drafting and verification, as fixed-shape code with no host read.

Shapes: B rows, N draft tokens.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from specdec.drafters.interface import (
    DraftContext,
    Drafter,
    DraftParams,
    History,
    store_hidden_states,
)
from specdec.ops.indexing import take
from specdec.ops.kv_cache import KVCache
from specdec.ops.penalties import BatchPenalties, PrecedingTokens, apply_token_bitmask
from specdec.ops.sampling import BatchSampling
from specdec.ops.sparse_attention import BlockSelector, decode_attention
from specdec.ops.verify import Draft, verify
from specdec.target.model import Target


class BatchState(NamedTuple):
    """The device state that a round reads and updates, apart from the drafter's own."""

    cache: KVCache
    history: History
    """Its token at the cache's length is the root: the newest, which the target has yet to run."""
    live: Tensor
    """[B]: False for an idle row, which is computed but does not advance."""
    uniforms: Tensor
    """[B, capacity]: the uniform number that samples the token at each position. With these, drafts
    that are not themselves sampled leave the output just as plain decoding would sample it."""
    noise: Tensor
    """[B, 2, N + 1 or more]: fresh uniform numbers, to sample drafts and to verify them."""
    block_selector: BlockSelector | None
    """Set if the engine uses sparse attention. Its budget is that of verification."""


def run_drafter(
    drafter: Drafter[Any], state: Any, batch: BatchState, slots: Tensor, params: DraftParams
) -> Draft:
    """Have the drafter propose a draft for every row of the batch."""
    context = DraftContext(
        batch.cache, batch.history, batch.live, slots, batch.noise[:, 0], batch.block_selector
    )
    return drafter.propose(state, context, params)


def run_target(
    target: Target,
    draft: Draft,
    batch: BatchState,
    slots: Tensor,
    sampling: BatchSampling,
    penalties: BatchPenalties | None,
    probe: bool,
    as_block: bool,
) -> Tensor:
    """Run the target on the root and the draft, verify the draft, and commit the accepted tokens.

    With `probe`, only one token is committed, however many were accepted. `as_block` selects block
    verification. Returns [B, N + 3], for a single transfer to the host: the number of tokens
    drafted, the number accepted, and then the accepted tokens followed by the bonus token.
    """
    history = batch.history
    root_position = batch.cache.length[:, None]
    draft_length = draft.tokens.shape[1]
    nodes = torch.cat([history.tokens.gather(1, root_position), draft.tokens], 1)
    tree_mask = draft.tree_mask()
    attend = decode_attention(batch.cache, slots, tree_mask, None, batch.block_selector)
    aux_states, final = target(nodes, attend.rope_positions, attend, tuple(history.features))
    if draft.probs is None:
        noise = batch.uniforms.gather(1, attend.positions + 1)
    else:
        noise = batch.noise[:, 1, : draft_length + 1]
    logits = target.logits(final)
    if draft.allowed is not None:
        logits = apply_token_bitmask(logits, draft.allowed)
    if penalties is not None:
        preceding = PrecedingTokens.of_draft(
            history.tokens, batch.cache.length, slots, draft.tokens, tree_mask
        )
        logits = penalties.apply(logits, preceding)
    accepted, bonus, path = verify(draft, logits, sampling, noise, as_block)
    if path is not None:
        nodes = nodes.gather(1, path)
        aux_states = take(aux_states, path)
    emitted = nodes.roll(-1, 1).scatter(1, accepted[:, None], bonus[:, None])
    emitted_positions = root_position + torch.arange(1, draft_length + 2, device=slots.device)
    history.tokens.scatter_(1, emitted_positions, emitted)
    store_hidden_states(history.features, attend.written, aux_states)
    attend.commit(batch.live.long() if probe else (accepted + 1) * batch.live, path)
    drafted = torch.full_like(accepted, draft_length) if draft.valid is None else draft.valid.sum(1)
    return torch.cat([drafted[:, None], accepted[:, None], emitted], 1)
