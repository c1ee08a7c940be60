"""Render the short form of a report, which ends a command within one screen."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from specdec.report import text
from specdec.report.formatting import format_cut_share, format_reasoning
from specdec.report.names import short_names
from specdec.report.results import LOOPS, OVERLAP, AcceptanceResult, ReportData
from specdec.report.tables import acceptance_table, timed_table
from specdec.support import terminal
from specdec.support.terminal import SCREEN_COLUMNS, SCREEN_LINES, format_count, wrap

FLATTERING_KINDS = (LOOPS, OVERLAP)
"""The kinds of finding that make the figures misleading, and so are never left out."""


class Note(NamedTuple):
    """A remark that the summary may leave out."""

    kind: str
    """The noun by which it is then counted, such as "finding"."""
    message: str


def show_report(report: ReportData, closing: Sequence[str], where_details_are: str) -> None:
    """Print the report and then the `closing` lines: whole with `--verbose`, or else in short.

    `where_details_are` is the sentence by which the short form points to the rest.
    """
    if terminal.is_verbose():
        terminal.show_lines(text.join_blocks([text.report_lines(report), list(closing)]))
    else:
        terminal.show_lines(summary_lines(report, closing, where_details_are))


def summary_lines(report: ReportData, closing: Sequence[str], where_details_are: str) -> list[str]:
    """Render one table of the results, what qualifies them, the verdicts, and the `closing` lines.

    Notes that only advise are included as far as the screen has room, and the others are counted.
    """
    figures = wrap(text.heading_line(report))
    if report.results:
        figures += timed_table(report.results)
    if report.acceptance:
        figures += acceptance_table(report.acceptance)
    figures += _cut_and_thinking_lines(report)
    required_notes = [line for note in _required_notes(report) for line in wrap(note)]
    replay = text.replay_lines(report.replay) if report.replay else []
    notes = _optional_notes(report)

    def render(note_count: int) -> list[str]:
        shown = [line for note in notes[:note_count] for line in wrap(note.message)]
        pointer = where_details_are
        if left_out := Counter(note.kind for note in notes[note_count:]):
            counts = [format_count(count, kind) for kind, count in left_out.items()]
            pointer += f" Left out here: {', '.join(counts)}."
        remarks = [*required_notes, *shown]
        blocks = [figures, [*remarks, *wrap(pointer)]] if remarks else [[*figures, *wrap(pointer)]]
        return text.join_blocks([*blocks, replay, _verdict_lines(report), list(closing)])

    forms = (render(note_count) for note_count in range(len(notes), 0, -1))
    return next((lines for lines in forms if screen_rows(lines) <= SCREEN_LINES), render(0))


def screen_rows(lines: Sequence[str]) -> int:
    """Count the rows that `lines` take on a screen of `SCREEN_COLUMNS`, which folds long ones."""
    return sum(max(1, -(-len(line) // SCREEN_COLUMNS)) for line in lines)


def _cut_and_thinking_lines(report: ReportData) -> list[str]:
    """Say for each prompt source how many completions were cut, and how the thinking went.

    The figures are those of the setting that its first verdict recommends. Without verdicts, they
    are those of each drafter's longest draft.
    """
    chosen: dict[tuple[str, str], AcceptanceResult] = {}
    for verdict in report.verdicts:
        chosen.setdefault((verdict.prompts, ""), verdict.recommended(report.results))
    chosen |= {(result.prompts, result.drafter): result for result in report.acceptance}
    sources = short_names(source for source, _ in chosen)
    drafters = short_names(drafter for _, drafter in chosen)

    lines = []
    for label, describe in (("Cut", format_cut_share), ("Thinking", format_reasoning)):
        notes = {key: describe(result) for key, result in chosen.items()}
        all_agree = len(set(notes.values())) == 1
        for (source, drafter), note in notes.items():
            scope = ""
            if not all_agree:
                scope += f" with {drafters[drafter]}" if len(drafters) > 1 else ""
                scope += f" on {sources[source]}" if len(sources) > 1 else ""
            if note:
                lines.append(f"{label}{scope}: {note}.")
    return [part for line in dict.fromkeys(lines) for part in wrap(line)]


def _required_notes(report: ReportData) -> list[str]:
    """Return the notes that the user asked for, and those without which the figures mislead."""
    notes = [text.oracle_line(oracle) for oracle in report.oracle]
    notes += [line.strip() for drift in report.drift or [] for line in text.drift_lines(drift)]
    in_verdicts = {detail for verdict in report.verdicts for detail in verdict.details}
    notes += [
        text.finding_line(finding, report)
        for finding in report.findings
        if finding.kind in FLATTERING_KINDS and finding.message not in in_verdicts
    ]
    if report.interrupted:
        notes.append(text.INTERRUPTED_NOTE)
    return notes


def _optional_notes(report: ReportData) -> list[Note]:
    """Return the notes that advise or compare, with the most useful first. Remedies are details."""
    notes = [Note("note on training", line) for line in text.short_run_lines(report)]
    notes += [
        Note("finding", text.finding_line(finding, report))
        for finding in report.findings
        if finding.kind not in FLATTERING_KINDS
    ]
    return notes + [
        Note("comparison", text.comparison_line(comparison, report))
        for comparison in report.comparisons
    ]


def _verdict_lines(report: ReportData) -> list[str]:
    """Render each verdict's headline and caveats. Those that all verdicts share come once, last."""
    caveats = [
        [detail for detail in verdict.details if detail not in verdict.asides]
        for verdict in report.verdicts
    ]
    shared = []
    if len(caveats) > 1:
        shared = [caveat for caveat in caveats[0] if all(caveat in others for others in caveats)]
    lines = []
    for verdict, own in zip(report.verdicts, caveats, strict=True):
        lines += wrap(text.verdict_heading(verdict, report))
        lines += [line for caveat in own if caveat not in shared for line in wrap(caveat, "  ")]
    return lines + [line for caveat in shared for line in wrap(f"For each: {caveat}")]
