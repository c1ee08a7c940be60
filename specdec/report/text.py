"""Render a report as lines of text. The HTML page reuses some of these sentences."""

from collections.abc import Mapping, Sequence
from typing import Any

from specdec.report.formatting import (
    format_batch_size,
    format_cut_share,
    format_divergence,
    format_gigabytes,
    format_interval,
    format_percent,
    format_percentiles,
    format_reasoning,
)
from specdec.report.outcomes import (
    DOES_NOT_PAY,
    MIN_TIMINGS,
    PAYS,
    classify_speedup,
    supporting_engines,
)
from specdec.report.pairing import classify_change
from specdec.report.results import (
    AcceptanceResult,
    Comparison,
    Drift,
    Group,
    Oracle,
    Paired,
    Replay,
    ReportData,
    Result,
    Verdict,
)
from specdec.report.verdict import format_speedup
from specdec.support.terminal import format_count, table_lines

SHORT_RUN_TOKENS = 5_000_000
"""A training run of fewer tokens is reported as short."""
MAX_DETAILED_RESULTS = 6
"""A report with more results prints them as tables."""
INEXACT_NOTE = "Synthetic acceptance or sparse verification: its output is not the target's."
INTERRUPTED_NOTE = (
    "The evaluation was interrupted. These are the figures of the batches that it finished."
)
LATENCY_TITLES = {
    "first_token_ms": "first token",
    "inter_token_ms": "inter-token",
    "request_ms": "whole answer",
}


def report_lines(report: ReportData) -> list[str]:
    """Render the whole report as lines for the terminal, with blank lines between its blocks.

    The verdicts come last, where a terminal leaves them in view.
    """
    blocks = [[f"{report.target} on {environment_line(report.environment)}"]]
    if len(report.results) > MAX_DETAILED_RESULTS:
        for source in dict.fromkeys(result.prompts for result in report.results):
            results = [result for result in report.results if result.prompts == source]
            blocks.append(_timed_table(results))
    else:
        blocks += [_result_lines(result, report.engines) for result in report.results]
    if report.acceptance:
        blocks.append(_acceptance_table(report.acceptance))
    blocks.append([comparison_line(comparison) for comparison in report.comparisons])
    blocks.append([oracle_line(oracle) for oracle in report.oracle])
    blocks.append([line for drift in report.drift or [] for line in drift_lines(drift)])
    blocks.append([*start_lines(report), *short_run_lines(report)])
    for finding in report.findings:
        heading = f"{finding.drafter} on {finding.prompts}: {finding.message}"
        blocks.append([heading, f"  {finding.remedy}"])
    if report.replay:
        blocks.append(_replay_lines(report.replay))
    if report.interrupted:
        blocks.append([INTERRUPTED_NOTE])
    blocks += [_verdict_lines(verdict) for verdict in report.verdicts]

    lines = blocks[0]
    for block in blocks[1:]:
        if block:
            lines += ["", *block]
    return lines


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
        f"This was a short run: {report.training['tokens']:,} training tokens. A longer one gets "
        "more drafts accepted at the same cost of a round, and so is faster. Raise --minutes, or "
        "in a recipe data.limit and train.max_minutes."
    ]


def break_even(result: Result, engines: Sequence[str] = ()) -> str:
    """Say whether a result is faster than plain decoding, and at what accept length it breaks even.

    It judges by the verdict's rule, for the `engines` that the user serves with.
    """
    if result.timings < MIN_TIMINGS:
        return "Too few timings to call it faster or slower than plain decoding."
    outcome = classify_speedup(result, engines)
    wording = {PAYS: "Faster", DOES_NOT_PAY: "Slower"}.get(outcome, "Not clearly faster or slower")
    caveat = ""
    if outcome == PAYS and not supporting_engines(result, engines):
        caveat = ", but only in specdec's decoder"
    # Prefill takes as long with a drafter as without, so it does not move the break-even point.
    break_even_length = result.accept_length / result.speedup
    return (
        f"{wording} than plain decoding{caveat}. "
        f"It breaks even here at an accept length of about {break_even_length:.2f}."
    )


def comparison_line(comparison: Comparison) -> str:
    """Describe how two drafters differ in accept length and, if they were timed, in speed."""
    line = (
        f"{comparison.drafter} against {comparison.other} on {_describe_workload(comparison)}: "
        f"accept length {_describe_gain(comparison)}."
    )
    if comparison.ratio is not None:
        line += f" Speed {format_speedup(comparison.ratio, comparison.interval)}."
    return line


def oracle_line(oracle: Oracle) -> str:
    """State a prompt source's oracle bound on the speedup, or why it has none."""
    if oracle.speedup_bound is None:
        if oracle.round_costs:
            reason = "every answer differed between drafters. Use --dtype float32"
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


