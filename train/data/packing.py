"""Samples to the packed rows that a head trains on."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.support.hardware import send
from specdec.train.data.features import StateReader
from specdec.train.data.limits import Limits
from specdec.train.data.sampler import bin_by_tokens
from specdec.train.data.shards import Sample
from specdec.train.recipe import TrainKeys

StateSource = Callable[[Sequence[int]], list[Tensor]]
"""Sample numbers to their states, each [T - 1, (taps + 1) * H]. It may be called from another thread."""


class Chunk(NamedTuple):
    """A sample's anchors, or a run of them. An anchor is a slot from which the engine would draft."""

    sample: int
    anchors: Tensor
    reach: Tensor
    """How many depths each anchor is trained to."""

    @property
    def length(self) -> int:
        """The slots that it needs: all before it as context, and those up to its furthest label."""
        return int((self.anchors + self.reach).max()) + 1

    def rows(self, block: int | None) -> Tensor:
        """What each anchor costs."""
        return torch.full_like(self.reach, block) if block else self.reach


class Loaded(NamedTuple):
    """The chunks of each forward pass, with whatever has been read for them already, by sample number."""

    micro_batches: list[list[Chunk]]
    samples: dict[int, Sample]
    states: dict[int, Tensor]


@dataclass(frozen=True)
class Pack:
    """Chunks end to end. Slot t holds the target's states at position t beside token t + 1, as a head reads them.

    Shapes: T slots, A anchors. The anchors and their reach stay on the host, which is why this is no tuple: data
    parallelism would move every tensor of one to the device.
    """

    lengths: list[int]
    tokens: Tensor
    """[T]."""
    features: Tensor
    """[T, taps * H]."""
    final: Tensor
    """[T, H]. The target's distribution at slot t + 1 is what anchor t must predict."""
    anchors: Tensor
    """[A], ascending."""
    anchor_counts: list[int]
    reach: Tensor
    samples: Sequence[Sample] = ()
    """Each chunk's."""
    positions: Tensor | None = None
    """[T], if they do not simply count each chunk's slots."""


def whole_chunk(number: int, sample: Sample, depth: int) -> Chunk:
    """Every slot whose token and next token are an answer's, reaching as far as that answer goes."""
    anchors = (sample.loss_mask[1:-1] & sample.loss_mask[2:]).nonzero()[:, 0]
    index = torch.arange(len(anchors))
    run = anchors - index  # Constant along an unbroken run of anchors.
    return Chunk(number, anchors, (torch.searchsorted(run, run, right=True) - index).clamp(max=depth))


def sampled(chunk: Chunk, limit: int | None, seed: int) -> Chunk:
    """At most `limit` of the anchors, drawn at random."""
    if len(chunk.anchors) <= (limit or math.inf):
        return chunk
    kept = sorted(random.Random(seed).sample(range(len(chunk.anchors)), limit or 0))
    return Chunk(chunk.sample, chunk.anchors[kept], chunk.reach[kept])


def cod_sampled(chunk: Chunk, keys: TrainKeys, seed: int) -> Chunk:
    """Conditional drop: fewer anchors go on at each depth, and only ones that were kept at the depth before."""
    shares = (keys.keep_ratio ** torch.arange(keys.depth)).clamp(min=keys.keep_floor)
    luck = torch.rand(len(chunk.anchors), 1, generator=torch.Generator().manual_seed(seed))
    return chunk._replace(reach=chunk.reach.minimum((luck < shares).sum(1)))


def partitioned(chunk: Chunk, limits: Limits) -> list[Chunk]:
    """Split a long sample's anchors. Each part keeps the slots before it as context, so the gradients add up."""
    rows = chunk.rows(limits.block)
    if rows.sum() <= limits.rows:
        return [chunk]
    parts = bin_by_tokens(range(len(rows)), rows.tolist(), limits.rows)
    return [Chunk(chunk.sample, chunk.anchors[part], chunk.reach[part]) for part in parts]


def make_pack(
    chunks: Sequence[Chunk],
    samples: Sequence[Sample] | Mapping[int, Sample],
    states: Sequence[Tensor],
    width: int,
    device: torch.device,
) -> Pack:
    """Lay the chunks end to end. `states` has one entry for each."""
    lengths = [chunk.length for chunk in chunks]
    joined = torch.cat([send(own[:length], device) for own, length in zip(states, lengths, strict=True)])
    tokens = torch.cat(
        [samples[chunk.sample].tokens[1 : length + 1] for chunk, length in zip(chunks, lengths, strict=True)]
    )
    anchors = torch.cat(
        [chunk.anchors + start for chunk, start in zip(chunks, accumulate(lengths, initial=0), strict=False)]
    )
    counts, reach = [len(chunk.anchors) for chunk in chunks], torch.cat([chunk.reach for chunk in chunks])
    tensors = send(tokens.long(), device), joined[:, :-width], joined[:, -width:]
    return Pack(lengths, *tensors, anchors, counts, reach, [samples[chunk.sample] for chunk in chunks])


