"""Choose each prompt's first token from its last final state, which may have come from the prefix cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from specdec.engine.constrained import constrained
from specdec.engine.rows import InputBatch, map_state
from specdec.engine.running import RunningRequest
from specdec.ops.kv_cache import locate
from specdec.ops.penalties import Preceding, masked
from specdec.ops.sampling import SamplingWork
from specdec.ops.verify import Draft
from specdec.target.model import FINAL, Target


def first_tokens(target: Target, buffers: InputBatch, answering: Sequence[RunningRequest]) -> Tensor:
    batch, requests = buffers.all.batch, [each.request for each in answering]
    rows, ends = buffers.indices([(each.row, each.length) for each in answering]).T
    sampling, adjustments = map_state((buffers.all.sampling, buffers.all.adjustments), lambda own: own[rows])
    logits = target.logits(batch.history.features[FINAL][locate(batch.cache.table, ends - 1, rows)][:, None])
    empty = Draft(rows[:, None][:, :0])
    if any(each.matcher for each in requests) and (allowed := constrained(empty, requests, 0).allowed) is not None:
        logits = masked(logits, allowed)
    if any(each.settings.adjustments.active for each in requests):
        slots = torch.arange(max(each.length for each in answering), device=rows.device)
        before = Preceding.of_draft(batch.history.tokens[rows], ends - 1, slots, empty.tokens, empty.tree_mask())
        logits = adjustments.apply(logits, before)
    sampling = sampling._replace(work=SamplingWork.of([each.settings.sampling for each in requests]))
    tokens = sampling.choose(logits, batch.uniforms[rows, ends][:, None])[:, 0]
    batch.history.tokens[rows, ends] = tokens
    return tokens
