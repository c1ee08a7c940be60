"""A report as lines of text."""

from collections.abc import Mapping, Sequence
from typing import Any

from specdec.report.model import AcceptanceResult, Comparison, Drift, Group, Oracle, Paired, Replay, Report, Result
from specdec.report.pairing import change
from specdec.report.verdict import FEWEST_TIMINGS, LOSES, PAYS, gain, outcome, runners
from specdec.support.terminal import counted, table_lines

SHORT_RUN_TOKENS = 5_000_000
NOT_THE_TARGETS = "Synthetic acceptance or sparse verification: its output is not the target's."
INTERRUPTED = "The evaluation was interrupted. These are the figures of the batches that it finished."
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
        sources = dict.fromkeys(each.prompts for each in report.results)
        blocks += [_table([each for each in report.results if each.prompts == name]) for name in sources]
    else:
        blocks += [_result_lines(each, report.engines) for each in report.results]
    blocks += [_acceptance_table(report.acceptance)] if report.acceptance else []
    blocks += [[comparison_line(each) for each in report.comparisons], [oracle_line(each) for each in report.oracle]]
    blocks += [[line for each in report.drift or [] for line in drift_lines(each)], short_run_lines(report)]
    blocks += [[f"{each.drafter} on {each.prompts}: {each.message}", f"  {each.remedy}"] for each in report.findings]
    blocks += [_replay_lines(report.replay)] if report.replay else []
    blocks.append([INTERRUPTED] * report.interrupted)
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
        f"This was a short run: {report.training['tokens']:,} training tokens. A longer one gets more drafts "
        "accepted at the same cost of a round, and so is faster. Raise --minutes, or in a recipe data.limit and "
        "train.max_minutes."
    ]


def _replay_lines(replay: Replay) -> list[str]:
    return [
        "No answers were held out, so there is no accept length. Set data.validation above 0 in a new run."
        if replay.accept_length is None
        else f"Accept length {replay.accept_length:.2f} at {counted(replay.draft_tokens, 'draft')}, replayed greedily "
        "on the held-out answers.",
        "Nothing was timed. For the speedup, serve the target with and without the head, and add your --prompts:",
        *(f"  {command}" for command in replay.commands),
    ]


def _lengths(groups: dict[str, Group]) -> str:
    return ", ".join(f"{name} {group.accept_length:.2f}" for name, group in groups.items())


def _by_position(shares: Sequence[float]) -> str:
    """They only fall, so the list ends at the first that rounds to nothing."""
    texts = [f"{share:.2f}" for share in shares]
    return " ".join(texts[: texts.index("0.00") + 1] if "0.00" in texts else texts)


def _acceptance_table(results: list[AcceptanceResult]) -> list[str]:
    rows = [["drafter", "prompts", "sampling", "drafts", "accept length", "95%", "in an engine"]]
    for each in results:
        setting = each.drafter + "*" * (not each.exact), each.prompts, each.sampling, str(each.draft_tokens)
        lengths = each.accept_length, each.engine_accept_length or each.accept_length
        rows.append([*setting, f"{lengths[0]:.2f}", span(each.accept_length_interval), f"{lengths[1]:.2f}"])
    longest = {(each.drafter, each.prompts): each for each in results}.values()
    return [
        *table_lines(rows),
        *(f"{r.drafter} on {r.prompts}, {r.drafts}: {_lengths(r.by_setting)}" for r in longest if r.by_setting),
        *([] if all(each.exact for each in results) else [f"* {NOT_THE_TARGETS}"]),
        "Nothing was timed, so there is no verdict.",
    ]


