"""Time a little of each kind of work that a run does, on the real target and a throwaway head.

A slow target gets smaller batches and fewer repeats, so that the probe takes seconds for any.
"""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryFile
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from specdec.drafters.load import drafter_for
from specdec.engine.engine import Engine
from specdec.engine.requests import RequestParams
from specdec.evaluation.timing import timed_generate
from specdec.ops.sampling import Sampling
from specdec.support.hardware import best_seconds, synchronize
from specdec.support.images import PlacedImage
from specdec.support.terminal import progress_bar
from specdec.target.model import STATES_DTYPE, Target
from specdec.train.auto.rates import FULL_BATCH, DiskSpeed, RoundTiming, Throughput
from specdec.train.data.packing import Packer
from specdec.train.data.shards import new_sample
from specdec.train.distributed import Distributed
from specdec.train.fit.head_init import HeadPlan
from specdec.train.fit.step import TrainStep
from specdec.train.guards import (
    GENERATION_OOM_REMEDY,
    TRAINING_OOM_REMEDY,
    explain_compile_errors,
    explain_oom,
)
from specdec.train.recipe import Recipe

log = logging.getLogger(__name__)

PROMPT_TOKENS = 8
NEW_TOKENS = 6
MIN_NEW_TOKENS = 3
MIN_BATCH_SIZE = 4
BATCH_SECONDS = 12.0
"""The timed batch has as many requests as would take this long one after another."""
PRODUCT_SIZE = 1024
MEMORY_BYTES = 2**27
"""The size of the tensor that is read to time the memory, which no processor's cache holds."""
ROUND_REPEATS = 9
MIN_ROUND_REPEATS = 2
STEADY_SECONDS = 3.0
"""Work that has been timed for this long is not repeated further, which spares a large target."""
TRAINING_STEPS = 3
"""The most steps to run. The first compiles and allocates, so it is seldom the fastest."""
DISK_BLOCK_BYTES = 2**24
MAX_DISK_BLOCKS = 32
DISK_SECONDS = 1.0
PROBE_PARTS = 3
"""The progress bar's steps: generation, rounds and training."""


@dataclass
class Probe:
    """The `RateSource` that times this machine. Every process gets the main one's figures."""

    target: Target
    dist: Distributed
    bar: tqdm
    _step_seconds: float = 0.0

    @classmethod
    @contextmanager
    def showing_progress(cls, target: Target, dist: Distributed) -> Iterator["Probe"]:
        """Yield a probe, with a progress bar that lasts as long as the block."""
        log.info("Timing this machine, to plan the run.")
        with progress_bar(
            total=PROBE_PARTS, desc="Planning", uneven=True, disable=not dist.is_main
        ) as bar:
            yield cls(target, dist, bar)

    @contextmanager
    def _timing(self, work: str, oom_remedy: str) -> Iterator[None]:
        """Show which `work` the block times, and advance the bar after it."""
        self.bar.set_postfix_str(f"timing {work}")
        with explain_oom(f"timing {work}", oom_remedy), explain_compile_errors():
            yield
        self.bar.set_postfix_str("", refresh=False)
        self.bar.update()

    def throughput(self, sampling: Sampling) -> Throughput:
        """Measure the target's speed when it samples so."""
        with self._timing("generation", GENERATION_OOM_REMEDY):
            speeds = self.dist.broadcast(measure_throughput(self.target, sampling))
        self._step_seconds = speeds.step_seconds
        return speeds

    def image_seconds(self, image: PlacedImage) -> float:
        """Measure the time to encode this image."""
        vision = self.target.vision
        with explain_oom("timing an image", GENERATION_OOM_REMEDY):
            return self.dist.broadcast(vision.seconds_to_encode(image) if vision else 0.0)

    def rounds(self, plan: HeadPlan, draft_tokens: int) -> RoundTiming:
        """Measure a plain step, and a round with the planned head."""
        new_tokens = _affordable_new_tokens(self._step_seconds)
        with self._timing("a speculative round", TRAINING_OOM_REMEDY):
            return self.dist.broadcast(time_rounds(self.target, plan, draft_tokens, new_tokens))

    def training(
        self, recipe: Recipe, plan: HeadPlan, prompt_length: int, completion_length: int
    ) -> float:
        """Measure how many such samples all processes train on in a second."""
        dist = self.dist
        with self._timing("a training step", TRAINING_OOM_REMEDY):
            speed = time_training(recipe, dist, self.target, plan, prompt_length, completion_length)
        dist.accelerator.free_memory()
        return dist.broadcast(speed)

    def regression(self, inputs: int) -> tuple[float, float]:
        """Estimate the seconds that a ridge regression takes for each row, and to be solved."""
        return self.dist.broadcast(time_regression(inputs, self.dist.device))

    def disk(self, folder: Path) -> DiskSpeed | None:
        """Measure the disk on which `folder` will be."""
        return self.dist.broadcast(time_disk(folder) if self.dist.is_main else None)


class _BatchTiming(NamedTuple):
    """The seconds of a batch's prefill, and of one of its decode steps."""

    prefill: float
    step: float


def _affordable_new_tokens(step_seconds: float) -> int:
    """Return how many tokens to time for each request, if a decode step takes this long."""
    return NEW_TOKENS if NEW_TOKENS * step_seconds < STEADY_SECONDS / 3 else MIN_NEW_TOKENS


