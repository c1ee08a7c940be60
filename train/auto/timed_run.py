"""The run of `specdec train MODEL`: plan it, or take up the one in its folder, and end on time."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

from specdec.errors import SpecdecError
from specdec.prompts.sources import SELF
from specdec.publish.records import recipe_file
from specdec.report.model import Report
from specdec.support.terminal import quietly
from specdec.target.info import describe_target
from specdec.train.auto.budget import minutes as in_minutes
from specdec.train.auto.plan import DRAFTS, OWN_BUDGETS, Planner
from specdec.train.fit.loop import Trainer
from specdec.train.pipeline import STAGES, Run
from specdec.train.recipe import Recipe
from specdec.train.recipe_io import build_recipe, load_recipe, no_recipe
from specdec.train.run_folder import RUN_FORMAT, default_folder, save_recipe

log = logging.getLogger(__name__)

DEFAULT_MINUTES, MOST_MINUTES = 30, 100_000
LEAST_SHARE = 0.25
"""Training keeps this much of its planned time, however late the answers were."""


class TimedRun(Run):
    """With a `deadline`, training gets whatever time the answers have left."""

    def __init__(self, recipe: Recipe, stages: Sequence[str], minutes: float | None, deadline: float | None) -> None:
        super().__init__(recipe, stages)
        self.deadline, self.notes = deadline, {} if minutes is None else {"minutes": minutes}

    def trainer(self) -> Trainer:
        if self.deadline is not None:
            least = LEAST_SHARE * 60 * (self.recipe.train.max_minutes or 0)
            left = in_minutes(max(self.dist.all_gather([self.deadline - perf_counter()])[0], least))
            train = self.recipe.train.model_copy(update={"max_minutes": left})
            self.recipe = self.recipe.model_copy(update={"train": train})
            if self.dist.is_main:
                save_recipe(self.recipe)
        return super().trainer()


class ModelJob:
    """`started` is when the command began, on the clock of `perf_counter`."""

    def __init__(
        self, model: str, minutes: float | None, overrides: Mapping[str, Any], stages: Sequence[str], started: float
    ) -> None:
        if minutes is not None and not 0 < minutes <= MOST_MINUTES:
            raise SpecdecError(f"--minutes is {minutes:g}. Give more than 0, and at most {MOST_MINUTES:,}.")
        if "target.model" in overrides:
            raise SpecdecError(f"The target is named twice: as {model}, and by --target.model. Name it once.")
        named = build_recipe({"output": "unused", "target.model": model}, overrides).target
        self.base = {"output": str(default_folder(named)), "target.model": model}
        self.given, self.overrides = build_recipe(self.base, overrides), overrides
        self.minutes, self.stages, self.started, target = minutes, stages, started, self.given.target
        if self.given.data.samples:
            raise SpecdecError("data.samples leaves no data to plan. Use it with a recipe, such as that run's own.")
        try:
            self.info = describe_target(model, target.revision, target.adapter)
        except SpecdecError as error:
            if Path(model).expanduser().is_dir():
                raise
            raise SpecdecError(f"{error} {no_recipe(model)}") from error

    def estimate(self) -> list[str]:
        """For `--dry-run`. Planning loads the target, to time it."""
        run, lines = self._prepare()
        return [*lines, *run.estimate()]

    def execute(self) -> Report | None:
        run, lines = self._prepare()
        for line in lines:
            log.info("%s", line)
        return run.execute()

    def _prepare(self) -> tuple[TimedRun, list[str]]:
        stages, saved = self.stages, recipe_file(self.given.output)
        if saved.exists():
            return self._resumed(saved, stages)
        minutes = self.minutes or DEFAULT_MINUTES
        deadline = self.started + 60 * minutes
        follows_clock = stages == STAGES and OWN_BUDGETS.isdisjoint(self.overrides)
        if self.given.data.features == "server":
            recipe = build_recipe(self.base | _unprobed_keys(minutes), self.overrides)
            run = TimedRun(recipe, stages, minutes, deadline if follows_clock else None)
            return run, [f"A server is not timed beforehand, so its answers get up to a third of {minutes:g} minutes."]
        self.info.require_supported()
        planner = Planner(self.info, self.base, self.overrides)
        with quietly():
            Run(planner.recipe(), stages).require_earlier_work()  # So that no mistake waits for the weights.
        target = planner.load()
        choice = planner.choose(target, deadline)
        run = TimedRun(choice.recipe, stages, minutes, deadline - choice.closing_seconds if follows_clock else None)
        run.target = target
        for warning in choice.warnings:
            log.warning("%s", warning)
        chosen = [f"  {key}: {value}" for key, value in sorted(choice.keys.items())]
        return run, [f"The plan for --minutes {minutes:g}, which the run saves as {saved}:", *chosen, *choice.forecast]

    def _resumed(self, saved: Path, stages: Sequence[str]) -> tuple[TimedRun, list[str]]:
        """More minutes than before make the answers and the training longer, in proportion."""
        overrides = {**self.base, **self.overrides, "output": self.given.output}
        earlier, record = load_recipe(saved), saved.with_name("run.json")
        if SELF in earlier.data.prompts and "data.prompts" in overrides:
            overrides["data.prompts"] = list(dict.fromkeys([*self.given.data.prompts, SELF]))
        before = RUN_FORMAT.read(record).get("minutes") if record.exists() else None
        if self.minutes not in (None, before):
            overrides = _longer(earlier, before, self.minutes or 0) | overrides
        run = TimedRun(load_recipe(saved, overrides), stages, self.minutes or before, None)
        return run, [f"Going on with {saved}. For a new plan, give another --output."]


def _unprobed_keys(minutes: float) -> dict[str, Any]:
    """The plan for `data.features: server`, where the clock alone decides how many answers there are."""
    data = {"shard_size": 256, "max_minutes": in_minutes(20 * minutes)}
    train = {"depth": DRAFTS + 1, "max_minutes": in_minutes(40 * minutes)}
    return {f"{name}.{key}": value for name, keys in (("data", data), ("train", train)) for key, value in keys.items()}


def _longer(recipe: Recipe, before: Any, minutes: float) -> dict[str, Any]:
    data, answering, training = recipe.data, recipe.data.max_minutes, recipe.train.max_minutes
    if not (isinstance(before, int | float) and data.limit and answering and training):
        raise SpecdecError(
            f"{recipe.output} was last run from a recipe. Leave out --minutes, or give another --output."
        )
    if minutes < before:
        raise SpecdecError(
            f"{recipe.output} was planned for {before:g} minutes. Give that or more to go on with it, or start a new "
            "run with another --output."
        )
    factor = 1 + (minutes - before) / (answering + training)
    times = {"data.max_minutes": factor * answering, "train.max_minutes": factor * training}
    return {"data.limit": math.ceil(factor * data.limit), **{key: in_minutes(60 * x) for key, x in times.items()}}
