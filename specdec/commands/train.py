"""Generate completions, train a head and measure it. A rerun resumes."""

from argparse import ArgumentParser, Namespace
from time import perf_counter
from typing import Any

from specdec.errors import SpecdecError
from specdec.support import terminal

FLAGS: dict[str, dict[str, Any]] = {
    "--minutes": {
        "type": float,
        "metavar": "N",
        "help": "with a model: the time for the whole run (default 30)",
    },
    "--stage": {"choices": ["sample", "collect", "fit", "eval"], "help": "run this stage alone"},
    "--dry-run": {
        "action": "store_true",
        "help": "print where each key came from, and the tokens, disk and memory needed, and stop",
    },
}
"""The command's own flags. Any other flag is a recipe key."""


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `specdec train` to its parser."""
    parser.epilog = (
        "Override any recipe key as --section.key VALUE, "
        "such as --train.max_minutes 30 or --output runs/a. "
        "--chat-option KEY=VALUE, such as enable_thinking=false, is as in the other commands."
    )
    parser.add_argument(
        "recipe",
        metavar="MODEL|RECIPE",
        help="a target's Hub id or folder; "
        "or a recipe: a YAML file, or a packaged one such as quickstart",
    )
    for flag, options in FLAGS.items():
        parser.add_argument(flag, **options)


def run(arguments: Namespace) -> None:
    """Train from a recipe or a model's name, and print the report and where the head runs."""
    started = perf_counter()
    from specdec.train.recipe_io import load_recipe, names_a_recipe, parse_overrides

    overrides = parse_overrides(arguments.overrides)
    recipe = load_recipe(arguments.recipe, overrides) if names_a_recipe(arguments.recipe) else None
    if recipe and arguments.minutes is not None:
        raise SpecdecError(
            "--minutes goes with a model. In a recipe, set data.max_minutes and train.max_minutes."
        )
    # These are slow to import, so a mistake in the recipe is reported first.
    from specdec.publish.places import places_lines
    from specdec.report.text import report_lines
    from specdec.support.hardware import keep_freed_memory
    from specdec.train.auto.timed_run import ModelJob
    from specdec.train.pipeline import STAGES, Run

    keep_freed_memory()
    stages = (arguments.stage,) if arguments.stage else STAGES
    job: Run | ModelJob
    if recipe:
        job = Run(recipe, stages)
    else:
        job = ModelJob(arguments.recipe, arguments.minutes, overrides, stages, started)
    if arguments.dry_run:
        terminal.show_lines(job.estimate())
    elif (report := job.execute()) is not None:
        terminal.show_lines(report_lines(report))
        terminal.show_lines(["", *places_lines(job.recipe.output / "head")])
