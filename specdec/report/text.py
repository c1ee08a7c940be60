"""A report as lines of text."""

from collections.abc import Mapping
from typing import Any

from specdec.report.model import Comparison, Drift, Group, Oracle, Report, Result
from specdec.report.verdict import gain
from specdec.support.terminal import counted, table_lines

SHORT_RUN_TOKENS = 5_000_000
NOT_THE_TARGETS = "Synthetic: its acceptance is set, and its output is not the target's."
LATENCIES = {"first_token_ms": "first token", "inter_token_ms": "inter-token", "request_ms": "whole answer"}
DETAILED_RESULTS = 6
"""A longer sweep is printed as a table."""


def environment_line(environment: Mapping[str, Any]) -> str:
    threads = counted(environment["threads"], "thread")
    return f"{environment['hardware']}, {threads}, {environment['dtype']}, {environment['decode_mode']} decoder."


def report_lines(report: Report) -> list[str]:
    """The verdict comes last, where a terminal leaves it in view."""
    blocks = [[f"{report.target} on {environment_line(report.environment)}"]]
    if len(report.results) > DETAILED_RESULTS:
        blocks += [_table([each for each in report.results if each.prompts == name]) for name in report.sources]
    else:
        blocks += map(_result_lines, report.results)
    blocks += [[comparison_line(each) for each in report.comparisons], [oracle_line(each) for each in report.oracle]]
    blocks += [[line for each in report.drift or [] for line in drift_lines(each)], short_run_lines(report)]
    blocks += [[f"{each.drafter} on {each.prompts}: {each.message}", f"  {each.remedy}"] for each in report.findings]
    for each in report.verdicts:
        sampling = f" at temperature {each.temperature:g}" if each.temperature else ""
        blocks.append(
            [f"Verdict for {each.prompts}{sampling}: {each.headline}", *(f"  {line}" for line in each.details)]
        )
    return [line for block in blocks if block for line in ("", *block)][1:]


def short_run_lines(report: Report) -> list[str]:
    if not report.training or report.training["tokens"] >= SHORT_RUN_TOKENS:
        return []
    return [
        f"This was a short run: {report.training['tokens']:,} training tokens. A longer one, on more answers "
        "(data.limit) and for more time (train.max_minutes), gets more drafts accepted while a round costs the "
        "same, so the speedup rises in step with the accept length."
    ]


def _result_lines(result: Result) -> list[str]:
    def lengths(groups: dict[str, Group]) -> str:
        return ", ".join(f"{name} {group.accept_length:.2f}" for name, group in groups.items())

    ours, base = result.latency, result.baseline_latency
    rows = {
        "accept length": f"{result.accept_length:.2f}",
        "by category": lengths(result.by_category),
        "by turn": lengths(result.by_turn),
        "by position": " ".join(f"{share:.2f}" for share in result.acceptance_by_position) + " (cumulative)",
        "rounds by": ", ".join(f"{name} {share:.0%}" for name, share in result.rounds_by_proposer.items()),
        "tokens/s": f"{result.tokens_per_second:.1f}, against {result.baseline_tokens_per_second:.1f} plain",
        "speedup": f"{gain(result.speedup, result.speedup_interval)}; {result.end_to_end_speedup:.2f}x with prefill",
        **{
            title: f"{percentiles(ours[key])} ms, against {percentiles(base[key])} plain (median / 95th percentile)"
            for key, title in LATENCIES.items()
        },
        "round time": f"{result.draft_share:.0%} drafting, {result.verify_share:.0%} verifying",
        "peak memory": gigabytes(result.peak_memory_bytes) if result.peak_memory_bytes else "",
        "same output": "" if result.identical_outputs is None else f"{result.identical_outputs:.0%} of answers",
    }
    return [
        f"{result.drafter} on {result.prompts} ({counted(result.prompt_count, 'prompt')}, {result.drafts}, "
        f"{result.sampling}, batch {batch(result)})",
        *([] if result.exact else [f"  {NOT_THE_TARGETS}"]),
        *(f"  {name:<14} {value}" for name, value in rows.items() if value),
        f"  {break_even(result)}",
    ]


