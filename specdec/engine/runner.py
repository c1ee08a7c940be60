"""The device side of decoding: preallocated rows that requests enter, advance in and leave."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from specdec.drafters.expansion import tree_width
from specdec.drafters.interface import Drafter, DraftParams, History
from specdec.engine.round import Outcome, Plan, Rows, run_drafter, run_target
from specdec.ops.attention import PackedAttention, Segment, varying_shapes
from specdec.ops.backends import cpu as ragged
from specdec.ops.cuda_graphs import GraphRunner
from specdec.ops.kv_cache import KVCache, Layout, divided
from specdec.ops.verify import Draft
from specdec.support.compiling import varying
from specdec.target.model import FINAL, States, Target

SMALLEST_GRAPH_SPAN = 256
SPARE_SLOTS = 16
"""Past the longest span of a graph. A span that filled its row would be contiguous, and so compile again."""
PLAIN_SCRATCH = 2
"""The slots past a row's length that a round without a draft writes."""

Runners = tuple[GraphRunner[Draft], GraphRunner[Outcome]]
Lengths = Mapping[int, int]
"""For each row in use, how many positions the target has read."""


class Room(NamedTuple):
    """What a call needs of the buffers."""

    rows: int
    length: int
    widest: int
    """The most tokens in a draft."""
    asks: dict[int, DraftParams]
    """The largest request to each drafter on the device."""


def taps_of(drafters: Sequence[Drafter[Any]]) -> tuple[int, ...]:
    return tuple(sorted({tap for each in drafters for tap in each.taps}, key=lambda tap: (tap == FINAL, tap)))


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def capacity_for(slots: int, graphs: bool) -> int:
    return _round_up(slots, SMALLEST_GRAPH_SPAN) + SPARE_SLOTS if graphs else _round_up(slots, ragged.BLOCK)


def new_runners(device: torch.device) -> Runners:
    return GraphRunner(run_drafter, device), GraphRunner(run_target, device)


def _mark_sizes(rows: Rows) -> None:
    """One compilation then serves any number of rows, of any capacity."""
    for leaf in tree_leaves(rows):
        varying(leaf, 0)
    for leaf in (*tree_leaves(rows.history), rows.uniforms):
        varying(leaf, 1)
    for part in tree_leaves(rows, lambda part: isinstance(part, KVCache)):
        for store in part.stores() if isinstance(part, KVCache) else ():
            varying(store, 2)


def _layout(target: Target, rows: int, graphs: bool) -> Layout:
    if graphs or not target.tuned:
        return "plain"
    return "ragged" if target.device.type == "cpu" and rows >= ragged.FEWEST_ROWS else "joined"


