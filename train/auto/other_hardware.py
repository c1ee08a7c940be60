"""Make the dry run of `--hardware`, from the target's config and tokenizer and without weights."""

import logging
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from specdec.errors import SpecdecError, first_line
from specdec.heads.io import NATIVE
from specdec.prompts.readers.locate import HUB_SOURCE
from specdec.prompts.sources import SELF
from specdec.support.gpus import Hardware
from specdec.support.hub import INDEX
from specdec.support.terminal import suppress_logs
from specdec.target.info import TargetInfo
from specdec.target.model_files import model_files, read_json
from specdec.target.sizes import checkpoint_bytes, loaded_bytes
from specdec.train.auto.estimated_rates import EstimatedRates
from specdec.train.auto.memory import choose_gpu_count
from specdec.train.auto.plan import Planner
from specdec.train.auto.survey import (
    MAX_SURVEYED_PROMPTS,
    USABLE_GPU_FRACTION,
    common_prefix_length,
)
from specdec.train.auto.timed_run import DEFAULT_MINUTES, ModelJob
from specdec.train.auto.train_plan import user_sets_training_budget
from specdec.train.checks.dry_run import dry_run_lines
from specdec.train.checks.machine import Machine
from specdec.train.checks.peaks import GPUS_PER_NODE, TYPICAL
from specdec.train.checks.run_sizes import Deadline, RunSizes
from specdec.train.data.completion_sources import source_class
from specdec.train.data.limits import PromptStats
from specdec.train.pipeline import STAGES, Run
from specdec.train.recipe import DEFAULT_MAX_PROMPT_TOKENS, RANDOM
from specdec.train.resolve import ResolvedRecipe, Source
from specdec.train.run_estimate import PromptCount, count_prompts, largest_image_of, run_sizes

log = logging.getLogger(__name__)

ASSUMED_PROMPT_TOKENS = 512
"""The mean length of the prompts of a Hub data set that is out of reach."""
DERIVED_LAYERS = (Source.ENGINES, Source.CONTINUED_HEAD, Source.REUSED_DATA)


def estimate_recipe(
    recipe: ResolvedRecipe,
    hardware: Hardware,
    stages: Sequence[str] = STAGES,
    json_file: Path | None = None,
    deadline: Deadline | None = None,
) -> list[str]:
    """Return the lines of `--dry-run` for a new run of `recipe` on `hardware`."""
    _require_gpu_recipe(recipe)
    info = source_class(recipe).find_target(recipe.target)
    machine = Machine.of(hardware, recipe.target.gpus)
    run, note = _read_sizes(_without_reading_weights(recipe, info), tuple(stages))
    shapes = run.shapes._replace(dtype=machine.target_dtype(recipe.target.dtype))
    run = run._replace(shapes=shapes, deadline=deadline)
    return dry_run_lines(run, machine, json_file, note)


def estimate_plan(job: ModelJob, hardware: Hardware, json_file: Path | None = None) -> list[str]:
    """Plan `job` with rates that are estimated for `hardware`, and return its dry run's lines."""
    _require_gpu_recipe(job.recipe)
    minutes = job.minutes or DEFAULT_MINUTES
    closing_seconds = 0.0
    if job.recipe.data.features == "server":
        recipe = job.recipe_for_server(minutes)
    else:
        job.info.require_supported()
        recipe = _with_target_gpus(_without_reading_weights(job.recipe, job.info), job, hardware)
        machine = Machine.of(hardware, recipe.target.gpus)
        planner = Planner(job.info, recipe, machine)
        rates = EstimatedRates(planner.recipe, job.info, machine)
        load_seconds = checkpoint_bytes(job.info) / TYPICAL.disk_bytes_per_second
        seconds = max(60 * minutes - load_seconds - TYPICAL.compile_seconds, 60 * minutes / 4)
        with suppress_logs():
            planned = planner.choose(rates, perf_counter() + seconds)
        for warning in planned.warnings:
            log.warning("%s", warning)
        recipe = planned.recipe
        closing_seconds = planned.closing_seconds
    is_timed = job.stages == STAGES and not user_sets_training_budget(recipe)
    deadline = Deadline(60 * minutes, closing_seconds) if is_timed else None
    lines = estimate_recipe(recipe, hardware, job.stages, json_file, deadline)
    start = "" if job.recipe.head.init else ", and may find a head to start from"
    return [
        f"This is a plan for --minutes {minutes:g}. The real run times its GPUs{start}.",
        *lines,
    ]


def _require_gpu_recipe(recipe: ResolvedRecipe) -> None:
    """Raise if the recipe keeps the run on the CPU."""
    if recipe.target.device == "cpu":
        raise SpecdecError(
            "target.device is cpu, so the run would not use the GPUs of --hardware. "
            "Add --target.device auto, or leave out --hardware."
        )


def _with_target_gpus(recipe: ResolvedRecipe, job: ModelJob, hardware: Hardware) -> ResolvedRecipe:
    """Return the recipe with as many GPUs for each copy of the target as its weights need."""
    machine = Machine.of(hardware)
    weight_bytes = loaded_bytes(job.info, machine.target_dtype(recipe.target.dtype))
    available = min(hardware.gpus, GPUS_PER_NODE)
    gpus = choose_gpu_count(weight_bytes, USABLE_GPU_FRACTION * machine.memory, available)
    return recipe.with_keys(Source.PLAN, {"target.gpus": gpus})


