"""The device side of the engine: it owns the buffers and the CUDA graphs, and runs prefills and rounds on them."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specdec.drafters.ahead import AheadDrafter
from specdec.drafters.interface import Drafter, DraftParams, store_features
from specdec.engine.constrained import constrained
from specdec.engine.round import run_drafter, run_target
from specdec.engine.rows import RoundShape, Rows, RowTensors, map_state
from specdec.engine.running import RunningRequest
from specdec.engine.scheduler import Prefill
from specdec.engine.storage import BlockStorage
from specdec.ops.adjustments import BatchAdjustments, Preceding, masked
from specdec.ops.attention import varying_shapes
from specdec.ops.cuda_graphs import GraphRunner
from specdec.ops.kv_cache import BLOCK_SIZE, KVCache, locate
from specdec.ops.packed_attention import PackedAttention, Segment
from specdec.ops.sampling import EVERY_TOKEN, Sampling, SamplingWork
from specdec.ops.verify import Draft
from specdec.support.compiling import varying
from specdec.support.hardware import send
from specdec.target.model import FINAL, Target

FINE_BUCKETS_FROM = 32
"""From this many rows on, padding costs real time, so there is also a bucket halfway between two powers of two."""


def bucket(rows: int) -> int:
    """The number of rows that a graph is captured for. A single row would compile apart, so the least is 2."""
    power = 1 << (max(rows, 2) - 1).bit_length()
    return power * 3 // 4 if power > FINE_BUCKETS_FROM and rows <= power * 3 // 4 else power


class ModelRunner:
    """Runs rounds eagerly, on exactly the rows in use. Call `set_up` and then `place` before anything else."""

    rows: Rows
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
        self.rows = Rows(self.target, self.drafters, self.storage, shape, rows, length)

    def place(self, running: Sequence[RunningRequest], chunked: RunningRequest | None, blocks: int) -> None:
        """Follow the scheduler, whose pool has this many `blocks`."""
        if blocks > self.storage.blocks:
            self._drop_graphs()
            self.storage.grow(blocks)
        self.running = running
        self.rows.place(dict(enumerate(running)) | ({} if chunked is None else {self.rows.size: chunked}))

    def summarise(self) -> None:
        """Before a round with sparse attention: give the blocks that have become whole their summaries."""
        blocks = []
        for each in self.running:
            whole = reversed(each.blocks[: each.length // BLOCK_SIZE])
            for block in takewhile(lambda block: not block.summarised, whole):
                block.summarised = True
                blocks.append(block.id)
        if blocks:
            self.rows.all.batch.cache.summarise(self.rows.indices(blocks))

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
        rows, ends, live = indices([(each.row, end, end == each.prefill_length) for each, end in prefill.chunks]).T
        batch.cache.length[rows], batch.live[rows] = ends, live.bool()
        if batch.cache.shift is not None and (vision := self.target.vision):
            batch.cache.shift[rows] = indices([vision.shift(each.request.images) for each, _ in prefill.chunks])
        for each, end in prefill.chunks:
            each.length = end
        answering = [each for each, end in prefill.chunks if end == each.prefill_length]
        answering = [each for each in answering if not each.request.answer.token_ids]
        first = self._first_tokens(answering) if answering else ends[:0]
        for part in self.drafters:
            self._catch_up(part, [each for each, _ in prefill.chunks])
        return list(zip(answering, first.tolist(), strict=True))

    def _first_tokens(self, answering: Sequence[RunningRequest]) -> Tensor:
        """Choose each prompt's first token from its last final state, which may have come from the prefix cache."""
        batch, requests = self.rows.all.batch, [each.request for each in answering]
        rows, ends = self.rows.indices([(each.row, each.length) for each in answering]).T
        sampling, adjustments = map_state((self.rows.all.sampling, self.rows.all.adjustments), lambda own: own[rows])
        logits = self.target.logits(batch.history.features[FINAL][locate(batch.cache.table, ends - 1, rows)][:, None])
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

    def _adjustments(self, rows: RowTensors) -> BatchAdjustments | None:
        """None if no running request has any, so that they cost the other batches nothing."""
        return rows.adjustments if any(each.request.settings.adjustments.active for each in self.running) else None

    def _row_count(self) -> int:
        return len(self.running)

    def _slots(self, scratch: int) -> Tensor:
        return torch.arange(max(each.length for each in self.running) + scratch, device=self.target.device)

    def _drop_graphs(self) -> None:
        """An eager runner has none."""


class GraphModelRunner(ModelRunner):
    """Runs rounds as CUDA graphs, one for each bucket of rows and each form of draft.

    A graph has temperature, top-k and top-p, so none of these needs another. Min-p, adjustments and grammars are
    rarer, and are only in the graphs of batches that use them. With `greedy_graphs`, batches that are all greedy get
    graphs without the sampler, which are a little faster.
    """

    def __init__(
        self,
        target: Target,
        drafters: Mapping[int, Drafter[Any]],
        storage: BlockStorage,
        sparse: int,
        greedy_graphs: bool,
    ) -> None:
        super().__init__(target, drafters, storage, sparse)
        self._greedy_graphs = greedy_graphs
        # Fused layers have kernels of their own. Stock ones are made of small operators, which the compiler fuses.
        self.drafting = GraphRunner(run_drafter, target.device, compile=not target.fused)
        self.verifying = GraphRunner(run_target, target.device, compile=not target.fused)
        self._inputs: dict[tuple[Any, ...], Draft] = {}

    @property
    def captures(self) -> int:
        return self.drafting.captures + self.verifying.captures

    def set_up(self, shape: RoundShape, rows: int, length: int, probe: bool) -> None:
        super().set_up(shape, rows, length, probe)
        self._all_slots = varying(torch.arange(self.rows.capacity, device=self.target.device), 0)

    def verify(self, draft: Draft) -> Tensor:
        form = tuple(part if part is None else part.shape for part in draft)
        if form not in self._inputs:
            self._inputs[form] = Draft._make(x if x is None else varying(x.new_empty(x.shape), 0) for x in draft)
        for buffer, part in zip(self._inputs[form], draft, strict=True):
            if buffer is not None and part is not None:
                buffer.copy_(part)
        rows = self._round_rows()
        settings = rows.sampling, self._adjustments(rows), self._probe, self.shape.as_block, self.sparse
        key = form, rows.sampling.work, settings[1] is None
        return self.verifying(key, self.target, self._inputs[form], rows.batch, self._all_slots, *settings)

    def sampling_work(self, samplings: Sequence[Sampling]) -> SamplingWork:
        if self._greedy_graphs and all(each.greedy for each in samplings):
            return SamplingWork.of([Sampling()])
        return SamplingWork(True, True, True, EVERY_TOKEN, self.target.backend, SamplingWork.of(samplings).some_min_p)

    def _run_drafter(self, part: int, rows: RowTensors, params: DraftParams) -> Draft:
        if isinstance(self.drafters[part], AheadDrafter):  # Its work is on another device, and in no graph.
            return super()._run_drafter(part, rows, params)
        params = params._replace(backlog=self.shape.params[part].size + 1, go_on=None)
        key = part, self._row_count(), params.size, rows.sampling.work
        return self.drafting(key, self.drafters[part], rows.drafters[part], rows.batch, self._all_slots, params)

    def _row_count(self) -> int:
        return min(bucket(len(self.running)), self.rows.size)

    def _drop_graphs(self) -> None:
        self.drafting.clear()
        self.verifying.clear()
        self._inputs.clear()


def _row(running: RunningRequest) -> int:
    assert running.row is not None
    return running.row