class Batch:
    """With graphs, rounds run on a few bucketed shapes, each captured once. Without, on exactly what is in use.

    Batches that take turns may share their `runners`, and the `memory` of their cache, if their capacities differ.
    """

    def __init__(
        self,
        target: Target,
        drafters: Mapping[int, Drafter[Any]],
        room: Room,
        runners: Runners | None,
        memory: KVCache | None = None,
    ) -> None:
        self.target, self.drafters, self.room, self.runners = target, drafters, room, runners
        graphs = runners is not None
        self.layout = _layout(target, room.rows, graphs)
        # A drafter reads its backlog, then guesses a tree, or a block that may be longer than the draft.
        guesses = [
            max(params.size * tree_width(params.nodes), drafters[part].longest) for part, params in room.asks.items()
        ]
        self.scratch = room.widest + max(guesses, default=0) + PLAIN_SCRATCH
        rows, device = room.rows, target.device
        self.capacity = capacity_for(room.length + self.scratch, graphs)
        shape = rows, self.capacity
        cache = target.new_cache(*shape, self.layout) if memory is None else divided(memory, *shape, self.layout)
        taps = taps_of(list(drafters.values()))
        features = {tap: torch.zeros(*shape, target.info.width, dtype=target.dtype, device=device) for tap in taps}
        self._all = Rows(
            cache,
            History(cache.length.new_zeros(shape), features),
            live=torch.zeros_like(cache.length, dtype=torch.bool),
            uniforms=torch.zeros(shape, device=device),
            noise=torch.zeros(rows, 2, room.widest + 1, device=device),
            drafters={part: drafters[part].new_state(*shape, params) for part, params in room.asks.items()},
        )
        self._known = {part: [0] * rows for part in drafters}
        self._views: dict[int, Rows] = {}
        self._slots: dict[int, Tensor] = {}
        self._inputs: dict[tuple[Any, ...], Draft] = {}
        self._generator = torch.Generator(device)
        self._scalars = [leaf for leaf in tree_leaves(self._all) if leaf.ndim == 1]
        self._past = self._seed = 0
        self._prefix: list[Tensor] = []

    @property
    def graph_count(self) -> int:
        return sum(len(runner) for runner in self.runners) if self.runners else 0

    def holds(self, room: Room) -> bool:
        own, graphs = self.room, self.runners is not None
        alike = room[2:] == own[2:] and self.layout == _layout(self.target, room.rows, graphs)
        return alike and room.rows <= own.rows and capacity_for(room.length + self.scratch, graphs) <= self.capacity

    def start(self, prefix: Sequence[int], seed: int, plan: Plan) -> None:
        """Empty every row. All coming prompts begin with `prefix`, so it is read once and stays in each row."""
        self._generator.manual_seed(seed)
        self._seed, self._prefix = seed, []
        self.idle_at(len(prefix))
        if prefix:
            self._prefix = [state[0] for state in self._read([Segment(len(prefix))], prefix, plan)]
            for store in self._all.cache.stores():
                store[1:, :, : len(prefix)] = store[:1, :, : len(prefix)]

    def idle_at(self, length: int) -> None:
        """Idle every row. Rounds then change nothing, and cost what they would at this length."""
        self._past = length
        self.release(slice(None))

    def _read(self, segments: list[Segment], tokens: Sequence[int], plan: Plan) -> States:
        attend = PackedAttention(segments, self.target.device, self._all.cache)
        return self.target(self._all.cache.length.new_tensor([tokens]), attend.positions, attend, plan.taps)

    def admit(self, requests: dict[int, tuple[int, list[int]]], plan: Plan) -> tuple[list[int], list[Tensor | None]]:
        """Prefill a numbered prompt into each given row. Returns their first tokens and, if kept, their states."""
        past, (cache, history, live, uniforms, *_) = self._past, self._all
        prompts = {row: prompt for row, (_, prompt) in requests.items()}
        lengths = [len(prompt) - past for prompt in prompts.values()]
        segments = [Segment(length, row, past) for row, length in zip(prompts, lengths, strict=True)]
        features, final = self._read(segments, [token for prompt in prompts.values() for token in prompt[past:]], plan)
        kept: list[Tensor | None] = []
        for (row, (number, prompt)), *own in zip(
            requests.items(), features[0].split(lengths), final[0].split(lengths), strict=True
        ):
            if past:
                own = [torch.cat(parts) for parts in zip(self._prefix, own, strict=True)]
            history.tokens[row, : len(prompt)] = history.tokens.new_tensor(prompt)
            for store, tapped in zip(history.features.values(), own[0].split(final.shape[-1], -1), strict=False):
                store[row, : len(prompt)] = tapped
            if not plan.sampling.greedy:
                throws = np.random.default_rng([self._seed, number]).random(self.capacity - len(prompt), np.float32)
                uniforms[row, len(prompt) :] = torch.from_numpy(throws)
            kept.append(torch.cat(own, -1) if plan.keep_states else None)
        rows, own_lengths = cache.length.new_tensor(list(prompts)), cache.length.new_tensor(lengths)
        ends = own_lengths + past
        roots = plan.sampling.choose(self.target.logits(final[0, own_lengths.cumsum(0) - 1]), uniforms[rows, ends])
        history.tokens[rows, ends], live[rows], cache.length[rows] = roots, True, ends
        for part, known in self._known.items():
            for row in prompts:
                known[row] = 0
            self._catch_up(part, {row: len(prompt) for row, prompt in prompts.items()})
        return roots.tolist(), kept

    def _catch_up(self, part: int, lengths: Lengths) -> None:
        """The last position waits for `propose`, whose first pass then yields the first draft."""
        known = self._known[part]
        segments = [Segment(length - 1 - known[row], row, known[row]) for row, length in lengths.items()]
        self.drafters[part].read(self._all.drafters[part], self._all.history, segments)
        for row, length in lengths.items():
            known[row] = length - 1

    def release(self, row: int | slice) -> None:
        """Idle a row, by zeroing its scalars. Its scratch writes then land just past the shared prefix."""
        for scalars in self._scalars:
            scalars[row] = 0
        self._all.cache.length[row] = self._past

    def move(self, source: int, destination: int) -> None:
        for leaf in (*tree_leaves(self._all), *self._known.values()):
            leaf[destination] = leaf[source]
        self.release(source)

    def draft(self, part: int, lengths: Lengths, params: DraftParams) -> Draft:
        """A drafter that has sat out too many rounds to read them in one catches up first."""
        known, limit = self._known[part], self.room.asks[part].size + 1
        if behind := {row: length for row, length in lengths.items() if length - known[row] > limit}:
            self._catch_up(part, behind)
        backlog = max(length - known[row] for row, length in lengths.items())
        for row, length in lengths.items():
            known[row] = length
        return self.propose(part, lengths, params._replace(backlog=backlog))

    def propose(self, part: int, lengths: Lengths, params: DraftParams) -> Draft:
        rows, slots = self._frame(lengths, self.scratch)
        rows.noise[..., : params.size + 1].uniform_(generator=self._generator)
        if self.runners is None:
            with varying_shapes():
                return run_drafter(self.drafters[part], rows.drafters[part], rows, slots, params)
        params = params._replace(backlog=self.room.asks[part].size + 1, go_on=None)
        key = self.capacity, part, len(rows.live), len(slots), params
        # Without the states, so that no tensor reaches the graph twice.
        return self.runners[0](key, self.drafters[part], rows.drafters[part], rows._replace(drafters={}), slots, params)

    def given(self, lengths: Lengths, tokens: Mapping[int, Sequence[int]], size: int) -> Draft:
        """Chains that the host wrote for some rows, each cut or padded to `size`."""
        padded = [[*tokens.get(row, ()), *[-1] * size][:size] for row in range(self._used(lengths))]
        chains = self._all.cache.length.new_tensor(padded)
        return Draft(chains.clamp(min=0), valid=chains >= 0) if size else Draft(chains)

    def verify(self, draft: Draft, lengths: Lengths, plan: Plan) -> Outcome:
        rows, slots = self._frame(lengths, draft.tokens.shape[1] + 1)
        if self.runners is None:
            with varying_shapes():
                return run_target(self.target, draft, rows, slots, plan)
        form = tuple(part if part is None else part.shape for part in draft)
        if form not in self._inputs:
            self._inputs[form] = Draft._make(x if x is None else varying(x.new_empty(x.shape), 0) for x in draft)
        for buffer, part in zip(self._inputs[form], draft, strict=True):
            if buffer is not None and part is not None:
                buffer.copy_(part)
        key = self.capacity, form, len(slots), plan
        return self.runners[1](key, self.target, self._inputs[form], rows, slots, plan)

    def _used(self, lengths: Lengths) -> int:
        used = max(lengths) + 1
        # A single row would compile again, which only a batch of one is worth.
        return used if self.runners is None else min(_power_of_two(max(used, 2)), self.room.rows)

    def _frame(self, lengths: Lengths, scratch: int) -> tuple[Rows, Tensor]:
        """The rows to run on, and the slots to attend over."""
        used = self._used(lengths)
        if used not in self._views:
            # Detached, or a compiled round would depend on the shape of the tensor that each is a view of.
            self._views[used] = tree_map(lambda leaf: leaf[:used].detach(), self._all)
            if self.runners is not None:
                _mark_sizes(self._views[used])
        span = _round_up(max(lengths.values()) + scratch, ragged.BLOCK if self.layout == "ragged" else 1)
        if self.runners is None:
            return self._views[used], torch.arange(span, device=self.target.device)
        span = min(max(_power_of_two(span), SMALLEST_GRAPH_SPAN), self.capacity - SPARE_SLOTS)
        if span not in self._slots:
            self._slots[span] = varying(torch.arange(span, device=self.target.device), 0)
        return self._views[used], self._slots[span]
