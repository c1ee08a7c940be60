"""The runner on a GPU, where each half of a round is replayed as a CUDA graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from specdec.drafters.hooks import hooks_of
from specdec.drafters.interface import Drafter, DraftParams
from specdec.engine.round import run_drafter, run_target
from specdec.engine.rows import RoundShape, RowTensors
from specdec.engine.runner import ModelRunner
from specdec.engine.storage import BlockStorage
from specdec.ops.cuda_graphs import GraphRunner
from specdec.ops.sampling import EVERY_TOKEN, Sampling, SamplingWork
from specdec.ops.verify import Draft
from specdec.support.compiling import varying
from specdec.target.model import Target

FINE_BUCKETS_FROM = 32
"""From this many rows on, padding costs real time, so there is also a bucket halfway between two powers of two."""


def bucket(rows: int) -> int:
    """The number of rows that a graph is captured for. A single row would compile apart, so the least is 2."""
    power = 1 << (max(rows, 2) - 1).bit_length()
    return power * 3 // 4 if power > FINE_BUCKETS_FROM and rows <= power * 3 // 4 else power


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
        if not hooks_of(self.drafters[part]).capturable:  # Its work is on another device, and in no graph.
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
