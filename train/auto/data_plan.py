"""Choose a planned run's `data` keys: its prompts, their batches, and where hidden states go."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from specdec.errors import SpecdecError
from specdec.ops.kv_cache import BLOCK_SIZE
from specdec.prompts.sources import SELF
from specdec.target.describe import inspect_target
from specdec.target.info import TargetInfo
from specdec.target.serving_files import load_chat_files
from specdec.train.auto.budget import (
    MAX_BATCH_PROMPTS,
    SPARE_SELF_PROMPTS,
    TimeSplit,
    batch_prompts,
)
from specdec.train.auto.rates import FULL_BATCH, RateSource
from specdec.train.auto.sample_cost import SampleCost
from specdec.train.auto.start_choice import layer_weights
from specdec.train.data.store import own_layout
from specdec.train.fit.head_init import HeadPlan
from specdec.train.resolve import ResolvedRecipe, Source

MAX_WRITER_SIZE = 0.25
"""A mapped head's old target writes the `self` prompts if it has at most this fraction of the
target's weights."""
MIN_TIMED_STORE_BYTES = 10**9
"""A smaller store stays in the system's file cache, so the disk's speed hardly matters."""


class DataPlan(NamedTuple):
    """The recipe with its `data` keys, the division of time that they follow from, and notes."""

    recipe: ResolvedRecipe
    split: TimeSplit
    cost: SampleCost
    lines: list[str]


@dataclass(frozen=True)
class DataPlanner:
    """Chooses the `data` keys of `recipe`, whose lengths, head and KV cache are chosen already.

    `disk_bytes` is the free space where the run folder will be.
    """

    recipe: ResolvedRecipe
    info: TargetInfo
    head_plan: HeadPlan
    rates: RateSource
    disk_bytes: float
    on_cpu: bool

    def plan(self, seconds: float, cost: SampleCost) -> DataPlan:
        """Divide `seconds` between generation and training, and set the `data` keys to match.

        Hidden states are stored if they fit in half of the free disk space, unless writing and
        reading them is slower than computing them again in each epoch.
        """
        data = self.recipe.data
        writer = self._prompt_writer()
        cost = replace(cost, max_new_tokens=data.max_new_tokens)
        if writer:
            cost = replace(cost, writer_size=layer_weights(writer) / layer_weights(self.info))

        stored = data.features != "online"
        split, cost = self._split(seconds, cost, stored)
        token_bytes = own_layout(self.recipe, self.info, self.head_plan.config.taps).row_bytes
        store_bytes = split.count * (cost.prompts.mean_length + data.max_new_tokens) * token_bytes
        may_choose = data.features == "auto"
        lines = []
        if may_choose and store_bytes >= self.disk_bytes / 2:
            stored = False
        elif stored and store_bytes > MIN_TIMED_STORE_BYTES:
            disk = self.rates.disk(self.recipe.output)
            on_disk = cost.on_disk(disk, token_bytes) if disk else cost
            if may_choose and on_disk.total(split.epochs, True) > cost.total(split.epochs, False):
                stored = False
                lines.append("Hidden states are recomputed, as that is faster than this disk.")
            else:
                cost = on_disk
        split, cost = self._split(seconds, cost, stored)

        keys: dict[str, Any] = {"data.features": "store" if stored else "online"}
        keys |= self._batch_keys(split, cost)
        recipe = self.recipe
        if split.self_prompts:
            keys["data.prompt_writer"] = writer.name if writer else None
            if data.base_temperature:
                keys["data.completions_per_prompt"] = split.completions_per_prompt
            if SELF not in data.prompts:
                # The plan's list begins with the user's sources, and so takes their key's place.
                recipe = recipe.without_key(Source.OVERRIDE, "data.prompts")
                keys["data.prompts"] = [*data.prompts, SELF]
        return DataPlan(recipe.with_keys(Source.PLAN, keys), split, cost, lines)

    def _split(
        self, seconds: float, cost: SampleCost, stored: bool
    ) -> tuple[TimeSplit, SampleCost]:
        """Divide the time, and return that with the cost at the batch size that it leads to."""
        data = self.recipe.data
        may_add_self = not (cost.prompts.user_count and (data.keep_answers or data.weights))
        options = (stored, may_add_self, data.limit, bool(self.head_plan.start))
        capacity = self._cache_capacity(cost)
        at_full_batch = replace(cost, batch_size=min(capacity, FULL_BATCH))
        count = TimeSplit.of(seconds, at_full_batch, *options).count
        cost = replace(cost, batch_size=min(capacity, self._batch_prompts(count, cost)))
        return TimeSplit.of(seconds, cost, *options), cost

    def _cache_capacity(self, cost: SampleCost) -> int:
        """Return how many requests the KV cache holds, if all reach their limit."""
        data = self.recipe.data
        prompts = cost.prompts
        # A request's first and last blocks are partly empty, or copies.
        own_tokens = prompts.mean_length - prompts.prefix_length + data.max_new_tokens
        free_tokens = data.batch_tokens - prompts.prefix_length
        return max(1, int(free_tokens / (own_tokens + 2 * BLOCK_SIZE)))

    def _batch_prompts(self, count: int, cost: SampleCost) -> int:
        """Return how many of `count` prompts one process generates together."""
        # A closed thought that has left the cache is prefilled again, which a CPU cannot afford.
        must_stay_cached = self.on_cpu and self.recipe.data.max_thought_tokens
        largest = self._cache_capacity(cost) if must_stay_cached else MAX_BATCH_PROMPTS
        return batch_prompts(count, cost.processes, min(largest, MAX_BATCH_PROMPTS))

    def _batch_keys(self, split: TimeSplit, cost: SampleCost) -> dict[str, Any]:
        """Return the keys for the number of prompts, their shards and batches, and their time."""
        recipe = self.recipe
        batch_size = self._batch_prompts(split.count, cost)
        keys = split.data_keys(batch_size, self._spare_prompts(split, cost))
        shard_size = recipe.with_keys(Source.PLAN, keys).data.shard_size
        return keys | {"data.batch_shards": max(1, batch_size // shard_size)}

    def _spare_prompts(self, split: TimeSplit, cost: SampleCost) -> int:
        """Return how many more prompts to take, in case completions are shorter than expected.

        A small source of the user's gives up to as many again. A large one takes long to read.
        """
        if self.recipe.data.limit or self.recipe.train.max_steps:
            return 0
        if split.self_prompts:
            return 0 if cost.writer_size is None else math.ceil(SPARE_SELF_PROMPTS * split.count)
        unused = cost.prompts.user_count - split.user_prompts
        return 0 if math.isinf(unused) else int(min(unused, split.user_prompts))

    def _prompt_writer(self) -> TargetInfo | None:
        """Return the model that writes the `self` prompts, or None for the target itself."""
        if self.recipe.is_set_by_user("data.prompt_writer"):
            name = self.recipe.data.prompt_writer
            return inspect_target(name) if name else None
        mapping = self.head_plan.mapping
        if mapping is None:
            return None
        old_info = mapping.old_info
        if layer_weights(old_info) > MAX_WRITER_SIZE * layer_weights(self.info):
            return None
        # The key names no revision, and an offline cache may lack the newest one.
        with suppress(SpecdecError):
            writer = inspect_target(old_info.name)
            if load_chat_files(writer).tokenizer.chat_template:
                return writer
        return None
