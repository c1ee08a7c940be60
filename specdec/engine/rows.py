"""Each running request's state on the device, in preallocated rows that follow the scheduler's order."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from specdec.drafters.expansion import tree_width
from specdec.drafters.interface import Drafter, DraftParams, History
from specdec.engine.requests import DraftPlan
from specdec.engine.round import BatchState
from specdec.engine.running import RunningRequest
from specdec.engine.storage import BlockStorage
from specdec.ops.kv_cache import BLOCK_SIZE, NULL_BLOCK, KVCache, blocks_for
from specdec.ops.packed_attention import Segment, rows_and_positions
from specdec.ops.penalties import BatchPenalties, Penalties
from specdec.ops.sampling import BatchSampling, Sampling
from specdec.support.compiling import varying
from specdec.support.hardware import send
from specdec.target.model import Target


class RoundShape(NamedTuple):
    """The largest round that a plan can ask for."""

    widest: int
    """The most tokens in a draft."""
    params: dict[int, DraftParams]
    """The largest draft of each drafter on the device."""
    scratch: int
    """The most slots past a row's length that a round writes."""
    as_block: bool
    """Whether a drawn chain is verified as a block."""

    @classmethod
    def of(cls, plan: DraftPlan, drafters: Mapping[int, Drafter[Any]], longest: int, mixed: bool) -> "RoundShape":
        """`longest` is the longest chain of any part, and `mixed` says whether there are several parts."""
        rated, greedy = plan.draft_tokens is None or mixed or plan.p_min > 0, BatchSampling.of([Sampling()])
        params = {
            part: DraftParams(plan.draft_tokens or drafter.longest, greedy, plan.draws, plan.tree_nodes, rated)
            for part, drafter in drafters.items()
        }
        widest = max(longest, plan.tree_nodes or 0)
        # A drafter reads its backlog, and then stores a tree, or a block that may be longer than the draft.
        stored = [max(own.size * tree_width(own.nodes), drafters[part].longest) + 1 for part, own in params.items()]
        return cls(widest, params, 1 + widest + max(stored, default=0), plan.as_block)


class RowTensors(NamedTuple):
    batch: BatchState
    sampling: BatchSampling
    adjustments: BatchPenalties
    drafters: dict[int, Any]
    """The state of each drafter on the device."""


def map_state(state: Any, on_tensor: Callable[[Tensor], Any], on_cache: Callable[[KVCache], Any] | None = None) -> Any:
    """Rebuild nested tuples, lists and dictionaries, with `on_tensor` applied to each tensor that has a row axis."""
    if isinstance(state, Tensor):
        return on_tensor(state)
    if isinstance(state, KVCache):
        by_row = {name: getattr(state, name) for name in ("recurrent", "length", "table", "shift")}
        state = state._replace(**map_state(by_row, on_tensor))
        return on_cache(state) if on_cache else state
    if isinstance(state, History):
        return History(on_tensor(state.tokens), state.features, on_tensor(state.table))
    if isinstance(state, dict):
        return {key: map_state(part, on_tensor, on_cache) for key, part in state.items()}
    if isinstance(state, tuple | list):
        parts = [map_state(part, on_tensor, on_cache) for part in state]
        return type(state)(*parts) if hasattr(state, "_fields") else type(state)(parts)
    return state


