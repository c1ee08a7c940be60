"""Time a little of each kind of work that a run does, on the real target and a throwaway head."""

from collections.abc import Sequence
from statistics import median
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from specdec.drafters.load import drafter_for
from specdec.engine.engine import Engine
from specdec.engine.requests import RequestParams
from specdec.evaluation.timing import clock
from specdec.ops.sampling import Sampling
from specdec.support.hardware import synchronize
from specdec.target.model import STATES_DTYPE, Target
from specdec.train.data.packing import Packer
from specdec.train.data.shards import new_sample
from specdec.train.distributed import Distributed
from specdec.train.fit.head_init import HeadPlan
from specdec.train.fit.step import TrainStep
from specdec.train.recipe import Recipe

ROWS, PROMPT_TOKENS, STEPS = 64, 8, 6
ROUND_PAIRS = 9
TRAINING_STEPS = 3
"""The first is not timed, since it compiles and allocates."""


class Answering(NamedTuple):
    """Tokens a second, for one process with a full batch."""

    reading: float
    writing: float


class Rounds(NamedTuple):
    step_seconds: float
    """Of a plain step, for one request."""
    cost: float
    """Of a round, in plain steps. This is the accept length from which a head pays."""


def _tokens(target: Target, rows: int, length: int) -> list[list[int]]:
    return torch.randint(target.info.vocab_size, (rows, length), generator=torch.Generator().manual_seed(0)).tolist()


def time_answering(target: Target) -> Answering:
    engine, prompts = Engine(target, greedy_graphs=True), _tokens(target, ROWS, PROMPT_TOKENS)
    settings = RequestParams(STEPS, sampling=Sampling(1.0), batch_size=ROWS, stop_tokens=())
    calls = [clock(engine, prompts, settings)[1] for _ in range(2)]
    reading, writing = min(call.prefill_seconds for call in calls), min(call.decode_seconds for call in calls)
    return Answering(ROWS * PROMPT_TOKENS / reading, calls[0].decoded_tokens / writing)


def time_rounds(target: Target, plan: HeadPlan, draft_tokens: int) -> Rounds:
    head, _ = plan.build(target, torch.zeros(target.info.vocab_size))
    engines = Engine(target, greedy_graphs=True), Engine(target, drafter_for(head, target), greedy_graphs=True)
    prompts, settings = _tokens(target, 1, PROMPT_TOKENS), RequestParams(STEPS, draft_tokens, stop_tokens=())

    def seconds(engine: Engine) -> float:
        (answer,), call = clock(engine, prompts, settings)
        return call.decode_seconds / len(answer.rounds)

    # A round's time varies more than a step's, so the ratio of their best times would flatter it.
    pairs = [[*map(seconds, engines)] for _ in range(ROUND_PAIRS)]
    return Rounds(median(step for step, _ in pairs), median(whole / step for step, whole in pairs))


def time_training(recipe: Recipe, dist: Distributed, target: Target, plan: HeadPlan, prompt: int, answer: int) -> float:
    """Samples a second over all processes, when their states are at hand. Every process must ask."""
    count = max(dist.world_size, min(recipe.train.batch_tokens, recipe.train.pack_rows) // (prompt + answer))
    samples = [new_sample(ids[:prompt], ids[prompt:]) for ids in _tokens(target, count, prompt + answer)]
    states = torch.randn(prompt + answer - 1, (len(plan.config.taps) + 1) * target.info.width).to(STATES_DTYPE)

    def source(numbers: Sequence[int]) -> list[Tensor]:
        return [states] * len(numbers)

    packer = Packer(samples, False, source, recipe.train)
    train_step, times = TrainStep(recipe, dist, target, plan, packer, torch.zeros(target.info.vocab_size)), []
    for number in range(TRAINING_STEPS):
        start = perf_counter()
        train_step.step(range(count), number, 0.0)
        synchronize(dist.device)
        times.append(perf_counter() - start)
    return count / min(times[1:])
