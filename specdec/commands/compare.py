"""Compare two saved reports, prompt by prompt."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from specdec.commands.options import require_writable
from specdec.errors import SpecdecError
from specdec.support import terminal


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `specdec compare`."""
    add = parser.add_argument
    add("old", metavar="OLD.json", help="a report of `specdec eval --json`, or of a training run")
    add("new", metavar="NEW.json", help="a later one")
    add("--json", metavar="FILE", help="write the new report here, with its drift")


def run(arguments: Namespace) -> None:
    """Print how each result changed from the old report to the new, and save that if asked."""
    from specdec.report.drift import compare_reports
    from specdec.report.model import FORMAT
    from specdec.report.stored import read_old_report
    from specdec.report.text import drift_lines

    old_report = read_old_report(arguments.old)
    new_report = read_old_report(arguments.new)
    output_path = Path(arguments.json).expanduser() if arguments.json else None
    if output_path and output_path.resolve() == Path(arguments.old).expanduser().resolve():
        raise SpecdecError(
            f"{arguments.json} is the old report, and would be lost. Give another file."
        )
    require_writable(arguments.json)
    entries = compare_reports(new_report, old_report)
    if all(entry.accept_length is None for entry in entries):
        raise SpecdecError(
            "No result of the new report has a counterpart in the old one. Evaluate both with the "
            "same --batch-size, --draft-tokens, --temperature and --as-served, and rename at most "
            "one drafter and one prompt source."
        )
    if output_path:
        fields = FORMAT.read(Path(arguments.new).expanduser().resolve())
        fields |= {"drift": [asdict(entry) for entry in entries]}
        has_outputs = any("outputs" in result.model_fields_set for result in new_report.all_results)
        FORMAT.write(output_path, fields, private=has_outputs)
    terminal.show_lines(line for entry in entries for line in drift_lines(entry))
