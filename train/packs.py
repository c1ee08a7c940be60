"""Samples to the packed rows that a head trains on."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, compress, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specdec.errors import SpecdecError

from .batches import fill
from .recipe import TrainKeys
from .shards import Sample

StateSource = Callable[[Sequence[int]], list[Tensor]]
"""Sample numbers to their states, each [T - 1, (taps + 1) * H]."""


class Piece(NamedTuple):
    """A sample's anchors, or a run of them. An anchor is a slot from which the decoder would draft."""

    sample: int
    anchors: Tensor
    reach: Tensor
    """How many depths each anchor is trained to."""

    @property
    def length(self) -> int:
        """The slots that it needs: all before it as context, and those up to its furthest label."""
        return int((self.anchors + self.reach).max()) + 1


@dataclass(frozen=True)
class Pack:
    """Pieces end to end. Slot t holds the target's states at position t beside token t + 1, as a head reads them.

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


def whole_piece(number: int, sample: Sample, depth: int) -> Piece:
    """Every slot whose token and next token are an answer's, reaching as far as that answer goes."""
    anchors = (sample.loss_mask[1:-1] & sample.loss_mask[2:]).nonzero()[:, 0]
    index = torch.arange(len(anchors))
    run = anchors - index  # Constant along an unbroken run of anchors.
    return Piece(number, anchors, (torch.searchsorted(run, run, right=True) - index).clamp(max=depth))


def sampled(piece: Piece, limit: int | None, seed: int) -> Piece:
    """At most `limit` of the anchors, drawn at random."""
    if len(piece.anchors) <= (limit or math.inf):
        return piece
    kept = sorted(random.Random(seed).sample(range(len(piece.anchors)), limit or 0))
    return Piece(piece.sample, piece.anchors[kept], piece.reach[kept])


def thinned(piece: Piece, keys: TrainKeys, seed: int) -> Piece:
    """Conditional drop: fewer anchors go on at each depth, and only ones that were kept at the depth before."""
    shares = (keys.keep_ratio ** torch.arange(keys.depth)).clamp(min=keys.keep_floor)
    luck = torch.rand(len(piece.anchors), 1, generator=torch.Generator().manual_seed(seed))
    return piece._replace(reach=piece.reach.minimum((luck < shares).sum(1)))


def partitioned(piece: Piece, budget: int) -> list[Piece]:
    """Split a long sample's anchors. Each part keeps the slots before it as context, so the gradients add up."""
    parts = min(math.ceil(int(piece.reach.sum()) / budget), len(piece.anchors))
    cuts = [len(piece.anchors) * part // parts for part in range(parts + 1)]
    return [Piece(piece.sample, piece.anchors[start:end], piece.reach[start:end]) for start, end in pairwise(cuts)]


def make_pack(
    pieces: Sequence[Piece], samples: Sequence[Sample], states: Sequence[Tensor], width: int, device: torch.device
) -> Pack:
    """`states` has one entry for each piece."""
    lengths = [piece.length for piece in pieces]
    joined = torch.cat([own[:length] for own, length in zip(states, lengths, strict=True)]).to(device)
    tokens = torch.cat(
        [samples[piece.sample].tokens[1 : length + 1] for piece, length in zip(pieces, lengths, strict=True)]
    )
    anchors = torch.cat(
        [piece.anchors + start for piece, start in zip(pieces, accumulate(lengths, initial=0), strict=False)]
    )
    counts, reach = [len(piece.anchors) for piece in pieces], torch.cat([piece.reach for piece in pieces])
    return Pack(lengths, tokens.to(device, torch.long), joined[:, :-width], joined[:, -width:], anchors, counts, reach)


class Packer:
    """A run's samples with their states. `held_out` flags those for validation; at most `limit` others are used."""

    def __init__(
        self,
        samples: Sequence[Sample],
        held_out: np.ndarray | bool,
        states: StateSource,
        keys: TrainKeys,
        limit: int | None = None,
    ) -> None:
        self.samples, self.states, self.keys = samples, states, keys
        sizes = ((len(s.tokens), int(s.loss_mask.sum()), len(whole_piece(0, s, 1).anchors)) for s in samples)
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

    def plan(self, numbers: Sequence[int], step: int | None) -> list[list[Piece]]:
        """The pieces of each forward pass. Without a `step`, as in validation, no row is dropped."""
        pieces = []
        for number in numbers:
            piece = whole_piece(number, self.samples[number], self.keys.depth)
            if step is not None:
                # Seeded by step and sample, so that it does not matter which process draws it.
                seed = random.Random(f"{self.keys.seed} {step} {number}").getrandbits(62)
                piece = thinned(sampled(piece, self.keys.max_anchors, seed), self.keys, seed)
            pieces += partitioned(piece, self.keys.pack_rows)
        # The larger of its slots and its rows is what a piece's memory follows.
        sizes = [max(piece.length, int(piece.reach.sum())) for piece in pieces]
        return [[pieces[index] for index in run] for run in fill(range(len(pieces)), sizes, self.keys.pack_rows)]

    def packs(self, plan: list[list[Piece]], width: int, device: torch.device) -> Iterator[Pack]:
        known: dict[int, Tensor] = {}
        for pieces in plan:
            numbers = [piece.sample for piece in pieces]
            # The parts of one sample follow each other, and share its states.
            known = {number: known[number] for number in numbers if number in known}
            if missing := [number for number in dict.fromkeys(numbers) if number not in known]:
                # Validation iterates under autocast, which is for the head alone.
                with torch.autocast(device.type, enabled=False):
                    known |= zip(missing, self.states(missing), strict=True)
            yield make_pack(pieces, self.samples, [known[number] for number in numbers], width, device)
