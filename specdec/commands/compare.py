"""Compare two saved reports, prompt by prompt."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from specdec.commands.options import require_writable
from specdec.errors import SpecdecError
from specdec.support import terminal


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD.json", help="a report of `specdec eval --json`, or of a training run")
    parser.add_argument("new", metavar="NEW.json", help="a later one")
    parser.add_argument("--json", metavar="FILE", help="write the new report here, with its drift")


def run(arguments: Namespace) -> None:
    from specdec.report.drift import drift
    from specdec.report.model import FORMAT
    from specdec.report.stored import read_old_report
    from specdec.report.text import drift_lines

    old, new = read_old_report(arguments.old), read_old_report(arguments.new)
    inputs = [Path(name).expanduser().resolve() for name in (arguments.old, arguments.new)]
    if arguments.json and Path(arguments.json).expanduser().resolve() == inputs[0]:
        raise SpecdecError(f"{arguments.json} is the old report, and would be lost. Give another file.")
    require_writable(arguments.json)
    entries = drift(new, old)
    if all(each.accept_length is None for each in entries):
        raise SpecdecError(
            "No result of the new report has a counterpart in the old one. Evaluate both with the same --batch-size, "
            "--draft-tokens, --temperature and --as-served, and rename at most one drafter and one prompt source."
        )
    if arguments.json:
        fields = FORMAT.read(inputs[1]) | {"drift": list(map(asdict, entries))}
        has_answers = any("outputs" in result.model_fields_set for result in new.every)
        FORMAT.write(Path(arguments.json).expanduser(), fields, private=has_answers)
    terminal.show_lines(line for each in entries for line in drift_lines(each))
