"""Run `specdec train MODEL`: plan a run or resume the one in its folder, and end on time."""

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
from specdec.support.terminal import is_verbose, suppress_logs
from specdec.target.describe import describe_target
from specdec.train.auto.budget import to_minutes
from specdec.train.auto.plan import Planner
from specdec.train.auto.probe import Probe
from specdec.train.auto.start_search import DRAFT_TOKENS
from specdec.train.auto.thinking import untimed_keys
from specdec.train.auto.train_plan import user_sets_training_budget
from specdec.train.checks.run_sizes import MIN_TRAINING_FRACTION, Deadline
from specdec.train.distributed import Distributed
from specdec.train.pipeline import STAGES, Run
from specdec.train.recipe import Recipe
from specdec.train.recipe_io import load_recipe, missing_recipe_message
from specdec.train.resolve import ResolvedRecipe, Source, resolve
from specdec.train.run_estimate import estimate_lines
from specdec.train.run_folder import RUN_FORMAT, default_folder, save_recipe
from specdec.train.shared_folder import require_shared_folder

log = logging.getLogger(__name__)

DEFAULT_MINUTES = 30
MAX_MINUTES = 100_000


class TimedRun(Run):
    """A `Run` whose training lasts until `deadline`, a value of `time.perf_counter`.

    With a `deadline` of None, the recipe's own limits apply. `minutes` is the budget that the run
    was planned for, which is recorded in run.json.
    """

    def __init__(
        self,
        recipe: ResolvedRecipe,
        stages: Sequence[str],
        minutes: float | None,
        deadline: float | None,
    ) -> None:
        super().__init__(recipe, stages)
        self.deadline = deadline
        if minutes is not None:
            self.extra_record["minutes"] = minutes

    def planned_time(self) -> Deadline | None:
        """Return the planned time, and how much of it is kept for what follows training."""
        if self.deadline is None:
            return None
        seconds = 60 * self.extra_record["minutes"]
        return Deadline(seconds, seconds - (self.deadline - perf_counter()))

    def before_training(self) -> None:
        """Set `train.max_minutes` to the time until the deadline."""
        if self.deadline is not None:
            min_seconds = MIN_TRAINING_FRACTION * 60 * (self.recipe.train.max_minutes or 0)
            seconds_left = self.dist.broadcast(self.deadline - perf_counter())
            minutes = to_minutes(max(seconds_left, min_seconds))
            self.recipe = self.recipe.with_keys(Source.PLAN, {"train.max_minutes": minutes})
            if self.dist.is_main:
                save_recipe(self.recipe)