class Packer:
    """A run's samples with their states. `held_out` flags those for validation; at most `limit` others are used.

    Without `limits`, a pack may have `train.pack_rows` slots and as many rows.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        held_out: np.ndarray | bool,
        states: StateSource | StateReader,
        keys: TrainKeys,
        limit: int | None = None,
        limits: Limits | None = None,
    ) -> None:
        self.samples, self.states, self.keys = samples, states, keys
        self.limits = limits or Limits(keys.pack_rows, keys.pack_rows)
        sizes = ((len(s.tokens), int(s.loss_mask.sum()), len(whole_chunk(0, s, 1).anchors)) for s in samples)
        self.lengths, answers, self.anchor_counts = np.fromiter(sizes, (np.int64, 3), len(samples)).T
        self.held_out = np.flatnonzero(np.logical_and(self.anchor_counts, held_out))
        self.trained = np.setdiff1d(np.flatnonzero(self.anchor_counts), self.held_out)[:limit]
        self.answer_tokens = int(answers[self.trained].sum())
        if not len(self.trained):
            raise SpecdecError(
                "Every answer ended at its first token, so there is nothing to train on. "
                "Check the prompts and data.chat_options, and use an instruction-tuned target."
            )

    def trained_samples(self) -> Iterator[Sample]:
        return compress(self.samples, np.isin(np.arange(len(self.samples)), self.trained))

    def anchors_in(self, numbers: Sequence[int]) -> int:
        """How many a step trains on."""
        return int(self.anchor_counts[list(numbers)].clip(0, self.keys.max_anchors).sum())

    def plan(self, numbers: Sequence[int], step: int | None) -> list[list[Chunk]]:
        """The chunks of each forward pass. Without a `step`, as in validation, no row is dropped."""
        return self._plan({number: self.samples[number] for number in numbers}, step)

    def load(self, numbers: Sequence[int], step: int, device: torch.device) -> Loaded:
        """All of a step's work that needs no device, and so can be done during the step before."""
        samples = {number: self.samples[number] for number in numbers}
        states = {} if isinstance(self.states, StateReader) else self.fetch(samples, device)
        if device.type == "cuda":
            with torch.cuda.device(device):  # A new thread starts on the first GPU, which may be another process's.
                states = {number: own.pin_memory() if own.is_cpu else own for number, own in states.items()}
        return Loaded(self._plan(samples, step), samples, states)

    def _plan(self, samples: Mapping[int, Sample], step: int | None) -> list[list[Chunk]]:
        micro_batches: list[list[Chunk]] = []
        slots = rows = 0
        for number, sample in samples.items():
            whole = whole_chunk(number, sample, self.keys.depth)
            if step is not None:
                # Seeded by step and sample, so that it does not matter which process draws it.
                seed = random.Random(f"{self.keys.seed} {step} {number}").getrandbits(62)
                whole = cod_sampled(sampled(whole, self.keys.max_anchors, seed), self.keys, seed)
            for chunk in partitioned(whole, self.limits):
                own = int(chunk.rows(self.limits.block).sum())
                if not micro_batches or slots + len(sample.tokens) > self.limits.slots or rows + own > self.limits.rows:
                    micro_batches.append([])
                    slots = rows = 0
                micro_batches[-1].append(chunk)
                slots, rows = slots + len(sample.tokens), rows + own
        return micro_batches

    def packs(self, plan: list[list[Chunk]] | Loaded, width: int, device: torch.device) -> Iterator[Pack]:
        """States are fetched for as many packs at a time as have one pack's slots, so the target runs in few calls."""
        micro_batches, samples, loaded = plan if isinstance(plan, Loaded) else (plan, {}, {})
        slots = [sum(self.lengths[chunk.sample] for chunk in run) for run in micro_batches]
        known: dict[int, Tensor] = {}
        for group in bin_by_tokens(range(len(micro_batches)), slots, self.limits.slots):
            numbers = dict.fromkeys(chunk.sample for index in group for chunk in micro_batches[index])
            own = {number: samples.get(number) or self.samples[number] for number in numbers}
            # The parts of one sample follow each other, and share its states. A copy lets the rest of a call's go.
            known = {number: known[number].clone() for number in numbers if number in known and number not in loaded}
            known |= {number: loaded[number] for number in numbers if number in loaded}
            known |= self.fetch({number: own[number] for number in numbers if number not in known}, device)
            for index in group:
                yield make_pack(
                    micro_batches[index], own, [known[chunk.sample] for chunk in micro_batches[index]], width, device
                )

    def fetch(self, samples: Mapping[int, Sample], device: torch.device) -> dict[int, Tensor]:
        """The states of these numbered samples."""
        if not samples:
            return {}
        if not isinstance(self.states, StateReader):
            # The loader's thread gets here. Leaving an autocast block there would clear the weights that the step has
            # cast, at a random moment, and so change how their gradients round.
            return dict(zip(samples, self.states(list(samples)), strict=True))
        # Validation iterates under autocast, which is for the head alone.
        with torch.autocast(device.type, enabled=False):
            return dict(zip(samples, self.states(list(samples.values())), strict=True))
