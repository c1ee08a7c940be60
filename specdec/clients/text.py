"""Format a measured server's metrics as text, beside its baseline's and specdec's own."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from specdec.report.results import AcceptanceResult
from specdec.report.verdict import format_speedup
from specdec.support.terminal import format_count, table_lines

MAX_ACCEPT_LENGTH_SHORTFALL = 0.03
"""A greedy accept length that is further below specdec's suggests an error in the deployment."""

ServedEntry = Mapping[str, Any]
"""An entry of a report's `served` list."""
ServerMetrics = Mapping[str, Any]
"""The `server` or the `baseline` section of such an entry."""


def _format_percentiles(milliseconds: Mapping[str, float]) -> str:
    """Format a latency's median and 95th percentile, as in `12.0 / 15.5`."""
    return f"{milliseconds['p50']:.1f} / {milliseconds['p95']:.1f}"


def _format_rates(rates: Sequence[float]) -> str:
    """Format the acceptance rate of each draft position, as in `0.75 0.50`."""
    return " ".join(f"{rate:.2f}" for rate in rates)


METRIC_FORMATS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "accept_length": ("accept length", "{:.2f}".format),
    "acceptance_rate": ("acceptance rate", "{:.2f}".format),
    "acceptance_by_position": ("by position", _format_rates),
    "tokens_per_second": ("tokens/s, each request", "{:.1f}".format),
    "throughput": ("tokens/s, in all", "{:.1f}".format),
    "first_token_ms": ("first token, ms p50/p95", _format_percentiles),
    "token_ms": ("each token, ms p50/p95", _format_percentiles),
    "request_ms": ("request, ms p50/p95", _format_percentiles),
    "speedup": ("speedup", "{:.2f}x".format),
}
"""The label and the formatter of each metric."""
SPECDEC_METRICS = (
    "accept_length",
    "acceptance_rate",
    "acceptance_by_position",
    "tokens_per_second",
    "speedup",
)
"""The metrics that specdec's own results have too."""
SWEEP_METRICS = ("accept_length", "tokens_per_second", "throughput", "first_token_ms", "speedup")


def served_lines(entry: ServedEntry, results: Sequence[AcceptanceResult]) -> list[str]:
    """Return the heading, table and notes for one entry of a report's `served` list.

    `results` are those of specdec's own engine, the closest of which is shown for comparison.
    """
    server = entry["server"]
    result = _closest_result(entry, results)
    columns = {"server": {**server, "speedup": entry["speedup"]}}
    if entry["baseline"]:
        columns["baseline"] = entry["baseline"]
    notes = [_speedup_note(entry)]
    if result:
        columns["specdec"] = {key: getattr(result, key, None) for key in SPECDEC_METRICS}
        notes.append(_agreement_note(entry, result))
    table = [["", *columns]]
    for key, (label, _) in METRIC_FORMATS.items():
        table.append([label, *(_format_metric(metrics, key) for metrics in columns.values())])
    heading = (
        f"{server['engine']} at {server['url']} serving {server['model']}, on {entry['prompts']} "
        f"({format_count(entry['prompt_count'], 'prompt')}, {_describe_sampling(entry)}, "
        f"{_describe_load(entry)})"
    )
    body = [*table_lines(table), *filter(None, notes)]
    return [heading, *(f"  {line}" for line in body)]


def sweep_lines(served: Sequence[ServedEntry]) -> list[str]:
    """Return a table with a row for each entry, or no lines unless they have several loads."""
    if len(set(map(_describe_load, served))) < 2:
        return []
    labels = [METRIC_FORMATS[key][0] for key in SWEEP_METRICS]
    table = [["prompts", "sampling", "load", *labels]]
    for entry in served:
        metrics = {**entry["server"], "speedup": entry["speedup"]}
        cells = [_format_metric(metrics, key) for key in SWEEP_METRICS]
        table.append([entry["prompts"], _describe_sampling(entry), _describe_load(entry), *cells])
    return table_lines(table)


def _format_metric(metrics: ServerMetrics, key: str) -> str:
    """Format the metric `key` for a table cell, or return "-" if it is missing or zero."""
    _, formatter = METRIC_FORMATS[key]
    return formatter(metrics[key]) if metrics.get(key) else "-"


def _describe_sampling(entry: ServedEntry) -> str:
    """Describe how an entry's requests were sampled, as in `greedy` or `temperature 0.7`."""
    sampling = f"temperature {entry['temperature']:g}" if entry["temperature"] else "greedy"
    return f"as served, mostly {sampling}" if entry["as_served"] else sampling


def _describe_load(entry: ServedEntry) -> str:
    """Describe an entry's load: its concurrency, its request rate or its replay speed."""
    if entry["concurrency"]:
        return f"concurrency {entry['concurrency']}"
    if entry["rate"]:
        return f"{entry['rate']:g} requests/s"
    return f"its timestamps at {entry['replay_speed']:g}x"


def _infer_draft_length(server: ServerMetrics) -> int:
    """Infer a server's draft length from its metrics, or return 0 if they do not show it.

    Either clue may fall short: an engine shortens a completion's last drafts, and llama-server
    lists no position that was never accepted.
    """
    num_positions = len(server["acceptance_by_position"])
    return max(num_positions, math.ceil(server["drafts_per_round"] or 0))


def _closest_result(
    entry: ServedEntry, results: Sequence[AcceptanceResult]
) -> AcceptanceResult | None:
    """Return the first drafter's result on the entry's prompts and temperature, if there is one.

    A result at the server's draft length is preferred.
    """
    candidates = [
        result
        for result in results
        if result.prompts == entry["prompts"] and result.temperature == entry["temperature"]
    ]
    if not candidates:
        return None
    draft_length = _infer_draft_length(entry["server"])
    for result in candidates:
        if result.drafter == candidates[0].drafter and result.draft_tokens == draft_length:
            return result
    return candidates[0]


def _speedup_note(entry: ServedEntry) -> str:
    """Return a note on the speedup over the baseline server, or on how to measure one."""
    if entry["speedup"] is None:
        return "For a speedup, give --baseline-server: the same engine and target, without a head."
    speedup = format_speedup(entry["speedup"], entry["speedup_interval"])
    note = f"Speedup {speedup}; {entry['throughput_speedup']:.2f}x in throughput."
    if entry["identical_outputs"] is not None:
        note += f" {entry['identical_outputs']:.0%} of completions equal the baseline's."
    return note


def _agreement_note(entry: ServedEntry, result: AcceptanceResult) -> str:
    """Return a note that compares the server's accept length with that of specdec's `result`.

    It is "" if the server has none. It says so if the draft lengths differ, and advises a check
    if a greedy accept length falls short.
    """
    server_accept_length = entry["server"]["accept_length"]
    if server_accept_length is None:
        return ""
    draft_length = _infer_draft_length(entry["server"])
    if draft_length and result.draft_tokens != draft_length:
        return (
            f"The server drafts {draft_length} tokens, not {result.draft_tokens}. To compare, pass "
            f"--draft-tokens {draft_length}."
        )
    gap = server_accept_length / (result.engine_accept_length or result.accept_length) - 1
    qualifier = ", drafted as an engine does" if result.engine_accept_length else ""
    note = f"The server's accept length is {gap:+.1%} from ours{qualifier}."
    if not entry["temperature"] and gap <= -MAX_ACCEPT_LENGTH_SHORTFALL:
        note += " Check that it runs this head and target, with the exported command."
    return note
