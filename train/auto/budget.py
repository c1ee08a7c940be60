"""Divide a time budget between generating completions and training, and size the run to it.

This is arithmetic on measured speeds. Nothing here touches a model.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from specdec.train.auto.rates import FULL_BATCH
from specdec.train.auto.sample_cost import MIN_EPOCHS, SampleCost

TARGET_EPOCHS = 4
"""The passes over the samples to aim for. Generating a token costs several times as much as
training on it, and repeats still help."""
MIN_GENERATION_FRACTION = 0.25
MAX_GENERATION_FRACTION = 0.45
"""The bounds on generation's part of the time. It gets less if the prompts run out, or if training
could not make `MIN_EPOCHS` passes."""
MAX_CONTINUED_GENERATION_FRACTION = 0.85
"""The upper bound for a head that does not start from random weights. It soon learns what a few
completions have to teach, and then only memorises them."""
TARGET_STEPS = 1200
"""Batches are sized to give this many optimiser steps, within the two bounds below."""
MIN_BATCH_TOKENS = 1024
MAX_BATCH_TOKENS = 131072
VALIDATIONS = 6
MAPPED_VALIDATIONS = 4
HELD_OUT_SAMPLES = 40
VERDICT_SAMPLES = 8
"""The held-out prompts to aim at, so that enough for a verdict remain after chance and skips."""
MIN_BATCHES = 2
MAX_BATCHES = 8
"""Each process generates in this many batches or more. The first one's time sizes the last."""
MAX_BATCH_PROMPTS = 1024
SHARDS_PER_BATCH = 16
MIN_SHARD_SIZE = 4
SPARE_SELF_PROMPTS = 0.25
"""Where `self` prompts cost next to nothing, a run takes this fraction more than it should need."""
USER_SHARE = 0.25
MAX_COMPLETIONS_PER_PROMPT = 32
"""The user's prompts are completed again, up to this often, until they have `USER_SHARE`."""
MAPPING_ITERATIONS = 4
MIN_PROMPTS = 16
MAX_SELF_PROMPTS = 100_000
"""More `self` prompts than this would only repeat their openings."""


def clamp(value: float, low: float, high: float) -> float:
    """Return `value` limited to the range from `low` to `high`. If those cross, `low` wins."""
    return max(low, min(value, high))


def to_minutes(seconds: float) -> float:
    """Convert seconds to minutes for a recipe: rounded to two decimals, and at least 0.01."""
    return max(0.01, round(seconds / 60, 2))


def size_keys(tokens: float, processes: int) -> dict[str, Any]:
    """Return the completion length, draft vocabulary and batch size, as recipe keys.

    `tokens` is about how many the run has time to generate. A small run needs many completions
    more than it needs long ones.
    """
    if tokens < 1e6:
        max_new_tokens, draft_vocab = 128, 8192
    elif tokens < 1e7:
        max_new_tokens, draft_vocab = 256, 16384
    else:
        max_new_tokens, draft_vocab = 1024, 32000
    return {
        "data.max_new_tokens": max_new_tokens,
        "head.draft_vocab": draft_vocab,
        "train.batch_tokens": round(batch_tokens_for(TARGET_EPOCHS * tokens, processes)),
    }


def batch_tokens_for(total_tokens: float, processes: int) -> float:
    """Return the batch size, within its bounds, that trains on `total_tokens` in `TARGET_STEPS`."""
    return clamp(total_tokens / TARGET_STEPS, MIN_BATCH_TOKENS * processes, MAX_BATCH_TOKENS)


