"""Try the worst batch before any answer is written, so that a lack of memory shows in the first minutes."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from specdec.decoder.requests import STATES_DTYPE
from specdec.target.model import Target

from .features import compute_states
from .head import HeadPlan
from .packs import Packer
from .recipe import Recipe
from .shards import new_sample
from .step import Learner
from .team import Team

log = logging.getLogger(__name__)


def rehearse(recipe: Recipe, team: Team, target: Target, plan: HeadPlan, longest: int, prompts: int) -> None:
    """One step of a throwaway head, on a full pack of the longest answers and then on the longest prompt."""
    keys, taps = recipe.train, plan.config.taps
    answer = recipe.data.max_new_tokens
    samples = [new_sample([0] * length, [0] * min(answer, target.context - length)) for length in (1, longest)]
    tokens = min(keys.batch_tokens // team.count, keys.pack_rows // keys.depth)
    batch = [0] * min(tokens // answer, prompts - 1) + [1]
    log.info("Trying the worst batch, with a sample of %d tokens.", len(samples[1].tokens))
    if recipe.data.features != "store" or recipe.data.server or recipe.data.samples:
        compute_states(target, samples[1:], taps)

    def states(numbers: Sequence[int]) -> list[Tensor]:
        width = (len(taps) + 1) * target.info.width
        return [torch.ones(len(samples[number].tokens) - 1, width, dtype=STATES_DTYPE) for number in numbers]

    packer = Packer(samples, False, states, keys)
    learner = Learner(recipe, team, target, plan, packer, torch.zeros(target.info.vocab_size))
    # A real step also has the optimisers' moments in memory, which only exist after a first one.
    learner.step([0] * team.count, 0, 0.0)
    learner.step(batch * team.count, 0, 0.0)
