"""Sample each request's first output token at the end of its prefill."""

from collections.abc import Sequence

import torch
from torch import Tensor

from specdec.engine.constrained import apply_grammars
from specdec.engine.input_batch import InputBatch, map_state
from specdec.engine.running import RunningRequest
from specdec.ops.kv_cache import locate
from specdec.ops.penalties import PrecedingTokens, apply_token_bitmask
from specdec.ops.sampling import SamplingWork
from specdec.ops.verify import Draft
from specdec.target.model import FINAL, Target


def sample_first_tokens(
    target: Target, input_batch: InputBatch, prefilled: Sequence[RunningRequest]
) -> Tensor:
    """Sample the first token of each prefilled request, write it to the history, and return them.

    The logits come from the last stored final hidden state, which may be from the prefix cache.
    """
    tensors = input_batch.tensors
    batch = tensors.batch
    history = batch.history
    requests = [running.request for running in prefilled]
    rows, lengths = input_batch.to_device(
        [(running.row, running.length) for running in prefilled]
    ).T
    sampling, penalties = map_state(
        (tensors.sampling, tensors.penalties), lambda tensor: tensor[rows]
    )
    last_slots = locate(batch.cache.block_table, lengths - 1, rows)
    logits = target.logits(history.features[FINAL][last_slots][:, None])
    no_draft = Draft(rows[:, None][:, :0])
    if any(request.matcher for request in requests):
        allowed = apply_grammars(no_draft, requests, 0).allowed
        assert allowed is not None
        logits = apply_token_bitmask(logits, allowed)
    if any(request.params.adjustments.active for request in requests):
        slots = torch.arange(max(running.length for running in prefilled), device=rows.device)
        preceding = PrecedingTokens.of_draft(
            history.tokens[rows], lengths - 1, slots, no_draft.tokens, no_draft.tree_mask()
        )
        logits = penalties.apply(logits, preceding)
    work = SamplingWork.of([request.params.sampling for request in requests])
    uniforms = batch.uniforms[rows, lengths][:, None]
    tokens = sampling._replace(work=work).choose(logits, uniforms)[:, 0]
    history.tokens[rows, lengths] = tokens
    return tokens
