"""Write answers, train a head and measure it. A rerun resumes."""

from argparse import ArgumentParser, Namespace
from typing import Any

from specdec.support import terminal

FLAGS: dict[str, dict[str, Any]] = {
    "--stage": {"choices": ["sample", "collect", "fit", "eval"], "help": "run this stage alone"},
    "--dry-run": {"action": "store_true", "help": "print the tokens, disk and memory needed, and stop"},
}
"""Any other flag is a recipe key."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Override any recipe key as --section.key VALUE, such as --train.max_minutes 30 or --output runs/a."
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML file, or a packaged recipe such as quickstart")
    for flag, options in FLAGS.items():
        parser.add_argument(flag, **options)


def run(arguments: Namespace) -> None:
    from specdec.train.recipe_io import load_recipe, parse_overrides

    overrides = parse_overrides(arguments.overrides)
    recipe = load_recipe(arguments.recipe, overrides)
    from specdec.report.text import report_lines
    from specdec.support.hardware import keep_freed_memory
    from specdec.train.pipeline import STAGES, Run, run_recipe

    if arguments.dry_run:
        terminal.show_lines(Run(recipe, (arguments.stage,) if arguments.stage else STAGES).estimate())
        return
    keep_freed_memory()
    report = run_recipe(arguments.recipe, overrides, arguments.stage)
    if report is not None:
        terminal.show_lines(report_lines(report))
