"""Try the worst batch before any answer is written, so that a lack of memory shows in the first minutes."""

import logging
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from specdec.target.model import STATES_DTYPE, Target
from specdec.train.data.features import SHORTEST_PREFIX, StateReader, compute_states
from specdec.train.data.limits import Limits
from specdec.train.data.packing import Chunk, Loaded, Packer
from specdec.train.data.shards import Sample
from specdec.train.distributed import Distributed
from specdec.train.fit.head_init import HeadPlan
from specdec.train.fit.step import TrainStep
from specdec.train.recipe import Recipe

log = logging.getLogger(__name__)

MARGIN = 1 + 1 / 32
"""The trial's pack is this much larger than the limits, since packs of one size differ a little in their memory."""


class _Scripted(Packer):
    """Gives every process the same packs, whatever the batch."""

    steps: list[list[list[Chunk]]]

    def load(self, numbers: Sequence[int], step: int, device: torch.device) -> Loaded:
        return Loaded(self.steps[step], {}, {})


def probe_memory(
    recipe: Recipe, dist: Distributed, source: StateReader | Target, plan: HeadPlan, limits: Limits, longest: int
) -> None:
    """Two steps of a throwaway head. The second ends on a pack with all the slots and all the rows that any may have,
    made of samples of the `longest` length. The `source` is the bare target if a server computes the states."""
    reader, target = (source, source.target) if isinstance(source, StateReader) else (None, source)
    keys, data = recipe.train, recipe.data
    on_gpu, slots = dist.device.type == "cuda", math.ceil(limits.slots * MARGIN)
    lengths = [min(longest, slots - start) for start in range(0, slots, longest)]
    samples = [_sample(length + keys.depth + 1, reader) for length in (1, *lengths)]
    log.info("Trying the worst batch: %d rows, in samples of %d tokens.", limits.rows, longest)

    def placeholders(numbers: Sequence[int]) -> list[Tensor]:
        width = (len(plan.config.taps) + 1) * target.info.width
        return [torch.ones(len(samples[number].tokens) - 1, width, dtype=STATES_DTYPE) for number in numbers]

    online = reader if on_gpu and data.features != "store" else None
    if online:
        online.call_tokens = sum(len(sample.tokens) for sample in samples)
    elif reader and (data.features != "store" or data.server or data.samples):
        # A CPU would take long to read them all, and reads few at a time anyway.
        compute_states(target, samples[1:] if on_gpu else samples[1:2], reader.taps)
    packer = _Scripted(samples, False, online or placeholders, keys, limits=limits)
    train_step = TrainStep(recipe, dist, target, plan, packer, torch.zeros(target.info.vocab_size))
    share, small = limits.rows / (limits.block or keys.depth) / limits.slots, [_chunk(0, 1, 1, keys.depth, False)]
    worst = [
        _chunk(number, length, min(length, math.ceil(share * length)), keys.depth, spread=train_step.objective.flex)
        for number, length in enumerate(lengths, 1)
    ]
    # The optimisers' moments only exist after a first step, and the gradients after a first pack. A GPU starts large,
    # since compiled kernels are tuned to the first size that they meet.
    packer.steps = [[worst if on_gpu else small], [small, worst]]
    for number in range(len(packer.steps)):
        train_step.step([0], number, 0.0)
    if on_gpu:
        train_step.judge([small, worst])


def _sample(length: int, reader: StateReader | None) -> Sample:
    """It shares as little of a prefix as counts, so that it is read the way that needs the most memory."""
    tokens = torch.zeros(length, dtype=torch.int32)
    if reader and reader.prefixes:
        start = reader.prefixes[0][: min(length, SHORTEST_PREFIX + 1)]
        tokens[: len(start)] = torch.tensor(start)
    return Sample(tokens, torch.arange(length) > 0)


def _chunk(number: int, length: int, count: int, depth: int, spread: bool) -> Chunk:
    """Anchors that are `spread` share the fewest labels. Those at a sample's end need the largest explicit masks."""
    anchors = length - 1 - torch.arange(count).flip(0) * (length if spread else count) // count
    return Chunk(number, anchors, torch.full_like(anchors, depth))
