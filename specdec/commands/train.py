"""Generate completions, train a head and measure it. A rerun resumes."""

from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

from specdec.commands import train_help
from specdec.commands.options import misspelt_engine_message
from specdec.errors import SpecdecError
from specdec.support import terminal
from specdec.support.gpus import parse_hardware

if TYPE_CHECKING:
    from specdec.report.model import Report

FLAGS: dict[str, dict[str, Any]] = {
    "--minutes": {
        "type": float,
        "metavar": "N",
        "help": "with a model: the time for the whole run (default 30)",
    },
    "--stage": {"choices": ["sample", "collect", "fit", "eval"], "help": "run this stage alone"},
    "--dry-run": {
        "action": "store_true",
        "help": "say whether the run fits, estimate its memory, disk and time, and stop",
    },
    "--hardware": {
        "metavar": "GPUS",
        "help": "with --dry-run: estimate for these GPUs, such as 8xH100 or 1xT4, without weights",
    },
    "--json": {"type": Path, "metavar": "FILE", "help": "with --dry-run: also write it as JSON"},
    "--list-keys": {
        "action": train_help.ListKeysAction,
        "nargs": 0,
        "help": "describe every recipe key, and stop",
    },
}
"""The command's own flags. Any other flag is a recipe key."""


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `specdec train` to its parser."""
    parser.formatter_class = RawDescriptionHelpFormatter
    parser.epilog = train_help.epilog()
    parser.add_argument(
        "recipe",
        metavar="MODEL|RECIPE",
        help="a target's Hub id or folder; "
        "or a recipe: a YAML file, or a packaged one such as quickstart",
    )
    for flag, options in FLAGS.items():
        parser.add_argument(flag, **options)


def run(arguments: Namespace) -> None:
    """Train from a recipe or a model's name, and print the verdict and what to do next."""
    started = perf_counter()
    if not arguments.dry_run and (arguments.hardware is not None or arguments.json):
        raise SpecdecError("--hardware and --json describe a run and start none. Add --dry-run.")
    hardware = None if arguments.hardware is None else parse_hardware(arguments.hardware)
    from specdec.train.recipe_io import (
        load_recipe,
        names_a_recipe,
        parse_overrides,
        require_valid_overrides,
    )

    overrides = parse_overrides(arguments.overrides)
    _refuse_misspelt_engines(overrides.get("head.engines"))
    recipe = load_recipe(arguments.recipe, overrides) if names_a_recipe(arguments.recipe) else None
    if recipe and arguments.minutes is not None:
        raise SpecdecError(
            "--minutes goes with a model. In a recipe, set data.max_minutes and train.max_minutes."
        )
    if recipe is None:
        require_valid_overrides(overrides)
    # These are slow to import, so a mistake in the recipe is reported first.
    from specdec.support.hardware import keep_freed_memory
    from specdec.train.auto.other_hardware import estimate_plan, estimate_recipe
    from specdec.train.auto.timed_run import ModelJob
    from specdec.train.pipeline import STAGES, Run
    from specdec.train.run_estimate import estimate_lines

    keep_freed_memory()
    stages = (arguments.stage,) if arguments.stage else STAGES
    if hardware and recipe:
        terminal.show_lines(estimate_recipe(recipe, hardware, stages, arguments.json))
        return
    job: Run | ModelJob
    if recipe:
        job = Run(recipe, stages)
    else:
        job = ModelJob(arguments.recipe, arguments.minutes, overrides, stages, started)
        if hardware:
            terminal.show_lines(estimate_plan(job, hardware, arguments.json))
            return
    if arguments.dry_run:
        json_file = arguments.json
        lines = estimate_lines(job, json_file) if isinstance(job, Run) else job.estimate(json_file)
        terminal.show_lines(lines)
    elif (report := job.execute()) is not None:
        _show_outcome(report, job.recipe.output)


def _refuse_misspelt_engines(value: Any) -> None:
    """Raise for a near miss in a value of `--head.engines`, whose full check waits for torch."""
    for name in value if isinstance(value, list) else [value]:
        if isinstance(name, str) and (message := misspelt_engine_message(name)):
            raise SpecdecError(message)


def _show_outcome(report: "Report", output: Path) -> None:
    """Print the report of the run in the folder `output`, its head's path and the next command."""
    from specdec.heads.io import find_head
    from specdec.publish.places import places_lines, plugin_arguments
    from specdec.report.next_steps import after_training
    from specdec.report.summary import show_report
    from specdec.train.final_eval import describe_saved_files

    head = output / "head"
    closing = terminal.wrap(describe_saved_files(output, report))
    if terminal.is_verbose():
        closing += ["", *places_lines(head)]
    else:
        plugin_flag = plugin_arguments(find_head(head.resolve()).config.specdec.kind)
        closing += after_training(report, str(head), plugin_flag)
    pointer = "report.html has the details." if report.results else "--verbose prints the details."
    show_report(report, closing, pointer)
