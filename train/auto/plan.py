"""Choose a recipe for a target and a time budget, and say what to expect of it. The user's own keys always win."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, TypeVar

from specdec.heads.dflash import DFlashHead
from specdec.heads.io import find_head, find_native_head
from specdec.heads.kinds import chosen_kind
from specdec.heads.mtp_checkpoint import MissingMtp
from specdec.prompts.sources import SELF
from specdec.support.hardware import pick_dtype
from specdec.support.terminal import quietly
from specdec.target.info import TargetInfo
from specdec.target.model import Target
from specdec.train.auto import budget, probe
from specdec.train.auto.budget import Split, Work
from specdec.train.auto.memory import gpus_for, memory_keys
from specdec.train.auto.survey import survey_prompts, survey_room
from specdec.train.checks.footprint import Footprint, Shapes, footprint
from specdec.train.data.answer_sources import load_for_run
from specdec.train.data.limits import PromptStats, pack_limits
from specdec.train.data.store import own_layout
from specdec.train.distributed import Distributed
from specdec.train.fit.for_engines import engine_faults, keys_for_engines
from specdec.train.fit.head_init import HeadPlan, inherit
from specdec.train.guards import TO_ANSWER, TO_TRAIN, explaining_compilation, explaining_memory
from specdec.train.objectives import objective_class
from specdec.train.recipe import RANDOM, USUAL_LONGEST_PROMPT, Recipe
from specdec.train.recipe_io import build_recipe

log = logging.getLogger(__name__)

T = TypeVar("T")

DRAFTS = 4
DEAR_ROUND = 1.4
"""In plain steps. Where a round costs more, a draft of half the length often pays better, so that is measured too."""
FILLED = 0.9
"""The share of its limit that an answer is expected to reach, up to `USUAL_ANSWER` tokens."""
USUAL_ANSWER = 512
CPU_CACHE_TOKENS, CPU_ANCHORS = 32768, 64
LOOSE_SHARE = 0.02
"""Of the budget, for the trial, the last validation and saving."""
PAYING_TOKENS = 200
"""For each unit of width: the training tokens after which SmolLM2-135M's head reached an accept length of 1.5."""
GAIN_OF_DOUBLING = 0.22
MANY_PASSES = 20
OWN_BUDGETS = {"train.max_minutes", "train.max_steps", "train.epochs"}


@dataclass
class PlannedKey:
    recipe: Recipe
    keys: dict[str, Any]
    """Those that were chosen, and not given."""
    forecast: list[str]
    warnings: list[str]
    closing_seconds: float
    """What must be left when training ends."""


