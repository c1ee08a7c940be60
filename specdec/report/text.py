"""A report as lines of text."""

from collections.abc import Mapping
from typing import Any

from specdec.report.model import Report, Result

SHORT_RUN_TOKENS = 5_000_000


def environment_line(environment: Mapping[str, Any]) -> str:
    return "{hardware}, {threads} threads, {dtype}, {decode_mode} decoder.".format(**environment)


def report_lines(report: Report) -> list[str]:
    lines = [f"{report.target} on {environment_line(report.environment)}"]
    for result in report.results:
        lines += ["", *_result_lines(result)]
    if report.training and report.training["tokens"] < SHORT_RUN_TOKENS:
        lines += [
            "",
            f"This was a short run: {report.training['tokens']:,} training tokens. A longer one, on more answers "
            "(data.limit) and for more time (train.max_minutes), gets more drafts accepted while a round costs the "
            "same, so the speedup rises in step with the accept length.",
        ]
    return lines


def _result_lines(result: Result) -> list[str]:
    interval = result.speedup_interval
    spread = f"95% interval {interval[0]:.2f} to {interval[1]:.2f}" if interval else "one timing, so no spread"
    sampling = f"temperature {result.temperature:g}" if result.temperature else "greedy"
    rows = {
        "accept length": f"{result.accept_length:.2f}",
        "by category": ", ".join(f"{name} {value:.2f}" for name, value in result.accept_length_by_category.items()),
        "by position": " ".join(f"{share:.2f}" for share in result.acceptance_by_position) + " (cumulative)",
        "tokens/s": f"{result.tokens_per_second:.1f}, against {result.baseline_tokens_per_second:.1f} plain",
        "speedup": f"{result.speedup:.2f}x ({spread}); {result.end_to_end_speedup:.2f}x with prefill",
        "same output": "" if result.identical_outputs is None else f"{result.identical_outputs:.0%} of answers",
    }
    return [
        f"{result.drafter} on {result.prompts} ({result.prompt_count} prompts, {result.draft_tokens} drafts, "
        f"{sampling}, batch {result.batch_size})",
        *(f"  {name:<14} {value}" for name, value in rows.items() if value),
        f"  {verdict(result)}",
    ]


def verdict(result: Result) -> str:
    low, high = result.speedup_interval or (result.speedup, result.speedup)
    even = f"It breaks even here at an accept length of about {result.accept_length / result.speedup:.2f}."
    if low > 1:
        return f"Faster than plain decoding. {even}"
    if high < 1:
        return f"Slower than plain decoding. {even}"
    return f"Not clearly faster or slower than plain decoding. {even}"
