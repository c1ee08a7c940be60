"""Render a whole report as lines of text. The short form and the page reuse its sentences."""

from collections.abc import Mapping, Sequence
from typing import Any

from specdec.report.formatting import (
    format_cut_share,
    format_reasoning,
)
from specdec.report.names import short_names
from specdec.report.pairing import classify_change
from specdec.report.result_block import list_accept_lengths, result_lines
from specdec.report.results import (
    MIN_PROMPTS,
    AcceptanceResult,
    Comparison,
    Drift,
    Finding,
    Oracle,
    Paired,
    Replay,
    ReportData,
    Verdict,
    is_enough_data,
)
from specdec.report.tables import acceptance_table, timed_table
from specdec.report.verdict import format_speedup
from specdec.support.terminal import format_count

SHORT_RUN_TOKENS = 5_000_000
"""A training run of fewer tokens is reported as short."""
INTERRUPTED_NOTE = (
    "The evaluation was interrupted. These are the figures of the batches that it finished."
)


def report_lines(report: ReportData) -> list[str]:
    """Render the whole report as lines for the terminal, with blank lines between its blocks.

    The verdicts come last, where a terminal leaves them in view.
    """
    blocks = [[heading_line(report)]]
    blocks += [result_lines(result, report.engines) for result in report.results]
    if len(report.results) > 1:
        blocks.append(timed_table(report.results))
    if report.acceptance:
        blocks.append([*acceptance_table(report.acceptance), *_untimed_notes(report.acceptance)])
    blocks.append([comparison_line(comparison, report) for comparison in report.comparisons])
    blocks.append([oracle_line(oracle) for oracle in report.oracle])
    blocks.append([line for drift in report.drift or [] for line in drift_lines(drift)])
    blocks.append([*start_lines(report), *short_run_lines(report)])
    blocks += [[finding_line(each, report), f"  {each.remedy}"] for each in report.findings]
    if report.replay:
        blocks.append(replay_lines(report.replay))
    if report.interrupted:
        blocks.append([INTERRUPTED_NOTE])
    blocks += [_verdict_lines(verdict, report) for verdict in report.verdicts]
    return join_blocks(blocks)


def join_blocks(blocks: Sequence[list[str]]) -> list[str]:
    """Return the lines of the blocks that have any, with a blank line between two blocks."""
    return [line for block in blocks if block for line in ("", *block)][1:]


def drafter_names(report: ReportData) -> dict[str, str]:
    """Return the short name of every drafter that the report mentions, by its full name."""
    measured = [result.drafter for result in (*report.results, *report.acceptance)]
    return short_names([*measured, *(finding.drafter for finding in report.findings)])


def source_names(report: ReportData) -> dict[str, str]:
    """Return the short name of every prompt source that the report mentions, by its full name."""
    measured = [result.prompts for result in (*report.results, *report.acceptance)]
    judged = [verdict.prompts for verdict in report.verdicts]
    return short_names([*measured, *judged, *(finding.prompts for finding in report.findings)])


def target_title(report: ReportData) -> str:
    """Name the report's target, with its adapter if it has one."""
    return f"{report.target} with the adapter {report.adapter}" if report.adapter else report.target


def heading_line(report: ReportData) -> str:
    """Say in one line which target was measured, and on what."""
    machine = environment_line(report.environment).replace(", tuned decoder", "")  # The default.
    return f"{target_title(report)} on {machine}"


def finding_line(finding: Finding, report: ReportData) -> str:
    """State a finding, after its drafter, and its prompt source if the report has several."""
    sources = source_names(report)
    scope = f" on {sources[finding.prompts]}" if len(sources) > 1 else ""
    return f"{drafter_names(report)[finding.drafter]}{scope}: {finding.message}"


def verdict_heading(verdict: Verdict, report: ReportData) -> str:
    """Return a verdict's headline, after the prompt source and temperature that it is for."""
    sampling = f" at temperature {verdict.temperature:g}" if verdict.temperature else ""
    return f"Verdict for {source_names(report)[verdict.prompts]}{sampling}: {verdict.headline}"


def environment_line(environment: Mapping[str, Any]) -> str:
    """Describe a report's `environment` in one line: hardware, threads, dtype and decode mode."""
    threads = format_count(environment["threads"], "thread")
    decoder = f"{environment['decode_mode']} decoder"
    return f"{environment['hardware']}, {threads}, {environment['dtype']}, {decoder}."


def start_lines(report: ReportData) -> list[str]:
    """Return the line that says what a training run started from, if the report has one."""
    start = (report.training or {}).get("start")
    return [start] if start else []


def short_run_lines(report: ReportData) -> list[str]:
    """Return a line that advises longer training if the report is of a short run, or else none."""
    if not report.training or report.training["tokens"] >= SHORT_RUN_TOKENS:
        return []
    return [
        f"This was a short run, of {report.training['tokens']:,} training tokens. More time helps "
        "a new head most, and a mapped or continued one less. For that, raise --minutes, or in a "
        "recipe data.limit and train.max_minutes."
    ]


