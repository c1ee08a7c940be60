"""The GPU model runner, which replays drafting and verification as CUDA graphs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from specdec.drafters.hooks import hooks_of
from specdec.drafters.interface import Drafter, DraftParams
from specdec.engine.input_batch import RoundShape, RowTensors
from specdec.engine.round import run_drafter, run_target
from specdec.engine.runner import ModelRunner
from specdec.engine.storage import BlockStorage
from specdec.ops.cuda_graphs import GraphRunner
from specdec.ops.sampling import Sampling, SamplingWork
from specdec.ops.sparse_attention import BlockSelector
from specdec.ops.verify import Draft
from specdec.support.compiling import mark_dynamic
from specdec.target.model import Target

FINE_BUCKETS_FROM = 32
"""Above this many rows padding costs real time, so buckets also lie between powers of two."""


def padded_batch_size(num_rows: int) -> int:
    """Round a batch size up to the next one that a CUDA graph is captured for.

    The smallest is 2, because torch would compile a batch of one separately.
    """
    power = 1 << (max(num_rows, 2) - 1).bit_length()
    halfway = power * 3 // 4
    return halfway if power > FINE_BUCKETS_FROM and num_rows <= halfway else power


class GraphModelRunner(ModelRunner):
    """Runs rounds as CUDA graphs, one for each padded batch size and each shape of draft.

    Every graph includes temperature, top-k and top-p, so none of these needs another. Min-p,
    penalties and grammars are rarer, and are only in the graphs of batches that use them. With
    `greedy_graphs`, all-greedy batches get graphs without the sampler, which are a little faster.
    """

    def __init__(
        self,
        target: Target,
        drafters: Mapping[int, Drafter[Any]],
        storage: BlockStorage,
        block_selector: BlockSelector | None,
        greedy_graphs: bool,
    ) -> None:
        super().__init__(target, drafters, storage, block_selector)
        self._greedy_graphs = greedy_graphs
        # Fused layers have kernels of their own. Hugging Face layers consist of small operators,
        # which the compiler fuses.
        self.draft_graphs = GraphRunner(run_drafter, target.device, compile=not target.fused)
        self.verify_graphs = GraphRunner(run_target, target.device, compile=not target.fused)
        self._draft_buffers: dict[tuple[Any, ...], Draft] = {}

    @property
    def captures(self) -> int:
        """The number of CUDA graphs captured so far."""
        return self.draft_graphs.captures + self.verify_graphs.captures

    def set_up(self, shape: RoundShape, num_rows: int, length: int, probe: bool) -> None:
        """Allocate a new, idle input batch, and the slot indices that all graphs share."""
        super().set_up(shape, num_rows, length, probe)
        self._all_slots = mark_dynamic(
            torch.arange(self.rows.capacity, device=self.target.device), 0
        )

    def verify(self, draft: Draft) -> Tensor:
        """Copy the draft into static buffers, replay `run_target`, and return its result."""
        shapes = tuple(None if tensor is None else tensor.shape for tensor in draft)
        if shapes not in self._draft_buffers:
            self._draft_buffers[shapes] = Draft._make(
                None if tensor is None else mark_dynamic(tensor.new_empty(tensor.shape), 0)
                for tensor in draft
            )
        buffers = self._draft_buffers[shapes]
        for buffer, tensor in zip(buffers, draft, strict=True):
            if buffer is not None and tensor is not None:
                buffer.copy_(tensor)
        tensors = self._round_tensors()
        penalties = self._active_penalties(tensors)
        return self.verify_graphs(
            (shapes, tensors.sampling.work, penalties is None),
            self.target,
            buffers,
            tensors.batch,
            self._all_slots,
            tensors.sampling,
            penalties,
            self._probe,
            self.shape.as_block,
        )

    def sampling_work(self, samplings: Sequence[Sampling]) -> SamplingWork:
        """Return the sampler stages for a graph: all the common ones, or only the greedy one."""
        if self._greedy_graphs and all(sampling.greedy for sampling in samplings):
            return SamplingWork.of([Sampling()])
        return SamplingWork.for_graph(samplings, self.target.backend)

    def _run_drafter(self, index: int, tensors: RowTensors, params: DraftParams) -> Draft:
        """Replay the drafter's CUDA graph, or run the drafter eagerly if it cannot be captured."""
        drafter = self.drafters[index]
        if not hooks_of(drafter).capturable:
            return super()._run_drafter(index, tensors, params)
        params = params._replace(backlog=self.shape.params[index].size + 1, should_continue=None)
        key = (index, self._batch_size(), params.size, tensors.sampling.work)
        state = tensors.drafter_states[index]
        return self.draft_graphs(key, drafter, state, tensors.batch, self._all_slots, params)

    def _batch_size(self) -> int:
        """Return the number of rows that a round computes, padded to a captured batch size."""
        return min(padded_batch_size(len(self.running)), self.rows.size)

    def _drop_graphs(self) -> None:
        """Discard all CUDA graphs and their input buffers, before the tensors they use change."""
        self.draft_graphs.clear()
        self.verify_graphs.clear()
        self._draft_buffers.clear()
