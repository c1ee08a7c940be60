"""The device side of decoding: preallocated rows that requests enter, advance in and leave."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from specdec import ragged
from specdec.attention import PackedAttention, Segment, varying_shapes
from specdec.decoder.round import Outcome, Plan, Rows, run_round
from specdec.drafters.base import Drafter
from specdec.graphs import GraphRunner
from specdec.target.model import States, Target

SMALLEST_GRAPH_SPAN = 256


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def _ragged(target: Target, rows: int) -> bool:
    return target.tuned and target.device.type == "cpu" and rows >= ragged.FEWEST_ROWS


class Batch:
    """With graphs, rounds run on a few bucketed shapes, each captured once. Without, on exactly what is in use."""

    def __init__(
        self, target: Target, drafter: Drafter[Any] | None, rows: int, length: int, size: int, graphs: bool
    ) -> None:
        self.target, self.drafter = target, drafter
        self.rows, self.size = rows, size
        self.ragged = _ragged(target, rows) and not graphs
        self.capacity = _round_up(self._reach(length), SMALLEST_GRAPH_SPAN if graphs else ragged.BLOCK)
        cache = target.new_cache(rows, self.capacity, self.ragged)
        self._all = Rows(
            cache,
            root=torch.zeros_like(cache.length),
            live=torch.zeros_like(cache.length, dtype=torch.bool),
            noise=torch.zeros(rows, 2 * size + 1, device=target.device),
            drafter=() if drafter is None else drafter.new_state(rows, self.capacity, size),
        )
        self._views: dict[int, Rows] = {rows: self._all}
        self._slots: dict[int, Tensor] = {}
        self._generator = torch.Generator(target.device)
        self._scalars = [leaf for leaf in tree_leaves(self._all) if leaf.ndim == 1]
        self._past = 0
        self._prefix: list[Tensor] = []
        self.graphs = GraphRunner(run_round, target.device) if graphs else None

    def holds(self, rows: int, length: int, size: int) -> bool:
        alike = self.graphs is not None or self.ragged == _ragged(self.target, rows)
        return alike and rows <= self.rows and size == self.size and self._reach(length) <= self.capacity

    def _reach(self, length: int) -> int:
        """The slots that a round may touch when a row holds `length` tokens: a parallel drafter's go furthest."""
        return length + 2 * self.size + 1

    def start(self, prefix: Sequence[int], seed: int, plan: Plan) -> None:
        """Empty every row. All coming prompts begin with `prefix`, so it is read once and stays in each row."""
        self._generator.manual_seed(seed)
        self._past, self._prefix = len(prefix), []
        self.release(slice(None))
        if prefix:
            self._prefix = [state[0] for state in self._read([Segment(len(prefix))], prefix, plan)]
            for store in self._all.cache.stores():
                store[1:, :, : len(prefix)] = store[:1, :, : len(prefix)]

    def _read(self, segments: list[Segment], tokens: Sequence[int], plan: Plan) -> States:
        attend = PackedAttention(segments, self.target.device, self._all.cache)
        return self.target(self._all.root.new_tensor([tokens]), attend.positions, attend, plan.taps)

    def admit(self, prompts: dict[int, list[int]], plan: Plan) -> tuple[list[int], list[Tensor | None]]:
        """Prefill a prompt into each given row. Returns their first tokens and, if kept, their states."""
        past = self._past
        lengths = [len(prompt) - past for prompt in prompts.values()]
        segments = [Segment(length, row, past) for row, length in zip(prompts, lengths, strict=True)]
        features, final = self._read(segments, [token for prompt in prompts.values() for token in prompt[past:]], plan)
        new = self._all.root.new_tensor
        noise = torch.rand(len(prompts), generator=self._generator, device=self.target.device)
        roots = plan.sampling.choose(self.target.logits(final[0, new(lengths).cumsum(0) - 1]), noise)
        rows = new(list(prompts))
        self._all.root[rows], self._all.live[rows], self._all.cache.length[rows] = roots, True, new(lengths) + past
        first = roots.tolist()
        kept: list[Tensor | None] = []
        for row, token, *own in zip(prompts, first, features[0].split(lengths), final[0].split(lengths), strict=True):
            if past:
                own = [torch.cat(parts) for parts in zip(self._prefix, own, strict=True)]
            if self.drafter is not None:
                self.drafter.admit(self._all.drafter, row, new([*prompts[row], token]), own[0])
            kept.append(torch.cat(own, -1) if plan.keep_states else None)
        return first, kept

    def release(self, row: int | slice) -> None:
        """Idle a row, by zeroing its scalars. Its scratch writes then land just past the shared prefix."""
        for scalars in self._scalars:
            scalars[row] = 0
        self._all.cache.length[row] = self._past

    def move(self, source: int, destination: int) -> None:
        for leaf in tree_leaves(self._all):
            leaf[destination] = leaf[source]
        self.release(source)

    def step(self, used: int, longest: int, plan: Plan) -> Outcome:
        """Run a round on the first `used` rows, the longest of which holds `longest` tokens."""
        span = _round_up(self._reach(longest), ragged.BLOCK if self.ragged else 1)
        if self.graphs is not None:
            used = min(_power_of_two(used), self.rows)
            span = min(max(_power_of_two(span), SMALLEST_GRAPH_SPAN), self.capacity)
        if used not in self._views:
            self._views[used] = tree_map(lambda leaf: leaf[:used], self._all)
        rows = self._views[used]
        if not plan.sampling.greedy:
            rows.noise.uniform_(generator=self._generator)
        if self.graphs is None:
            with varying_shapes():
                return run_round(self.target, self.drafter, rows, torch.arange(span, device=self.target.device), plan)
        if span not in self._slots:
            self._slots[span] = torch.arange(span, device=self.target.device)
            # One compilation then serves every span.
            torch._dynamo.maybe_mark_dynamic(self._slots[span], 0)
        return self.graphs((used, span, plan), self.target, self.drafter, rows, self._slots[span], plan)
