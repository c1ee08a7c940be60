"""The device side of the engine: it owns the buffers, and runs prefills and rounds on them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specdec.drafters.interface import Drafter, DraftParams, store_features
from specdec.engine.first_token import first_tokens
from specdec.engine.round import run_drafter, run_target
from specdec.engine.rows import InputBatch, RoundShape, RowTensors, map_state
from specdec.engine.running import RunningRequest
from specdec.engine.scheduler import Prefill
from specdec.engine.storage import BlockStorage
from specdec.ops.attention import varying_shapes
from specdec.ops.kv_cache import KVCache
from specdec.ops.packed_attention import PackedAttention, Segment
from specdec.ops.penalties import BatchPenalties
from specdec.ops.sampling import Sampling, SamplingWork
from specdec.ops.verify import Draft
from specdec.support.hardware import send
from specdec.target.model import Target


class ModelRunner:
    """Runs rounds eagerly, on exactly the rows in use. Call `set_up` and then `place` before anything else."""

    rows: InputBatch
    shape: RoundShape

    def __init__(
        self, target: Target, drafters: Mapping[int, Drafter[Any]], storage: BlockStorage, sparse: int = 0
    ) -> None:
        """With `sparse`, verification attends to only so many tokens of the context."""
        self.target, self.drafters, self.storage, self.sparse = target, drafters, storage, sparse
        self.running: Sequence[RunningRequest] = ()
        self._probe = False

    @property
    def captures(self) -> int:
        return 0

    def set_up(self, shape: RoundShape, rows: int, length: int, probe: bool) -> None:
        """Build the rows anew, and idle. The blocks keep their contents."""
        self._drop_graphs()
        vars(self).pop("rows", None)  # Free the old buffers before allocating the new ones.
        self.shape, self._probe = shape, probe
        self.rows = InputBatch(self.target, self.drafters, self.storage, shape, rows, length)

    def place(self, running: Sequence[RunningRequest], chunked: RunningRequest | None, blocks: int) -> None:
        """Follow the scheduler, whose pool has this many `blocks`."""
        if blocks > self.storage.blocks:
            self._drop_graphs()
            self.storage.grow(blocks)
        self.running = running
        self.rows.place(dict(enumerate(running)) | ({} if chunked is None else {self.rows.size: chunked}))

    def idle_at(self, length: int) -> None:
        """Give the placed rows a length without reading anything. Rounds then cost what they would at it."""
        rows = self.rows.first(len(self.running))
        map_state(rows, lambda tensor: tensor, lambda cache: cache.length.fill_(length))

    def prefill(self, prefill: Prefill) -> list[tuple[RunningRequest, int]]:
        """Have the target and the drafters read the chunks. Returns the first token of each prompt that is complete."""
        batch, indices = self.rows.all.batch, self.rows.indices
        self.storage.copy(prefill.copies)
        segments = [Segment(end - each.length, _row(each), each.length) for each, end in prefill.chunks]
        if unread := [segment for segment in segments if segment.length]:
            attend = PackedAttention(unread, self.target.device, batch.cache)
            tokens = [token for each, end in prefill.chunks for token in each.tokens()[each.length : end]]
            images = [each.request.images for each, end in prefill.chunks if end > each.length]
            features, _ = self.target.prefill(indices([tokens]), attend, self.storage.taps, images)
            assert attend.slots is not None
            store_features(self.storage.features, attend.slots, features[0])
        self.rows.advance(prefill.chunks)
        answering = [each for each, end in prefill.chunks if end == each.prefill_length]
        answering = [each for each in answering if not each.request.answer.token_ids]
        first = first_tokens(self.target, self.rows, answering) if answering else torch.empty(0)
        for part in self.drafters:
            self._catch_up(part, [each for each, _ in prefill.chunks])
        return list(zip(answering, first.tolist(), strict=True))

    def _catch_up(self, part: int, behind: Sequence[RunningRequest]) -> None:
        """Have a drafter read all but the last position. `propose` reads that one, and drafts in the same pass."""
        state = self.rows.all.drafters[part]
        # Only a state that lies wholly in the blocks comes back from the prefix cache.
        cached = isinstance(state, KVCache) and not state.recurrent
        segments = []
        for each in behind:
            known = each.drafted.get(part, each.cached_drafts if cached else 0)
            segments.append(Segment(each.length - 1 - known, _row(each), known))
            each.drafted[part] = each.length - 1
        self.drafters[part].read(state, self.rows.all.batch.history, segments)

    def draft(self, part: int, params: DraftParams) -> Draft:
        """Draft for the running requests. A drafter that has sat out too many rounds to read in one catches up."""
        most = self.shape.params[part].size + 1
        if behind := [each for each in self.running if each.length - each.drafted[part] > most]:
            self._catch_up(part, behind)
        backlog = max(each.length - each.drafted[part] for each in self.running)
        for each in self.running:
            each.drafted[part] = each.length
        return self.propose(part, params._replace(backlog=backlog))

    def propose(self, part: int, params: DraftParams) -> Draft:
        """Run the drafter's half of a round, with fresh noise from each request's own generator."""
        rows = self._round_rows()
        noise = np.stack([each.request.noise.random(rows.batch.noise.shape[1:], np.float32) for each in self.running])
        rows.batch.noise[: len(noise)] = send(torch.from_numpy(noise), self.target.device)
        params = params._replace(sampling=rows.sampling, draw=params.draw and not rows.sampling.greedy)
        return self._run_drafter(part, rows, params)

    def as_draft(self, chains: Sequence[Sequence[int]], size: int) -> Draft:
        """A draft of the chains that the host wrote for the first rows, each cut or padded to `size`."""
        rows = self._row_count()
        if not size:
            return Draft(torch.empty(rows, 0, dtype=torch.long, device=self.target.device))
        padded = [[*chain, *[-1] * size][:size] for chain in (*chains, *[()] * (rows - len(chains)))]
        tokens = self.rows.indices(padded)
        return Draft(tokens.clamp(min=0), valid=tokens >= 0)

    def verify(self, draft: Draft) -> Tensor:
        """Run the target's half of a round, and return what `run_target` does."""
        rows, slots = self._round_rows(), self._slots(draft.tokens.shape[1] + 1)
        settings = rows.sampling, self._adjustments(rows), self._probe, self.shape.as_block, self.sparse
        with varying_shapes(self.target.device):
            return run_target(self.target, draft, rows.batch, slots, *settings)

    def sampling_work(self, samplings: Sequence[Sampling]) -> SamplingWork:
        return SamplingWork.of(samplings, self.target.backend)

    def _run_drafter(self, part: int, rows: RowTensors, params: DraftParams) -> Draft:
        slots = self._slots(self.shape.scratch)
        with varying_shapes(self.target.device):
            return run_drafter(self.drafters[part], rows.drafters[part], rows.batch, slots, params)

    def _round_rows(self) -> RowTensors:
        rows = self.rows.first(self._row_count())
        work = self.sampling_work([each.request.settings.sampling for each in self.running])
        return rows._replace(sampling=rows.sampling._replace(work=work))

    def _adjustments(self, rows: RowTensors) -> BatchPenalties | None:
        """None if no running request has any, so that they cost the other batches nothing."""
        return rows.adjustments if any(each.request.settings.adjustments.active for each in self.running) else None

    def _row_count(self) -> int:
        return len(self.running)

    def _slots(self, scratch: int) -> Tensor:
        return torch.arange(max(each.length for each in self.running) + scratch, device=self.target.device)

    def _drop_graphs(self) -> None:
        """An eager runner has none."""


def _row(running: RunningRequest) -> int:
    assert running.row is not None
    return running.row