def loss_vocabulary(draft_vocab_size: int, batch_tokens: int) -> int | None:
    """Return `train.loss_vocab`, the number of tokens that a step's sampled softmax covers.

    It is a quarter of the draft vocabulary, or twice the batch if that is larger. It is None, for
    the whole vocabulary, if that would be over half of it, and so would save little.
    """
    size = max(draft_vocab_size // 4, 2 * batch_tokens)
    return size if size <= draft_vocab_size // 2 else None


def learning_rate(hidden_size: int, steps: float) -> float:
    """Return Muon's peak learning rate for a new head. It falls with the size and with the steps.

    The formula is fitted to the published 1e-3 at a hidden size of 4,096, and to the rate that
    trained best at 576. The result has two significant digits.
    """
    short_run_factor = clamp((TARGET_STEPS / steps) ** 0.35, 1, 2)
    rate = 1e-3 * (4096 / hidden_size) ** 0.75 * short_run_factor
    return float(f"{rate:.1e}")


def batch_prompts(count: int, processes: int, largest: int) -> int:
    """Return how many of a run's `count` prompts one process generates together, up to `largest`.

    It is a little over an equal part, so that a machine that is faster than planned needs no
    further batch.
    """
    per_process = count / processes
    batches = int(clamp(per_process / FULL_BATCH, MIN_BATCHES, MAX_BATCHES))
    return min(largest, math.ceil(1.1 * per_process / batches))


@dataclass(frozen=True)
class TimeSplit:
    """How many prompts a run takes, and how it divides its time."""

    user_prompts: int
    self_prompts: int
    self_prompt_seconds: float
    generation_seconds: float
    training_seconds: float
    epochs: float
    mapping_seconds: float = 0.0

    @property
    def count(self) -> int:
        """The number of prompts of both kinds."""
        return self.user_prompts + self.self_prompts

    @classmethod
    def of(
        cls,
        seconds: float,
        cost: SampleCost,
        stored: bool,
        may_add_self: bool,
        limit: int | None,
        continued: bool = False,
    ) -> "TimeSplit":
        """Divide `seconds` between generation, mapping and training, aiming at `TARGET_EPOCHS`.

        `stored` says whether hidden states are stored and not recomputed in each epoch.
        `may_add_self` lets `self` prompts follow the user's, and `limit` is a number of prompts
        that the user has set. A `continued` head does not start from random weights. A mapped one
        aims at its mapping's `epochs`, and spends all other time on completions.
        """
        max_generation = MAX_CONTINUED_GENERATION_FRACTION if continued else MAX_GENERATION_FRACTION
        mapping_seconds = 0.0
        # The time to map depends on the number of samples, and the reverse. This soon settles.
        for _ in range(MAPPING_ITERATIONS):
            remaining = max(seconds - mapping_seconds, seconds / 4)
            split = cls._without_mapping(
                remaining, cost, stored, may_add_self, limit, max_generation
            )
            mapping_seconds = cost.mapping_seconds(split.count, stored)
        return replace(split, mapping_seconds=mapping_seconds)

    @classmethod
    def _without_mapping(
        cls,
        seconds: float,
        cost: SampleCost,
        stored: bool,
        may_add_self: bool,
        limit: int | None,
        max_generation: float,
    ) -> "TimeSplit":
        """Divide `seconds` as `of` does. Generation gets at most the fraction `max_generation`."""
        training_cost = cost.training(stored)
        user_cost = cost.generation + cost.image_encoding
        ideal_fraction = user_cost / (user_cost + TARGET_EPOCHS * training_cost)
        max_fraction = user_cost / (user_cost + MIN_EPOCHS * training_cost)
        fraction = clamp(ideal_fraction, MIN_GENERATION_FRACTION, max_generation)
        if cost.mapping:
            mapped_fraction = user_cost / (user_cost + cost.mapping.epochs * training_cost)
            fraction = max_generation = max(max_generation, mapped_fraction)
        generation_budget = seconds * min(fraction, max_fraction)

        wanted = limit or max(MIN_PROMPTS, generation_budget / user_cost)
        user_prompts = int(min(cost.prompts.user_count, wanted))
        # All of the user's prompts come before any `self` prompt.
        takes_all = user_prompts == cost.prompts.user_count
        spare_seconds = generation_budget - user_prompts * user_cost if takes_all else 0
        affordable = min(
            MAX_SELF_PROMPTS, int(spare_seconds / (cost.generation + cost.self_prompt))
        )
        if not may_add_self:
            self_prompts = 0
        elif limit:
            self_prompts = max(0, limit - user_prompts)
        else:
            self_prompts = max(0, affordable, MIN_PROMPTS - user_prompts)

        self_prompt_seconds = self_prompts * cost.self_prompt
        generation_seconds = user_prompts * user_cost + self_prompts * cost.generation
        training_seconds = max(
            seconds - self_prompt_seconds - generation_seconds,
            (1 - max_generation) * seconds,
        )
        return cls(
            user_prompts,
            self_prompts,
            self_prompt_seconds,
            generation_seconds,
            training_seconds,
            epochs=training_seconds / training_cost / (user_prompts + self_prompts),
        )

    @property
    def completions_per_prompt(self) -> int:
        """How often to complete each of the user's prompts, so that `self` does not drown them."""
        if not (self.user_prompts and self.self_prompts):
            return 1
        return int(
            clamp(USER_SHARE * self.count / self.user_prompts, 1, MAX_COMPLETIONS_PER_PROMPT)
        )

    def with_epochs(self, epochs: float) -> "TimeSplit":
        """Return the split with its training shortened or lengthened to this many passes."""
        seconds = self.training_seconds * epochs / self.epochs
        return replace(self, epochs=epochs, training_seconds=seconds)

    def data_keys(self, batch_size: int, spare_prompts: int) -> dict[str, Any]:
        """Return the recipe's `data` keys for this many prompts and this much generation time.

        `batch_size` prompts are generated together. The run gets `spare_prompts` more than it
        should need. If there are any, the clock ends generation.
        """
        # An estimate can be low, so generation may take some of the training's time.
        slack_seconds = min(self.generation_seconds / 4, self.training_seconds / 2)
        if spare_prompts or self.mapping_seconds:
            slack_seconds = 0
        num_shards = int(clamp(batch_size / MIN_SHARD_SIZE, 1, SHARDS_PER_BATCH))
        shard_size = max(1, batch_size // num_shards)
        return {
            "data.limit": self.count + spare_prompts,
            "data.validation": self._held_out_share(),
            "data.shard_size": shard_size,
            "data.max_minutes": to_minutes(self.generation_seconds + slack_seconds),
        }

    def _held_out_share(self) -> float:
        """Return `data.validation`. A few prompts of the user's give up more, to get a verdict."""
        for_verdict = VERDICT_SAMPLES / self.user_prompts if self.user_prompts else 0
        largest = clamp(for_verdict, 0.1, 0.2)
        return round(clamp(HELD_OUT_SAMPLES / self.count, 0.005, largest), 3)

    def train_keys(
        self, sample_tokens: float, processes: int, peak_rate: Callable[[float], float]
    ) -> dict[str, Any]:
        """Return the recipe's `train` keys: time limit, batch size, learning rate and intervals.

        `peak_rate` gives the learning rate for a number of steps.
        """
        total_tokens = self.epochs * self.count * sample_tokens
        batch_tokens = 256 * round(batch_tokens_for(total_tokens, processes) / 256)
        steps = max(1, total_tokens / max(batch_tokens, sample_tokens))
        validations = MAPPED_VALIDATIONS if self.mapping_seconds else VALIDATIONS
        checkpoint_seconds = clamp(self.training_seconds / VALIDATIONS, 60, 600)
        return {
            "train.max_minutes": to_minutes(self.training_seconds),
            "train.batch_tokens": batch_tokens,
            "train.lr": float(f"{peak_rate(steps):.1e}"),
            "train.validation_steps": math.ceil(steps / validations),
            "train.checkpoint_minutes": to_minutes(checkpoint_seconds),
        }