def _verdict_lines(verdict: Verdict) -> list[str]:
    """Render a verdict as its headline, followed by its indented details."""
    sampling = f" at temperature {verdict.temperature:g}" if verdict.temperature else ""
    headline = f"Verdict for {verdict.prompts}{sampling}: {verdict.headline}"
    return [headline, *(f"  {detail}" for detail in verdict.details)]


def _replay_lines(replay: Replay) -> list[str]:
    """Render an untimed run's replayed accept length, and the commands that measure its speedup."""
    if replay.accept_length is None:
        summary = (
            "No answers were held out, so there is no accept length. "
            "Set data.validation above 0 in a new run."
        )
    else:
        summary = (
            f"Accept length {replay.accept_length:.2f} "
            f"at {format_count(replay.draft_tokens, 'draft')}, "
            "replayed greedily on the held-out answers."
        )
    advice = (
        "Nothing was timed. For the speedup, serve the target with and without the head, and add "
        "your --prompts:"
    )
    return [summary, advice, *(f"  {command}" for command in replay.commands)]


def _result_lines(result: Result, engines: Sequence[str]) -> list[str]:
    """Render one timed result in detail: a heading, a line per metric, and the break-even point."""
    lines = [
        f"{result.drafter} on {result.prompts} ({format_count(result.prompt_count, 'prompt')}, "
        f"{result.drafts}, {result.sampling}, batch {format_batch_size(result)})"
    ]
    if not result.exact:
        lines.append(f"  {INEXACT_NOTE}")
    metrics = _acceptance_metrics(result) | _timing_metrics(result)
    lines += [f"  {label:<14} {value}" for label, value in metrics.items() if value]
    lines.append(f"  {break_even(result, engines)}")
    return lines


def _acceptance_metrics(result: Result) -> dict[str, str]:
    """Return a result's formatted acceptance metrics by label. Inapplicable ones may be empty."""
    accept_length = f"{result.accept_length:.2f}"
    if result.engine_accept_length:
        accept_length += f"; {result.engine_accept_length:.2f} as an engine drafts"
    metrics = {
        "accept length": accept_length,
        "thinking": format_reasoning(result),
        "cut": format_cut_share(result),
        "by category": _list_accept_lengths(result.by_category),
        "by modality": _list_accept_lengths(result.by_modality),
        "by turn": _list_accept_lengths(result.by_turn),
        "by setting": _list_accept_lengths(result.by_setting),
    }
    if len(result.by_answer_position) > 1:
        metrics["in the answer"] = _list_accept_lengths(result.by_answer_position)
    metrics["by position"] = f"{_list_position_rates(result.acceptance_by_position)} (cumulative)"
    metrics["rounds by"] = ", ".join(
        f"{proposer} {share:.0%}" for proposer, share in result.rounds_by_proposer.items()
    )
    return metrics


def _timing_metrics(result: Result) -> dict[str, str]:
    """Return a result's formatted speed, latency, memory and fidelity metrics, by label.

    Inapplicable ones may be empty.
    """
    baseline_speed = result.baseline_tokens_per_second
    speedup = format_speedup(result.speedup, result.speedup_interval)
    metrics = {
        "tokens/s": f"{result.tokens_per_second:.1f}, against {baseline_speed:.1f} plain",
        "speedup": f"{speedup}; {result.end_to_end_speedup:.2f}x with prefill",
    }
    for key, title in LATENCY_TITLES.items():
        drafted = format_percentiles(result.latency[key])
        plain = format_percentiles(result.baseline_latency[key])
        metrics[title] = f"{drafted} ms, against {plain} plain (median / 95th percentile)"
    metrics["round time"] = (
        f"{result.draft_share:.0%} drafting, {result.verify_share:.0%} verifying"
    )
    metrics["overlap"] = _describe_overlap(result)
    metrics["divergence"] = format_divergence(result)
    if result.peak_memory_bytes:
        metrics["peak memory"] = format_gigabytes(result.peak_memory_bytes)
    if result.identical_outputs is not None:
        metrics["same output"] = f"{result.identical_outputs:.0%} of answers"
    return metrics


def _describe_overlap(result: Result) -> str:
    """Describe drafting during verification: its hit rate if used, or else its possible gain."""
    if result.hit_rate is not None:
        return (
            f"hit rate {result.hit_rate:.0%}: "
            "the rounds whose draft was made while the target verified"
        )
    if result.overlap_bound:
        return f"drafting while verifying could gain at most {result.overlap_bound:.2f}x"
    return ""