def _table(results: list[Result]) -> list[str]:
    header = ["drafter", "batch", "temp.", "drafts", "accept length", "tokens/s", "speedup", "95%", "end to end"]
    rows = [[*header, "first token", "inter-token", "drafting", "memory"]]
    for each in results:
        rows.append(
            [
                *(each.drafter + "*" * (not each.exact), batch(each), f"{each.temperature:g}", str(each.draft_tokens)),
                *(f"{each.accept_length:.2f}", f"{each.tokens_per_second:.1f}", f"{each.speedup:.2f}x"),
                *(span(each.speedup_interval), f"{each.end_to_end_speedup:.2f}x"),
                *(percentiles(each.latency[key]) for key in ("first_token_ms", "inter_token_ms")),
                *(percent(each.draft_share), gigabytes(each.peak_memory_bytes)),
            ]
        )
    tree = f", trees of {results[0].tree_nodes}" if results[0].tree_nodes else ""
    return [
        f"{results[0].prompts} ({counted(results[0].prompt_count, 'prompt')}{tree}; "
        "times in ms, median / 95th percentile)",
        *table_lines(rows),
        *([] if all(each.exact for each in results) else [f"* {NOT_THE_TARGETS}"]),
    ]


def break_even(result: Result) -> str:
    low, high = result.speedup_interval or (result.speedup, result.speedup)
    even = f"It breaks even here at an accept length of about {result.accept_length / result.speedup:.2f}."
    if low > 1:
        return f"Faster than plain decoding. {even}"
    if high < 1:
        return f"Slower than plain decoding. {even}"
    return f"Not clearly faster or slower than plain decoding. {even}"


def _where(each: Comparison | Drift) -> str:
    return f"{each.prompts} (drafts {each.draft_tokens}, temperature {each.temperature:g}, batch {each.batch_size})"


def comparison_line(each: Comparison) -> str:
    return f"{each.drafter} against {each.other} on {_where(each)}: {gain(each.ratio, each.interval)}"


def oracle_line(each: Oracle) -> str:
    if each.speedup_bound is None:
        why = (
            "every answer differed between drafters. Use --dtype float32" if each.round_costs else "name a real drafter"
        )
        return f"No oracle bound on {each.prompts}: {why}."
    lengths = sorted({0, *(length for costs in each.round_costs.values() for length in costs)})
    return (
        f"Oracle bound on {each.prompts}: {each.speedup_bound:.2f}x in decoding at batch 1, had each round used its "
        f"best drafter and length ({', '.join(map(str, lengths))}). Computed from measured round costs, not timed."
    )


def drift_lines(each: Drift) -> list[str]:
    start = f"Drift of {each.drafter} on {_where(each)}:"
    if each.accept_length is None or each.speedup is None:
        return [f"{start} {each.change}."]
    (before, now), (was, speedup) = each.accept_length, each.speedup
    categories = ", ".join(f"{name} {old:.2f} -> {new:.2f}" for name, (old, new) in each.by_category.items())
    return [
        f"{start} accept length {before:.2f} -> {now:.2f} ({now - before:+.2f}, {each.change}); "
        f"speedup {was:.2f}x -> {speedup:.2f}x.",
        *([f"  By category: {categories}."] if categories else []),
        *([f"  Also changed: {'; '.join(each.differences)}."] if each.differences else []),
    ]


def batch(result: Result) -> str:
    filled = result.largest_batch == result.batch_size
    return str(result.batch_size) if filled else f"{result.largest_batch} of {result.batch_size}"


def span(interval: list[float] | None) -> str:
    return f"{interval[0]:.2f}-{interval[1]:.2f}" if interval else "-"


def percentiles(times: Mapping[str, float]) -> str:
    return " / ".join(f"{times[key]:.{times[key] < 100:d}f}" for key in ("p50", "p95"))


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def gigabytes(count: int | None) -> str:
    return "-" if count is None else f"{count / 1e9:.2f} GB"