def _without_reading_weights(recipe: ResolvedRecipe, info: TargetInfo) -> ResolvedRecipe:
    """Return the recipe with a new head, if only the target's weights could show an MTP module.

    An index lists the tensors, and so does a folder's own file. Any other file would be downloaded.
    """
    if recipe.head.init is not None or info.is_gguf:
        return recipe
    if Path(info.name).is_dir():
        if model_files(info.name):
            return recipe
    elif info.declares_mtp and read_json(info.name, INDEX, info.hub_revision):
        return recipe
    keys: dict[str, Any] = {"head.init": RANDOM}
    if info.declares_mtp and recipe.head.kind == NATIVE:
        keys["head.engines"] = ()  # They would judge the new head, and not the target's own.
    if info.declares_mtp and (len(keys) > 1 or recipe.source("head.kind") == Source.DEFAULT):
        log.info("The target's MTP weights are not listed here, so a new head is counted instead.")
    source = Source.OVERRIDE if recipe.is_set_by_user("head.init") else Source.PLAN
    return recipe.with_keys(source, keys)


def _read_sizes(recipe: ResolvedRecipe, stages: tuple[str, ...]) -> tuple[RunSizes, str]:
    """Check the recipe as a new run would, and return its sizes with any note on its prompts."""
    try:
        run = _stand_in_run(recipe, {})
        sizes, note = _survey(run)
    except SpecdecError as error:
        if not _names_only_hub_data(recipe):
            raise
        own_prompts = {"data.prompts": SELF, "data.keep_answers": False, "data.weights": ()}
        run = _stand_in_run(recipe, own_prompts, logging.ERROR)  # It has warned once already.
        sizes, note = _assume_prompts(run, error)
    for source in DERIVED_LAYERS:
        recipe = recipe.with_keys(source, run.recipe.layer(source))
    return sizes._replace(recipe=recipe, stages=stages), note


def _stand_in_run(
    recipe: ResolvedRecipe, keys: dict[str, Any], log_level: int = logging.WARNING
) -> Run:
    """Build the run as this machine can: on one device, in a new folder, and with no server."""
    with TemporaryDirectory() as folder:
        keys = keys | {"output": Path(folder, "run"), "target.gpus": 1}
        if recipe.data.features != "server":
            keys["data.server"] = None
        with suppress_logs(log_level):
            return Run(recipe.with_keys(Source.OVERRIDE, keys))


def _survey(run: Run) -> tuple[RunSizes, str]:
    """Return a run's sizes from its first prompts. Others are read only if they must be counted."""
    if run.prompts is None:
        return run_sizes(run, count_prompts(run)), ""
    data = run.recipe.data
    note = ""
    with suppress_logs(logging.WARNING):
        entries = list(islice(run.prompts.entries, MAX_SURVEYED_PROMPTS))
        samples = [entry.sample for entry in entries]
        if data.limit and data.limit > len(samples) == MAX_SURVEYED_PROMPTS:
            first = PromptStats.of(len(sample.tokens) for sample in samples)
            tokens = data.limit * first.tokens // len(samples)
            stats = PromptStats(data.limit, tokens, first.longest)
            count = PromptCount(stats, image=largest_image_of(samples))
            note = f"Those are scaled up to data.limit from the first {len(samples):,} prompts."
        else:
            run.prompts.entries = chain(entries, run.prompts.entries)
            count = count_prompts(run)
    sizes = run_sizes(run, count)
    if not samples:
        return sizes, note
    completions = [int(sample.loss_mask.sum()) for sample in samples]
    prompts = [sample.prompt() for sample in samples]
    sizes = sizes._replace(
        prefix_length=0 if sizes.self_prompts else common_prefix_length(prompts),
        kept_completion=fmean(completions) if data.keep_answers else None,
    )
    return sizes, note


def _names_only_hub_data(recipe: ResolvedRecipe) -> bool:
    """Return whether the recipe's own file asks for a number of prompts, all from the Hub."""
    data = recipe.data
    are_on_hub = all(
        HUB_SOURCE.fullmatch(name) and not Path(name).parent.exists() for name in data.prompts
    )
    return bool(data.limit) and are_on_hub and recipe.source("data.prompts") != Source.OVERRIDE


def _assume_prompts(run: Run, error: SpecdecError) -> tuple[RunSizes, str]:
    """Return the sizes of a run whose prompts are out of reach, and a note that says so."""
    data = run.recipe.data
    assert data.limit
    longest = min(data.max_length or DEFAULT_MAX_PROMPT_TOKENS, run.info.max_model_len // 2)
    mean = min(ASSUMED_PROMPT_TOKENS, longest // 2)
    log.warning("%s.", first_line(error))
    note = "Those lengths are assumed, since the recipe's prompts could not be read."
    stats = PromptStats(data.limit, data.limit * mean, longest)
    return run_sizes(run, PromptCount(stats)), note