class ModelJob:
    """The work of `specdec train MODEL`, which `execute` carries out and `estimate` describes.

    `overrides` are the user's dotted recipe keys. `started` is the value of `time.perf_counter`
    when the command began, from which the `minutes` count.
    """

    def __init__(
        self,
        model: str,
        minutes: float | None,
        overrides: Mapping[str, Any],
        stages: Sequence[str],
        started: float,
    ) -> None:
        if minutes is not None and not 0 < minutes <= MAX_MINUTES:
            raise SpecdecError(
                f"--minutes is {minutes:g}. Give more than 0, and at most {MAX_MINUTES:,}."
            )
        if "target.model" in overrides:
            raise SpecdecError(
                f"The target is named twice: as {model}, and by --target.model. Name it once."
            )
        self.minutes = minutes
        self.stages = stages
        self.started = started
        # The default folder depends on the target's keys, so those are validated first.
        user_keys = {"target.model": model, **overrides}
        recipe = resolve({Source.PLAN: {"output": "unused"}, Source.OVERRIDE: user_keys})
        self.recipe = recipe.with_keys(Source.PLAN, {"output": str(default_folder(recipe.target))})
        """The recipe before planning: the user's keys and the run folder."""
        if recipe.data.samples:
            raise SpecdecError(
                "data.samples leaves no data to plan. Use it with a recipe, such as that run's own."
            )
        try:
            self.info = describe_target(model, recipe.target.revision, recipe.target.adapter)
        except SpecdecError as error:
            if Path(model).expanduser().is_dir():
                raise
            raise SpecdecError(f"{error} {missing_recipe_message(model)}") from error

    def estimate(self, json_file: Path | None = None) -> list[str]:
        """Return the plan and the lines of `--dry-run`. Planning loads the target, to time it."""
        run, plan_lines = self._create_run()
        return [*plan_lines, "", *estimate_lines(run, json_file, run.planned_time())]

    def execute(self) -> Report | None:
        """Log the plan, run its stages, and return the report as `Run.execute` does."""
        run, plan_lines = self._create_run()
        for line in plan_lines:
            log.info("%s", line)
        return run.execute()

    def recipe_for_server(self, minutes: float) -> ResolvedRecipe:
        """Return the recipe of a run of `minutes` whose target a server runs."""
        keys = {
            "data.shard_size": 256,
            "data.max_minutes": to_minutes(20 * minutes),
            "train.depth": DRAFT_TOKENS + 1,
            "train.max_minutes": to_minutes(40 * minutes),
            **untimed_keys(self.recipe, self.info),
        }
        return self.recipe.with_keys(Source.PLAN, keys)

    def _create_run(self) -> tuple[TimedRun, list[str]]:
        """Resume the run in the output folder or plan a new one; return it and lines about it."""
        require_shared_folder(self.recipe.output, Distributed(self.recipe.target.device == "cpu"))
        saved_recipe = recipe_file(self.recipe.output)
        if saved_recipe.exists():
            return self._resume(saved_recipe)
        minutes = self.minutes or DEFAULT_MINUTES
        if self.recipe.data.features == "server":
            return self._plan_for_server(minutes)
        return self._plan_by_timing(minutes)

    def _plan_by_timing(self, minutes: float) -> tuple[TimedRun, list[str]]:
        """Load and time the target, and return a run of `minutes` with the lines of its plan."""
        self.info.require_supported()
        planner = Planner(self.info, self.recipe)
        # A mistake should not have to wait for the weights to load.
        with suppress_logs():
            Run(planner.recipe, self.stages).check_prerequisites()
        target = planner.load_target()
        with Probe.showing_progress(target, planner.dist) as probe:
            planned = planner.choose(probe, self.started + 60 * minutes)
        deadline = self._training_deadline(minutes, planned.closing_seconds)
        run = TimedRun(planned.recipe, self.stages, minutes, deadline)
        run.target = target
        for warning in planned.warnings:
            log.warning("%s", warning)
        saved_recipe = recipe_file(self.recipe.output)
        heading = f"The plan for --minutes {minutes:g}, which the run saves as {saved_recipe}:"
        key_lines = _planned_key_lines(run.recipe) if is_verbose() else []
        return run, [heading, *key_lines, *planned.outlook]

    def _plan_for_server(self, minutes: float) -> tuple[TimedRun, list[str]]:
        """Return a run for `data.features: server`, in which the clock alone limits generation."""
        recipe = self.recipe_for_server(minutes)
        run = TimedRun(recipe, self.stages, minutes, self._training_deadline(minutes, 0))
        note = (
            "A server is not timed beforehand, "
            f"so its completions get up to a third of {minutes:g} minutes."
        )
        return run, [note]

    def _training_deadline(self, minutes: float, closing_seconds: float) -> float | None:
        """Return when training must end, or None for a single stage or the user's own budget."""
        if self.stages != STAGES or user_sets_training_budget(self.recipe):
            return None
        return self.started + 60 * minutes - closing_seconds

    def _resume(self, saved_recipe: Path) -> tuple[TimedRun, list[str]]:
        """Return the run of a saved recipe, extended if `--minutes` is larger than it was."""
        earlier = load_recipe(saved_recipe)
        overrides = self.recipe.layer(Source.OVERRIDE) | {"output": self.recipe.output}
        if SELF in earlier.data.prompts and "data.prompts" in overrides:
            overrides["data.prompts"] = list(dict.fromkeys([*self.recipe.data.prompts, SELF]))
        record = saved_recipe.with_name("run.json")
        earlier_minutes = RUN_FORMAT.read(record).get("minutes") if record.exists() else None
        if self.minutes is not None and self.minutes != earlier_minutes:
            overrides = _extended_budget_keys(earlier, earlier_minutes, self.minutes) | overrides
        recipe = load_recipe(saved_recipe, overrides)
        run = TimedRun(recipe, self.stages, self.minutes or earlier_minutes, None)
        return run, [f"Going on with {saved_recipe}. For a new plan, give another --output."]


def _planned_key_lines(recipe: ResolvedRecipe) -> list[str]:
    """Return a line for each key that the plan or the engines chose, and that is in effect."""
    chosen = recipe.layer(Source.PLAN) | recipe.layer(Source.ENGINES)
    return [
        f"  {key}: {value}"
        for key, value in sorted(chosen.items())
        if recipe.source(key) in (Source.PLAN, Source.ENGINES)
    ]


def _extended_budget_keys(recipe: Recipe, earlier_minutes: Any, minutes: float) -> dict[str, Any]:
    """Return the prompt count and time limits that extend a planned run to `minutes` in all.

    Generation and training grow in proportion. `earlier_minutes` is the budget in run.json. Raises
    if the run was not planned for a budget, or if the new one is smaller.
    """
    limit = recipe.data.limit
    data_minutes = recipe.data.max_minutes
    train_minutes = recipe.train.max_minutes
    if not (isinstance(earlier_minutes, int | float) and limit and data_minutes and train_minutes):
        raise SpecdecError(
            f"{recipe.output} was last run from a recipe. "
            "Leave out --minutes, or give another --output."
        )
    if minutes < earlier_minutes:
        raise SpecdecError(
            f"{recipe.output} was planned for {earlier_minutes:g} minutes. Give that or more to go "
            "on with it, or start a new run with another --output."
        )
    work_minutes = data_minutes + train_minutes
    added_minutes = minutes - earlier_minutes
    # Loading and evaluating are repeated. A short extension leaves them only their earlier share.
    overhead_minutes = max(0, earlier_minutes - work_minutes)
    added_work = added_minutes - overhead_minutes * min(1, added_minutes / earlier_minutes)
    factor = 1 + added_work / work_minutes
    return {
        "data.limit": math.ceil(factor * limit),
        "data.max_minutes": to_minutes(60 * (factor * data_minutes)),
        "train.max_minutes": to_minutes(60 * (factor * train_minutes)),
    }