def _timed_table(results: list[Result]) -> list[str]:
    """Render the timed results of one prompt source as a captioned table, with a row for each."""
    header = ["drafter", "batch", "temp.", "drafts", "accept length", "tokens/s", "speedup", "95%"]
    header += ["end to end", "first token", "inter-token", "drafting", "memory"]
    rows = [
        [
            _starred_name(result),
            format_batch_size(result),
            f"{result.temperature:g}",
            str(result.draft_tokens),
            f"{result.accept_length:.2f}",
            f"{result.tokens_per_second:.1f}",
            f"{result.speedup:.2f}x",
            format_interval(result.speedup_interval),
            f"{result.end_to_end_speedup:.2f}x",
            format_percentiles(result.latency["first_token_ms"]),
            format_percentiles(result.latency["inter_token_ms"]),
            format_percent(result.draft_share),
            format_gigabytes(result.peak_memory_bytes),
        ]
        for result in results
    ]
    first = results[0]
    conditions = [format_count(first.prompt_count, "prompt")]
    if first.tree_nodes:
        conditions.append(f"trees of {first.tree_nodes}")
    if first.draft_p_min:
        conditions.append(f"drafts cut below {first.draft_p_min:g}")
    if first.draft_n_min:
        conditions.append(f"none shorter than {first.draft_n_min}")
    caption = f"{first.prompts} ({', '.join(conditions)}; times in ms, median / 95th percentile)"
    notes = [*_cut_and_thinking_notes(results), *_inexact_footnote(results)]
    return [caption, *table_lines([header, *rows]), *notes]


def _acceptance_table(results: list[AcceptanceResult]) -> list[str]:
    """Render the results of an acceptance-only evaluation as a table, followed by its notes."""
    header = ["drafter", "prompts", "sampling", "drafts", "accept length", "95%", "in an engine"]
    rows = [
        [
            _starred_name(result),
            result.prompts,
            result.sampling,
            str(result.draft_tokens),
            f"{result.accept_length:.2f}",
            format_interval(result.accept_length_interval),
            f"{result.engine_accept_length or result.accept_length:.2f}",
        ]
        for result in results
    ]
    lines = table_lines([header, *rows])
    # Only the last result of each drafter and source, which has the longest draft, is broken down.
    last_results = {(result.drafter, result.prompts): result for result in results}
    for result in last_results.values():
        if result.by_setting:
            accept_lengths = _list_accept_lengths(result.by_setting)
            lines.append(f"{result.drafter} on {result.prompts}, {result.drafts}: {accept_lengths}")
    lines += _cut_and_thinking_notes(results)
    return [*lines, *_inexact_footnote(results), "Nothing was timed, so there is no verdict."]


def cut_and_thinking(result: AcceptanceResult) -> str:
    """Say how many completions were cut, and how the thinking went. Empty if neither applies."""
    parts = {"Cut": format_cut_share(result), "Thinking": format_reasoning(result)}
    return " ".join(f"{label}: {text}." for label, text in parts.items() if text)


def _cut_and_thinking_notes(results: Sequence[AcceptanceResult]) -> list[str]:
    """Return `cut_and_thinking` for a table, of each drafter's last result on each source."""
    last_results = {(result.drafter, result.prompts): result for result in results}
    return [
        f"{result.drafter} on {result.prompts}, {result.drafts}. {note}"
        for result in last_results.values()
        if (note := cut_and_thinking(result))
    ]


def _starred_name(result: AcceptanceResult) -> str:
    """Return the drafter's name, with an asterisk if its output is not the target's."""
    return result.drafter if result.exact else f"{result.drafter}*"


def _inexact_footnote(results: Sequence[AcceptanceResult]) -> list[str]:
    """Return the footnote that explains a table's asterisks, or no line if all output is exact."""
    return [] if all(result.exact for result in results) else [f"* {INEXACT_NOTE}"]


def _list_accept_lengths(groups: dict[str, Group]) -> str:
    """List each group's name and accept length, as in `code 2.81, math 3.10`."""
    return ", ".join(f"{name} {group.accept_length:.2f}" for name, group in groups.items())


def _list_position_rates(rates: Sequence[float]) -> str:
    """List cumulative acceptance rates by draft position, up to the first that rounds to 0.00.

    They never rise, so the rest would say nothing.
    """
    formatted = [f"{rate:.2f}" for rate in rates]
    if "0.00" in formatted:
        formatted = formatted[: formatted.index("0.00") + 1]
    return " ".join(formatted)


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
    if interval:
        amount += f" (95% interval {interval[0]:+.2f} to {interval[1]:+.2f})"
    if difference.paired_prompts:
        prompts = format_count(difference.paired_prompts, "prompt")
        tally = f"better on {difference.wins} of {prompts}, worse on {difference.losses}"
    else:
        tally = "not paired, since the reports do not list the same prompts"
    return f"{amount}, {classify_change(interval)}; {tally}"