def _result_lines(result: Result, engines: Sequence[str]) -> list[str]:
    ours, base, theirs = result.latency, result.baseline_latency, result.engine_accept_length
    rows = {
        "accept length": f"{result.accept_length:.2f}" + (f"; {theirs:.2f} as an engine drafts" if theirs else ""),
        "by category": _lengths(result.by_category),
        "by modality": _lengths(result.by_modality),
        "by turn": _lengths(result.by_turn),
        "by setting": _lengths(result.by_setting),
        "in the answer": _lengths(result.by_answer_position) if len(result.by_answer_position) > 1 else "",
        "by position": f"{_by_position(result.acceptance_by_position)} (cumulative)",
        "rounds by": ", ".join(f"{name} {share:.0%}" for name, share in result.rounds_by_proposer.items()),
        "tokens/s": f"{result.tokens_per_second:.1f}, against {result.baseline_tokens_per_second:.1f} plain",
        "speedup": f"{gain(result.speedup, result.speedup_interval)}; {result.end_to_end_speedup:.2f}x with prefill",
        **{
            title: f"{percentiles(ours[key])} ms, against {percentiles(base[key])} plain (median / 95th percentile)"
            for key, title in LATENCIES.items()
        },
        "round time": f"{result.draft_share:.0%} drafting, {result.verify_share:.0%} verifying",
        "overlap": _overlap(result),
        "divergence": divergence(result),
        "peak memory": gigabytes(result.peak_memory_bytes) if result.peak_memory_bytes else "",
        "same output": "" if result.identical_outputs is None else f"{result.identical_outputs:.0%} of answers",
    }
    return [
        f"{result.drafter} on {result.prompts} ({counted(result.prompt_count, 'prompt')}, {result.drafts}, "
        f"{result.sampling}, batch {batch(result)})",
        *([] if result.exact else [f"  {NOT_THE_TARGETS}"]),
        *(f"  {name:<14} {value}" for name, value in rows.items() if value),
        f"  {break_even(result, engines)}",
    ]


def _overlap(result: Result) -> str:
    if result.hit_rate is not None:
        return f"hit rate {result.hit_rate:.0%}: the rounds whose draft was made while the target verified"
    return f"drafting while verifying could gain at most {result.overlap_bound:.2f}x" if result.overlap_bound else ""


def divergence(result: AcceptanceResult) -> str:
    if not (found := result.divergence):
        return ""
    return f"{found['kl']:.3g} nats from the dense target; the same best token at {found['same_best_token']:.1%}"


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
    tree += f", drafts cut below {results[0].draft_p_min:g}" if results[0].draft_p_min else ""
    tree += f", none shorter than {results[0].draft_n_min}" if results[0].draft_n_min else ""
    return [
        f"{results[0].prompts} ({counted(results[0].prompt_count, 'prompt')}{tree}; "
        "times in ms, median / 95th percentile)",
        *table_lines(rows),
        *([] if all(each.exact for each in results) else [f"* {NOT_THE_TARGETS}"]),
    ]


def break_even(result: Result, engines: Sequence[str] = ()) -> str:
    """Its first sentence says what the verdict says of this setting."""
    own = outcome(result, engines)
    if result.timings < FEWEST_TIMINGS:
        return "Too few timings to call it faster or slower than plain decoding."
    words = {PAYS: "Faster", LOSES: "Slower"}.get(own, "Not clearly faster or slower")
    where = "" if own != PAYS or runners(result, engines) else ", but only in specdec's decoder"
    # Prefill takes as long with a drafter as without, so it moves the speedup but not the point where that is 1.
    even = result.accept_length / result.speedup
    return f"{words} than plain decoding{where}. It breaks even here at an accept length of about {even:.2f}."


def _where(each: Comparison | Drift) -> str:
    return f"{each.prompts} (drafts {each.draft_tokens}, temperature {each.temperature:g}, batch {each.batch_size})"


def _gain_in_words(each: Paired) -> str:
    """As in: +0.42 (95% interval 0.21 to 0.65), higher; better on 10 of 12 prompts, worse on 1."""
    interval = each.accept_length_gain_interval
    spread = f" (95% interval {interval[0]:+.2f} to {interval[1]:+.2f})" if interval else ""
    counts = f"better on {each.wins} of {counted(each.paired_prompts, 'prompt')}, worse on {each.losses}"
    counts = counts if each.paired_prompts else "not paired, since the reports do not list the same prompts"
    return f"{each.accept_length_gain or 0:+.2f}{spread}, {change(interval)}; {counts}"


def comparison_line(each: Comparison) -> str:
    speed = "" if each.ratio is None else f" Speed {gain(each.ratio, each.interval)}."
    return f"{each.drafter} against {each.other} on {_where(each)}: accept length {_gain_in_words(each)}.{speed}"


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
    if each.accept_length is None:
        return [f"{start} {each.change}."]
    before, now = each.accept_length
    speedups = f" Speedup {each.speedup[0]:.2f}x -> {each.speedup[1]:.2f}x." if each.speedup else ""
    categories = ", ".join(f"{name} {old:.2f} -> {new:.2f}" for name, (old, new) in each.by_category.items())
    return [
        f"{start} accept length {before:.2f} -> {now:.2f}: {_gain_in_words(each)}.{speedups}",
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
