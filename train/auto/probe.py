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
from specdec.evaluation.timing import timed_generate
from specdec.ops.sampling import Sampling
from specdec.support.hardware import synchronize
from specdec.target.model import STATES_DTYPE, Target
from specdec.train.data.packing import Packer
from specdec.train.data.shards import new_sample
from specdec.train.distributed import Distributed
from specdec.train.fit.head_init import HeadPlan
from specdec.train.fit.step import TrainStep
from specdec.train.recipe import Recipe

BATCH_SIZE = 64
PROMPT_TOKENS = 8
NEW_TOKENS = 6
PRODUCT_SIZE = 1024
ROUND_REPEATS = 9
MIN_ROUND_REPEATS = 2
STEADY_SECONDS = 3.0
"""Work that has been timed for this long is not repeated further, which spares a large target."""
TRAINING_STEPS = 3
"""The steps to run. The first is not counted, since it compiles and allocates."""


class Throughput(NamedTuple):
    """The target's throughput in tokens per second, for one process with a full batch."""

    prefill: float
    decode: float


class RoundTiming(NamedTuple):
    """The time of plain and of speculative decoding, for a single request."""

    step_seconds: float
    """The time of a plain decode step."""
    cost: float
    """The time of a speculative round, in plain steps: the accept length from which a head pays."""


def _random_prompts(target: Target, count: int, length: int) -> list[list[int]]:
    """Return `count` lists of `length` random token ids, the same on every call."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(target.info.vocab_size, (count, length), generator=generator).tolist()


def measure_throughput(target: Target) -> Throughput:
    """Measure the target's prefill and decode throughput on a batch, at best of two runs."""
    engine = Engine(target, greedy_graphs=True)
    prompts = _random_prompts(target, BATCH_SIZE, PROMPT_TOKENS)
    params = RequestParams(
        NEW_TOKENS, sampling=Sampling(1.0), batch_size=BATCH_SIZE, stop_tokens=()
    )
    timings = [timed_generate(engine, prompts, params)[1]]
    # On a GPU, a first run is slow for other reasons than the target's size.
    if target.device.type != "cpu" or timings[0].decode_seconds < STEADY_SECONDS / 2:
        timings.append(timed_generate(engine, prompts, params)[1])
    prefill_seconds = min(timing.prefill_seconds for timing in timings)
    decode_seconds = min(timing.decode_seconds for timing in timings)
    return Throughput(
        prefill=BATCH_SIZE * PROMPT_TOKENS / prefill_seconds,
        decode=timings[0].decoded_tokens / decode_seconds,
    )


def time_rounds(target: Target, plan: HeadPlan, draft_tokens: int) -> RoundTiming:
    """Measure a plain decode step, and a round in which the planned head drafts `draft_tokens`."""
    head, _ = plan.build(target, torch.zeros(target.info.vocab_size))
    plain_engine = Engine(target, greedy_graphs=True)
    speculative_engine = Engine(target, drafter_for(head, target), greedy_graphs=True)
    prompts = _random_prompts(target, 1, PROMPT_TOKENS)
    params = RequestParams(NEW_TOKENS, draft_tokens, stop_tokens=())

    def seconds_per_round(engine: Engine) -> float:
        (output,), timing = timed_generate(engine, prompts, params)
        return timing.decode_seconds / len(output.rounds)

    step_times = []
    cost_ratios = []
    for repeat in range(1, ROUND_REPEATS + 1):
        step_times.append(seconds_per_round(plain_engine))
        cost_ratios.append(seconds_per_round(speculative_engine) / step_times[-1])
        timed_seconds = 2 * NEW_TOKENS * repeat * min(step_times)
        if repeat >= MIN_ROUND_REPEATS and timed_seconds > STEADY_SECONDS:
            break
    # A round's time varies more than a step's, so the ratio of their best times would flatter it.
    return RoundTiming(median(step_times), median(cost_ratios))


def time_training(
    recipe: Recipe,
    dist: Distributed,
    target: Target,
    plan: HeadPlan,
    prompt_length: int,
    completion_length: int,
) -> float:
    """Measure how many samples of these lengths all processes together train on in a second.

    The time to compute hidden states is not included. Every process must call this.
    """
    length = prompt_length + completion_length
    batch_tokens = min(recipe.train.batch_tokens, recipe.train.pack_rows)
    count = max(dist.world_size, batch_tokens // length)
    samples = [
        new_sample(token_ids[:prompt_length], token_ids[prompt_length:])
        for token_ids in _random_prompts(target, count, length)
    ]
    state_size = (len(plan.config.taps) + 1) * target.info.hidden_size
    states = torch.randn(length - 1, state_size).to(STATES_DTYPE)

    def random_states(indices: Sequence[int]) -> list[Tensor]:
        return [states] * len(indices)

    packer = Packer(samples, False, random_states, recipe.train)
    train_step = TrainStep(recipe, dist, target, plan, packer, torch.zeros(target.info.vocab_size))
    step_times = []
    for step in range(TRAINING_STEPS):
        start = perf_counter()
        train_step.step(range(count), step, 0.0)
        synchronize(dist.device)
        step_times.append(perf_counter() - start)
    return count / min(step_times[1:])


def time_regression(inputs: int, device: torch.device) -> tuple[float, float]:
    """Estimate the seconds that a ridge regression takes for each row, and to be solved.

    Both follow from the speed of a matrix product on `device`.
    """
    matrix = torch.ones(PRODUCT_SIZE, PRODUCT_SIZE, device=device)
    times = []
    for _ in range(2):
        start = perf_counter()
        torch.mm(matrix, matrix)
        synchronize(device)
        times.append(perf_counter() - start)
    product_seconds = min(times) / PRODUCT_SIZE**3
    # Choosing the penalty takes about four solutions, which cost about as much as two products.
    return inputs**2 * product_seconds, 2 * inputs**3 * product_seconds
