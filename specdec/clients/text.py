"""A server's figures as lines of text, beside its baseline's and our own."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from specdec.report.model import AcceptanceResult
from specdec.report.verdict import gain
from specdec.support.terminal import counted, table_lines

TOLERANCE = 0.03
"""Greedy accept lengths further apart than this point to a fault in the deployment."""

Figures = Mapping[str, Any]


def _latency(values: Mapping[str, float]) -> str:
    return f"{values['p50']:.1f} / {values['p95']:.1f}"


ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "accept length": ("accept_length", "{:.2f}".format),
    "acceptance rate": ("acceptance_rate", "{:.2f}".format),
    "by position": ("acceptance_by_position", lambda shares: " ".join(f"{share:.2f}" for share in shares)),
    "tokens/s, each request": ("tokens_per_second", "{:.1f}".format),
    "tokens/s, in all": ("throughput", "{:.1f}".format),
    "first token, ms p50/p95": ("first_token_ms", _latency),
    "each token, ms p50/p95": ("token_ms", _latency),
    "request, ms p50/p95": ("request_ms", _latency),
    "speedup": ("speedup", "{:.2f}x".format),
}


def served_lines(entry: Figures, results: Sequence[AcceptanceResult]) -> list[str]:
    server = entry["server"]
    ours = _comparable(entry, results)
    columns = {"server": {**server, "speedup": entry["speedup"]}, "baseline": entry["baseline"]}
    if ours:
        keys = ("accept_length", "acceptance_rate", "acceptance_by_position", "tokens_per_second", "speedup")
        columns["specdec"] = {key: getattr(ours, key, None) for key in keys}
    shown = {title: figures for title, figures in columns.items() if figures}
    table = [["", *shown]] + [
        [name, *(show(figures[key]) if figures.get(key) else "-" for figures in shown.values())]
        for name, (key, show) in ROWS.items()
    ]
    return [
        f"{server['engine']} at {server['url']} serving {server['model']}, on {entry['prompts']} "
        f"({counted(entry['prompt_count'], 'prompt')}, {_sampling(entry)}, {_load(entry)})",
        *(f"  {line}" for line in table_lines(table)),
        *(f"  {note}" for note in (_gain_note(entry), ours and _agreement_note(entry, ours)) if note),
    ]


def sweep_lines(served: Sequence[Figures]) -> list[str]:
    """One row for each entry, if the load was swept."""
    if len(set(map(_load, served))) < 2:
        return []
    names = ("accept length", "tokens/s, each request", "tokens/s, in all", "first token, ms p50/p95", "speedup")
    rows = [["prompts", "sampling", "load", *names]]
    for entry in served:
        figures = {**entry["server"], "speedup": entry["speedup"]}
        cells = (show(figures[key]) if figures[key] else "-" for key, show in map(ROWS.__getitem__, names))
        rows.append([entry["prompts"], _sampling(entry), _load(entry), *cells])
    return table_lines(rows)


def _sampling(entry: Figures) -> str:
    sampling = f"temperature {entry['temperature']:g}" if entry["temperature"] else "greedy"
    return f"as served, mostly {sampling}" if entry["as_served"] else sampling


def _load(entry: Figures) -> str:
    if entry["concurrency"]:
        return f"concurrency {entry['concurrency']}"
    return f"{entry['rate']:g} requests/s" if entry["rate"] else f"its timestamps at {entry['replay_speed']:g}x"


def _draft_length(server: Figures) -> int:
    """An engine shortens an answer's last drafts, and llama-server lists no position that never passed."""
    return max(len(server["acceptance_by_position"]), math.ceil(server["drafts_per_round"] or 0))


def _comparable(entry: Figures, results: Sequence[AcceptanceResult]) -> AcceptanceResult | None:
    """The first drafter's result, at the server's draft length if there is one."""
    alike = [each for each in results if (each.prompts, each.temperature) == (entry["prompts"], entry["temperature"])]
    size = _draft_length(entry["server"])
    return min(alike, key=lambda each: (each.drafter != alike[0].drafter, each.draft_tokens != size), default=None)


def _gain_note(entry: Figures) -> str:
    if entry["speedup"] is None:
        return "For a speedup, give --baseline-server: the same engine and target, without a head."
    speedup, same = gain(entry["speedup"], entry["speedup_interval"]), entry["identical_outputs"]
    note = f"Speedup {speedup}; {entry['throughput_speedup']:.2f}x in throughput."
    return note if same is None else f"{note} {same:.0%} of answers equal the baseline's."


def _agreement_note(entry: Figures, ours: AcceptanceResult) -> str:
    theirs, size = entry["server"]["accept_length"], _draft_length(entry["server"])
    if theirs is None:
        return ""
    if size and ours.draft_tokens != size:
        return f"The server drafts {size} tokens, not {ours.draft_tokens}. To compare, pass --draft-tokens {size}."
    gap = theirs / (ours.engine_accept_length or ours.accept_length) - 1
    how = ", drafted as an engine does" if ours.engine_accept_length else ""
    note = f"The server's accept length is {gap:+.1%} from ours{how}."
    if entry["temperature"]:
        return note
    return note if gap > -TOLERANCE else f"{note} Check that it runs this head and target, with the exported command."