class Planner:
    """Every process must plan, since the probe trains together. All take the main one's findings."""

    def __init__(self, info: TargetInfo, base: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
        self.info, self.keys, self.overrides = info, dict(base), dict(overrides)
        given = self.recipe()
        self.dist = Distributed(cpu=given.target.device == "cpu")
        self.on_cpu, self.dtype = self.dist.device.type == "cpu", pick_dtype(given.target.dtype, self.dist.device)
        self.room = self._agreed(survey_room(self.dist.device, given.output))
        self.for_engines: dict[str, Any] = {}
        self._choose_head(given)
        self.prompts = self._agreed(survey_prompts(self.recipe(), info))
        if math.isinf(self.prompts.own):  # The memory is planned for the prompts that were surveyed.
            self.keys["data.max_length"] = max(USUAL_LONGEST_PROMPT, 1 << (self.prompts.longest - 1).bit_length())
        # Plain prompts are served greedily, and a head for that learns best from calm answers.
        self.keys["data.default_temperature"] = 0.5
        self.keys["target.gpus"] = gpus_for(self._footprint({}).target, self.room.memory, self.room.gpus)

    def recipe(self, more: Mapping[str, Any] | None = None) -> Recipe:
        return inherit(build_recipe(self.keys | dict(more or {}), self.overrides))

    def load(self) -> Target:
        keys = self.recipe().target
        return load_for_run(keys, self.info, self.dtype, self.dist.target_devices(keys.gpus))

    def choose(self, target: Target, deadline: float) -> PlannedKey:
        """`deadline` is on the clock of `perf_counter`."""
        log.info("Timing this machine, to plan the run.")
        processes, whole = self.dist.world_size, self._left(deadline)
        with explaining_memory("timing answers", TO_ANSWER):
            speeds = self._agreed(probe.time_answering(target))
            typical, vision = self.prompts.typical_image, target.vision
            image = self._agreed(vision.seconds_to_encode(typical) if vision and typical else 0.0)
        self.keys |= budget.size_keys(whole / 3 * speeds.writing * processes, processes)
        continues = self.recipe().head.init not in (None, RANDOM)
        if continues or "head.draft_vocab" in chosen_kind(self.recipe().head.kind).defaults:
            del self.keys["head.draft_vocab"]
        self.keys |= self.for_engines
        self._narrow_the_loss()
        self._fit_memory()
        recipe = self.recipe()
        plan, prompt = self._head_plan(recipe), math.ceil(self.prompts.mean)
        answer = self.prompts.kept_answer or min(FILLED * recipe.data.max_new_tokens, USUAL_ANSWER)
        answer = max(3, math.ceil(min(answer, recipe.data.max_new_tokens, self.info.context - prompt)))
        with explaining_memory("timing a training step", TO_TRAIN), explaining_compilation():
            rounds = self._agreed(probe.time_rounds(target, plan, recipe.eval.draft_tokens[0]))
            trained = self._agreed(probe.time_training(recipe, self.dist, target, plan, prompt, answer))
        self.dist.accelerator.free_memory()
        work, passes = Work(self.prompts, answer, speeds, trained, processes, image), 1.0 + bool(self.prompts.own)
        if rounds.cost > DEAR_ROUND and plan.kind.drafter == "sequential" and "eval.draft_tokens" not in self.overrides:
            self.keys["eval.draft_tokens"], passes = [DRAFTS, DRAFTS // 2], 2 * passes
        # Each timing, warm-up and sampled replay encodes its images again. Half of the prompts are the user's.
        reading = prompt / speeds.reading + self.prompts.images * image * 3 / 4
        count, length, closing = budget.evaluation_size(whole, rounds, reading, passes * (1 + bool(plan.start)))
        self.keys |= {"eval.limit": count, "eval.max_new_tokens": length}
        seconds = max(self._left(deadline) - closing - LOOSE_SHARE * whole, whole / 4)
        split = self._split(seconds, work, recipe, own_layout(recipe, self.info, plan.config.taps).row_bytes)
        self.keys |= split.train_keys(prompt + answer, self.info.width, processes, bool(plan.start))
        self._narrow_the_loss()
        self._fit_memory()
        keys = {key: value for key, value in self.keys.items() if key not in self.overrides}
        split = self._within_own_budget(split, prompt + answer)
        lines, warnings = self._forecast(split, answer, rounds, image, closing, bool(plan.start))
        return PlannedKey(self.recipe(), keys, lines, warnings, closing + LOOSE_SHARE * whole)

    def _choose_head(self, given: Recipe) -> None:
        self.keys |= {"eval.prompts": "builtin:chat+math+code", "eval.draft_tokens": DRAFTS}
        if given.head.init not in (None, RANDOM):
            start = find_head(str(given.head.init), given.head.allow_pickle)
            self.keys["head.kind"] = start.config.specdec.kind
            return
        kind = "mtp" if self._takes_own_mtp(given) else "eagle3"
        self.for_engines = keys_for_engines(given.choosing({"head.kind": kind}), self.info)
        self.keys |= {"head.kind": kind, **self.for_engines}
        if self.on_cpu:
            self.keys |= {"head.dtype": "bfloat16", "train.muon_steps": 3}
        if self.recipe().head.kind in ("eagle3", "mtp"):
            cheaply = {"train.depth": DRAFTS, "train.keep_ratio": 0.5, "train.keep_floor": 0.1}
            self.keys |= cheaply if self.on_cpu else {"train.depth": DRAFTS + 1}
        elif self.on_cpu and issubclass(chosen_kind(self.recipe().head.kind), DFlashHead):
            self.keys["train.max_anchors"] = CPU_ANCHORS

    def _takes_own_mtp(self, given: Recipe) -> bool:
        if given.head.init == RANDOM or given.is_set("head.kind"):
            return False
        try:
            found = find_native_head(self.info)
        except MissingMtp:
            log.warning("%s lacks the MTP weights that its config promises, so it gets a new head.", self.info.name)
            return False
        return found is not None and not engine_faults(given.choosing({"head.kind": "mtp"}), self.info)

    def _split(self, seconds: float, work: Work, recipe: Recipe, row_bytes: int) -> Split:
        data = recipe.data
        fills = not (self.prompts.own and (data.keep_answers or data.weights))
        split = Split.of(seconds, work, data.features != "online", fills, data.limit)
        # A store saves reading every sample again in each pass.
        stored = split.count * (self.prompts.mean + data.max_new_tokens) * row_bytes < self.room.disk / 2
        if not stored and data.features == "auto":
            split = Split.of(seconds, work, False, fills, data.limit)
        self.keys |= {"data.features": "store" if stored else "online", **split.data_keys(work.processes)}
        if split.written and SELF not in data.prompts:
            self.overrides.pop("data.prompts", None)
            self.keys["data.prompts"] = [*data.prompts, SELF]
        return split

    def _within_own_budget(self, split: Split, sample_tokens: int) -> Split:
        """Shorten the training that is forecast to the steps, epochs or minutes that the user has set."""
        keys = self.recipe().train
        limits = [keys.epochs or math.inf]
        if keys.max_steps:
            limits.append(keys.max_steps * keys.batch_tokens / (split.count * sample_tokens))
        else:
            limits.append(split.passes * 60 * keys.max_minutes / split.training if keys.max_minutes else math.inf)
        passes = split.passes if self.overrides.keys().isdisjoint(OWN_BUDGETS) else min(limits)
        return replace(split, passes=passes, training=split.training * passes / split.passes)

    def _narrow_the_loss(self) -> None:
        """On a CPU the output layer is the dearest part of a step."""
        recipe = self.recipe()
        if self.on_cpu and "loss_vocab" in objective_class(chosen_kind(recipe.head.kind)).optional_keys:
            plan = self._head_plan(recipe)
            narrowed = None if plan.start and plan.kind.vocabulary_tensors else recipe.head.draft_vocab
            vocabulary = min(narrowed or self.info.vocab_size, plan.config.draft_vocab_size)
            self.keys["train.loss_vocab"] = budget.loss_vocabulary(vocabulary, recipe.train.batch_tokens)

    def _fit_memory(self) -> None:
        most = CPU_CACHE_TOKENS if self.on_cpu else 2**19
        plan = self._head_plan(self.recipe())
        narrows = plan.start is None and "intermediate_size" in plan.kind.recipe_keys
        self.keys |= memory_keys(self._footprint, self.room.memory, most, 3 * self.info.width // 2 if narrows else None)

    def _footprint(self, more: Mapping[str, Any]) -> Footprint:
        recipe, prompts = self.recipe(more), self.prompts
        plan, count = self._head_plan(recipe), recipe.data.limit or 2**20
        stats = PromptStats(count, math.ceil(count * prompts.mean), prompts.longest)
        block = objective_class(plan.kind).block_rows(plan.config)
        limits = pack_limits(recipe, stats, self.info.context, block, self.dist.world_size)
        shapes = Shapes(
            self.info, plan.config, self.dtype, self.dist.target_devices(recipe.target.gpus), prompts.largest_image
        )
        return footprint(recipe, shapes, stats, limits, self.dist)

    def _forecast(
        self, split: Split, answer: int, rounds: probe.Rounds, image: float, closing: float, continued: bool
    ) -> tuple[list[str], list[str]]:
        tokens, asking = split.passes * split.count * answer, split.prompting + split.answering
        lines = [
            f"Time: about {asking / 60:.1f} minutes for {split.count:,} answers ({split.own:,} to your prompts, "
            f"{split.written:,} to the target's own), {split.training / 60:.1f} for {split.passes:.1f} passes over "
            f"them, which train on {tokens:,.0f} tokens, and {closing / 60:.1f} to measure the head.",
            f"A round costs about {rounds.cost:.1f} plain steps here, so the head pays from that accept length on.",
        ]
        if image:
            lines.append(f"An image takes {image:.2g} seconds to encode, which no head makes shorter.")
        needed = PAYING_TOKENS * self.info.width * 2 ** (min(rounds.cost - 1.5, 3) / GAIN_OF_DOUBLING)
        warnings = []
        if tokens < needed and not continued and split.passes <= MANY_PASSES:
            enough = math.ceil((asking + split.training) / 60 * needed / tokens) + 1
            warnings.append(
                f"This budget is probably too small to pay: by a rule of thumb, a head for this target needs "
                f"{needed:,.0f} training tokens. Give --minutes {enough:,} or more, or use a faster machine."
            )
        if split.passes > MANY_PASSES:
            warnings.append(
                f"There is too little data for this budget: each answer would be trained on {split.passes:,.0f} times. "
                "Give more prompts, or fewer --minutes."
            )
        return lines, warnings

    def _head_plan(self, recipe: Recipe) -> HeadPlan:
        with quietly():
            return HeadPlan(recipe, self.info)

    def _left(self, deadline: float) -> float:
        return self._agreed(max(1.0, deadline - perf_counter()))

    def _agreed(self, own: T) -> T:
        return self.dist.all_gather([own])[0]
