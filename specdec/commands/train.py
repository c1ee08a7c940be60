"""Write answers, train a head and measure it. A rerun resumes."""

from argparse import ArgumentParser, Namespace

from specdec import terminal


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Override any recipe key as --section.key VALUE, such as --train.max_minutes 30 or --output runs/a."
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML file, or a packaged recipe such as quickstart")
    parser.add_argument("--stage", choices=["sample", "collect", "fit", "eval"], help="run this stage alone")
    parser.add_argument("--dry-run", action="store_true", help="print the tokens, disk and memory needed, and stop")


def run(arguments: Namespace) -> None:
    from specdec.train.recipe_io import load_recipe, parse_overrides

    overrides = parse_overrides(arguments.overrides)
    recipe = load_recipe(arguments.recipe, overrides)  # A misspelt key should not wait for torch to load.
    from specdec.hardware import keep_freed_memory
    from specdec.report.text import report_lines
    from specdec.train.pipeline import Run, run_recipe

    if arguments.dry_run:
        terminal.show_lines(Run(recipe).estimate())
        return
    keep_freed_memory()
    report = run_recipe(arguments.recipe, overrides, arguments.stage)
    if report is not None:
        terminal.show_lines(report_lines(report))