def comparison_line(comparison: Comparison, report: ReportData) -> str:
    """Describe how two drafters differ in accept length and, if they were timed, in speed."""
    names = drafter_names(report)
    line = (
        f"{names[comparison.drafter]} against {names[comparison.other]} on "
        f"{_describe_workload(comparison)}: "
        f"accept length {_describe_gain(comparison)}."
    )
    if comparison.ratio is not None:
        is_reliable = is_enough_data(comparison.paired_prompts, comparison.timings)
        interval = comparison.interval if is_reliable else None
        line += f" Speed {format_speedup(comparison.ratio, interval)}."
    return line


def oracle_line(oracle: Oracle) -> str:
    """State a prompt source's oracle bound on the speedup, or why it has none."""
    if oracle.speedup_bound is None:
        if oracle.round_costs:
            reason = "every completion differed between drafters. Use --dtype float32"
        else:
            reason = "name a real drafter"
        return f"No oracle bound on {oracle.prompts}: {reason}."
    draft_lengths = {0}.union(*oracle.round_costs.values())
    listed_lengths = ", ".join(map(str, sorted(draft_lengths)))
    return (
        f"Oracle bound on {oracle.prompts}: {oracle.speedup_bound:.2f}x in decoding at batch 1, "
        f"had each round used its best drafter and length ({listed_lengths}). "
        "Computed from measured round costs, not timed."
    )


def drift_lines(drift: Drift) -> list[str]:
    """Describe how one result has changed since an earlier report, and what else changed."""
    heading = f"Drift of {drift.drafter} on {_describe_workload(drift)}:"
    if drift.accept_length is None:
        return [f"{heading} {drift.change}."]
    old_length, new_length = drift.accept_length
    summary = (
        f"{heading} accept length {old_length:.2f} -> {new_length:.2f}: {_describe_gain(drift)}."
    )
    if drift.speedup:
        old_speedup, new_speedup = drift.speedup
        summary += f" Speedup {old_speedup:.2f}x -> {new_speedup:.2f}x."
    lines = [summary]
    if drift.by_category:
        categories = ", ".join(
            f"{category} {old:.2f} -> {new:.2f}"
            for category, (old, new) in drift.by_category.items()
        )
        lines.append(f"  By category: {categories}.")
    if drift.differences:
        lines.append(f"  Also changed: {'; '.join(drift.differences)}.")
    return lines


def _verdict_lines(verdict: Verdict, report: ReportData) -> list[str]:
    """Render a verdict as its headline, followed by its indented details and serving commands."""
    commands = [f"{engine}: {command}" for engine, command in verdict.commands.items()]
    # A user who named no engine is shown one command, as an example.
    details = [*verdict.details, *commands[: len(report.engines) or 1]]
    return [verdict_heading(verdict, report), *(f"  {detail}" for detail in details)]


def replay_lines(replay: Replay) -> list[str]:
    """Render an untimed run's replayed accept length, and the commands that measure its speedup."""
    if replay.accept_length is None:
        summary = (
            "No completions were held out, so there is no accept length. "
            "Set data.validation above 0 in a new run."
        )
    else:
        summary = (
            f"Accept length {replay.accept_length:.2f} "
            f"at {format_count(replay.draft_tokens, 'draft')}, "
            "replayed greedily on the held-out completions."
        )
    advice = (
        "Nothing was timed. For the speedup, serve the target with and without the head, and add "
        "your --prompts:"
    )
    return [summary, advice, *(f"  {command}" for command in replay.commands)]


def cut_and_thinking(result: AcceptanceResult) -> str:
    """Say how many completions were cut, and how the thinking went. Empty if neither applies."""
    parts = {"Cut": format_cut_share(result), "Thinking": format_reasoning(result)}
    return " ".join(f"{label}: {text}." for label, text in parts.items() if text)


def _untimed_notes(results: Sequence[AcceptanceResult]) -> list[str]:
    """Break down each drafter's last result on each source, which has the longest draft."""
    last_results = {(result.drafter, result.prompts): result for result in results}
    lines = []
    for result in last_results.values():
        subject = f"{result.drafter} on {result.prompts}, {result.drafts}"
        if result.by_setting:
            lines.append(f"{subject}: {list_accept_lengths(result.by_setting)}")
        if note := cut_and_thinking(result):
            lines.append(f"{subject}. {note}")
    return lines


def _describe_workload(entry: Comparison | Drift) -> str:
    """Name the prompt source and setting, as in `builtin (drafts 4, temperature 0, batch 1)`."""
    return (
        f"{entry.prompts} (drafts {entry.draft_tokens}, temperature {entry.temperature:g}, "
        f"batch {entry.batch_size})"
    )


def _describe_gain(difference: Paired) -> str:
    """Describe a difference in accept length, with its significance and its wins and losses.

    As in `+0.42 (95% interval +0.21 to +0.65), higher; better on 10 of 12 prompts, worse on 1`.
    """
    amount = f"{difference.accept_length_gain or 0:+.2f}"
    interval = difference.accept_length_gain_interval
    change = classify_change(interval)
    if 0 < difference.paired_prompts < MIN_PROMPTS:
        change = "from too few prompts to tell"
    elif interval:
        amount += f" (95% interval {interval[0]:+.2f} to {interval[1]:+.2f})"
    if difference.paired_prompts:
        prompts = format_count(difference.paired_prompts, "prompt")
        tally = f"better on {difference.wins} of {prompts}, worse on {difference.losses}"
    else:
        tally = "not paired, since the reports do not list the same prompts"
    return f"{amount}, {change}; {tally}"