class InputBatch:
    """Room for `size` requests of `length` tokens, and one spare row for a chunked prefill, which no round touches."""

    def __init__(
        self,
        target: Target,
        drafters: Mapping[int, Drafter[Any]],
        storage: BlockStorage,
        shape: RoundShape,
        size: int,
        length: int,
    ) -> None:
        self.size, self.length, self._target = size, length, target
        rows, width, device = size + 1, blocks_for(length + shape.scratch), target.device
        self.capacity = capacity = width * BLOCK_SIZE
        table = torch.zeros(rows, width, dtype=torch.long, device=device)
        batch = BatchState(
            storage.attach("target", target.new_cache(rows, 0), table)._replace(summaries=storage.summaries),
            History(table.new_zeros(rows, capacity), storage.features, table),
            live=torch.zeros(rows, dtype=torch.bool, device=device),
            uniforms=torch.zeros(rows, capacity, device=device),
            noise=torch.zeros(rows, 2, shape.widest + 1, device=device),
        )
        numbers = count()
        states = map_state(
            {part: drafters[part].new_state(rows, capacity, params) for part, params in shape.params.items()},
            lambda tensor: tensor,
            lambda cache: storage.attach(next(numbers), cache, table),
        )
        settings = BatchSampling.of([Sampling()] * rows), BatchPenalties.of([Penalties()] * rows, [0] * rows)
        sampling, adjustments = map_state(settings, lambda tensor: send(tensor, device))
        self.all = RowTensors(batch, sampling, adjustments, states)
        self._tensors: dict[int, Tensor] = {}
        map_state(self.all, lambda tensor: self._tensors.setdefault(id(tensor), tensor))
        self._views: dict[int, RowTensors] = {}
        self._placed: dict[int, RunningRequest] = {}

    def first(self, rows: int) -> RowTensors:
        """Views of the first `rows`, marked so that one compilation serves any number of rows of any capacity."""
        if rows not in self._views:
            # Detached, or a compiled round would depend on the shape of the tensor that each is a view of.
            views = {key: varying(tensor[:rows].detach(), 0) for key, tensor in self._tensors.items()}
            own = self._views[rows] = map_state(self.all, lambda tensor: views[id(tensor)])
            for tensor in (own.batch.history.tokens, own.batch.uniforms, own.batch.cache.table):
                varying(tensor, 1)
        return self._views[rows]

    def place(self, placement: dict[int, RunningRequest]) -> None:
        """Bring the device up to date: each row holds the given request, with all its blocks, and the rest are idle."""
        if placement != self._placed:
            moves = [(each.row, row) for row, each in placement.items() if each.row not in (None, row)]
            new = {row: each for row, each in placement.items() if each.row is None}
            self._move(moves)
            self._clear([*(self._placed.keys() - placement.keys()), *new])
            self._load(new)
            self._placed = placement
        entries = []
        for row, each in placement.items():
            known, each.blocks_in_table, each.row = each.blocks_in_table, len(each.blocks), row
            entries += [(row, column, block.id) for column, block in enumerate(each.blocks[known:], known)]
        if entries:
            rows, columns, blocks = self.indices(entries).T
            self.all.batch.cache.table[rows, columns] = blocks

    def advance(self, chunks: Sequence[tuple[RunningRequest, int]]) -> None:
        """Each request has been read up to the given length. Those that have been read whole join the rounds."""
        batch = self.all.batch
        rows, ends, live = self.indices([(each.row, end, end == each.prefill_length) for each, end in chunks]).T
        batch.cache.length[rows], batch.live[rows] = ends, live.bool()
        if batch.cache.shift is not None and (vision := self._target.vision):
            batch.cache.shift[rows] = self.indices([vision.shift(each.request.images) for each, _ in chunks])
        for each, end in chunks:
            each.length = end

    def indices(self, numbers: Any) -> Tensor:
        """Whole numbers from the host, without waiting for the device."""
        return send(torch.tensor(numbers, dtype=torch.long), self._target.device)

    def _indices_by_device(self, numbers: Any) -> dict[torch.device, Tensor]:
        """A spread target's recurrent states lie on the devices of their layers, and a drafter's may be on the host."""
        devices = {tensor.device for tensor in self._tensors.values()}
        return {device: send(torch.tensor(numbers, dtype=torch.long), device) for device in devices}

    def _move(self, moves: list[Any]) -> None:
        if moves:
            indices = self._indices_by_device(moves)
            for tensor in self._tensors.values():
                sources, destinations = indices[tensor.device].T
                tensor[destinations] = tensor[sources]

    def _clear(self, rows: list[int]) -> None:
        """Idle the rows, by zeroing their scalars. Whatever a round then writes for them lands in the null block."""
        if rows:
            indices, table = self._indices_by_device(rows), self.all.batch.cache.table
            table.index_fill_(0, indices[table.device], NULL_BLOCK)
            for tensor in self._tensors.values():
                if tensor.ndim == 1:
                    tensor.index_fill_(0, indices[tensor.device], 0)

    def _load(self, new: dict[int, RunningRequest]) -> None:
        """Write the tokens, the sampling settings and the uniform numbers of requests that have just been admitted."""
        if not new:
            return
        batch, device, context = self.all.batch, self._target.device, self._target.context
        texts = [each.tokens() for each in new.values()]
        places = rows_and_positions([Segment(len(text), row) for row, text in zip(new, texts, strict=True)], device)
        batch.history.tokens[places] = self.indices([token for text in texts for token in text])
        sampled = {row: each.request for row, each in new.items() if not each.request.settings.sampling.greedy}
        if sampled:
            spans = [Segment(each.limit(context), row, len(each.prompt_ids)) for row, each in sampled.items()]
            uniforms = np.concatenate([each.uniforms(each.limit(context)) for each in sampled.values()])
            batch.uniforms[rows_and_positions(spans, device)] = send(torch.from_numpy(uniforms), device)
            given = BatchSampling.of([each.settings.sampling for each in sampled.values()])
            self._write(list(sampled), self.all.sampling, given)
        if adjusted := {row: each.request for row, each in new.items() if each.request.settings.adjustments.active}:
            own, lengths = zip(*((r.settings.adjustments, len(r.prompt_ids)) for r in adjusted.values()), strict=True)
            self._write(list(adjusted), self.all.adjustments, BatchPenalties.of(own, lengths))

    def _write(self, rows: list[int], buffers: tuple[Any, ...], values: tuple[Any, ...]) -> None:
        index = self.indices(rows)
        for buffer, given in zip(buffers, values, strict=True):
            if isinstance(buffer, Tensor):
                buffer[index] = send(given, self._target.device)