def _random_prompts(target: Target, count: int, length: int) -> list[list[int]]:
    """Return `count` lists of `length` random token ids, the same on every call."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(target.info.vocab_size, (count, length), generator=generator).tolist()


def measure_throughput(target: Target, sampling: Sampling) -> Throughput:
    """Measure the target on one request and on a batch, and extend that to a `FULL_BATCH`."""
    engine = Engine(target, greedy_graphs=True)

    def time_batch(size: int, new_tokens: int) -> _BatchTiming:
        params = RequestParams(new_tokens, sampling=sampling, batch_size=size, stop_tokens=())
        _, timing = timed_generate(engine, _random_prompts(target, size, PROMPT_TOKENS), params)
        return _BatchTiming(timing.prefill_seconds, timing.decode_seconds / (new_tokens - 1))

    time_batch(1, 2)  # A first call is slow for other reasons than the target's size.
    single = time_batch(1, MIN_NEW_TOKENS)
    new_tokens = _affordable_new_tokens(single.step)
    on_cpu = target.device.type == "cpu"
    size = FULL_BATCH
    if on_cpu:
        size = max(MIN_BATCH_SIZE, min(size, int(BATCH_SECONDS / (single.prefill + single.step))))
    batch = time_batch(size, new_tokens)
    is_quick = batch.prefill + new_tokens * batch.step < STEADY_SECONDS
    has_compiled = batch.step > size * single.step
    if is_quick or has_compiled or not on_cpu:
        batch = _BatchTiming(*map(min, batch, time_batch(size, new_tokens)))

    prefill = size * PROMPT_TOKENS / batch.prefill
    # A small batch hides its arithmetic behind the weights' reads, which a prefill does not.
    row_seconds = max((batch.step - single.step) / (size - 1), 1 / prefill)
    row_seconds = min(row_seconds, batch.step / size)
    step_seconds = batch.step - size * row_seconds
    return Throughput(
        prefill,
        decode=FULL_BATCH / (step_seconds + FULL_BATCH * row_seconds),
        step_seconds=step_seconds,
        context_seconds=target.cache_bytes_per_token / _memory_bandwidth(target.device),
    )


def _memory_bandwidth(device: torch.device) -> float:
    """Measure the bytes per second that `device` reads, which is what limits attention."""
    values = torch.ones(MEMORY_BYTES // 4, device=device)
    return MEMORY_BYTES / best_seconds(values.sum, device, repeats=2)


def time_rounds(
    target: Target, plan: HeadPlan, draft_tokens: int, new_tokens: int = NEW_TOKENS
) -> RoundTiming:
    """Measure a plain decode step, and a round in which the planned head drafts `draft_tokens`."""
    head, _ = plan.build(target, torch.zeros(target.info.vocab_size))
    plain_engine = Engine(target, greedy_graphs=True)
    speculative_engine = Engine(target, drafter_for(head, target), greedy_graphs=True)
    prompts = _random_prompts(target, 1, PROMPT_TOKENS)
    params = RequestParams(new_tokens, draft_tokens, stop_tokens=())

    def seconds_per_round(engine: Engine) -> float:
        (output,), timing = timed_generate(engine, prompts, params)
        return timing.decode_seconds / len(output.rounds)

    step_times = []
    cost_ratios = []
    for repeat in range(1, ROUND_REPEATS + 1):
        step_times.append(seconds_per_round(plain_engine))
        cost_ratios.append(seconds_per_round(speculative_engine) / step_times[-1])
        timed_seconds = 2 * new_tokens * repeat * min(step_times)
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
        is_warm = step > 0 or not recipe.train.compiles_on(dist.device.type)
        if dist.broadcast(is_warm and sum(step_times) > 2 * STEADY_SECONDS):
            break
    return count / min(step_times)


def time_regression(inputs: int, device: torch.device) -> tuple[float, float]:
    """Estimate the seconds that a ridge regression takes for each row, and to be solved.

    Both follow from the speed of a matrix product on `device`.
    """
    matrix = torch.ones(PRODUCT_SIZE, PRODUCT_SIZE, device=device)
    product_seconds = (
        best_seconds(lambda: torch.mm(matrix, matrix), device, repeats=2) / PRODUCT_SIZE**3
    )
    # Choosing the penalty takes about six solutions, which cost about as much as three products.
    return inputs**2 * product_seconds, 3 * inputs**3 * product_seconds


def time_disk(folder: Path) -> DiskSpeed | None:
    """Measure the disk on which `folder` will be, with a nameless file that bypasses the cache.

    The result is None if nothing can be written there, which the run itself then explains.
    """
    folder = folder.resolve()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    block = os.urandom(DISK_BLOCK_BYTES)  # A file system may compress anything else.
    try:
        with TemporaryFile(dir=existing) as file:
            start = perf_counter()
            for _ in range(MAX_DISK_BLOCKS):
                file.write(block)
                file.flush()
                os.fsync(file.fileno())
                if perf_counter() - start > DISK_SECONDS:
                    break
            size = file.tell()
            write_speed = size / (perf_counter() - start)
            if not hasattr(os, "posix_fadvise"):
                return DiskSpeed(write_speed, write_speed)
            os.posix_fadvise(file.fileno(), 0, size, os.POSIX_FADV_DONTNEED)
            file.seek(0)
            start = perf_counter()
            while file.read(DISK_BLOCK_BYTES):
                pass
            return DiskSpeed(write_speed, size / (perf_counter() - start))
    except OSError:
        return None
