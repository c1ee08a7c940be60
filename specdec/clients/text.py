"""A server's figures as lines of text, beside its baseline's and our own."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from specdec.report.model import Result
from specdec.support.terminal import counted, table_lines

TOLERANCE = 0.03
"""Greedy accept lengths further apart than this point to a fault in the deployment."""

Figures = Mapping[str, Any]


def _latency(values: Mapping[str, float]) -> str:
    return f"{values['p50']:.1f} / {values['p95']:.1f}"


ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "accept length": ("accept_length", "{:.2f}".format),
    "by position": ("acceptance_by_position", lambda shares: " ".join(f"{share:.2f}" for share in shares)),
    "tokens/s, each request": ("tokens_per_second", "{:.1f}".format),
    "tokens/s, in all": ("throughput", "{:.1f}".format),
    "first token, ms p50/p95": ("first_token_ms", _latency),
    "each token, ms p50/p95": ("token_ms", _latency),
    "request, ms p50/p95": ("request_ms", _latency),
    "speedup": ("speedup", "{:.2f}x".format),
}


def served_lines(entry: Figures, results: Sequence[Result]) -> list[str]:
    server = entry["server"]
    ours = _comparable(entry, results)
    columns = {"server": {**server, "speedup": entry["speedup"]}, "baseline": entry["baseline"]}
    if ours:
        keys = ("accept_length", "acceptance_by_position", "tokens_per_second", "speedup")
        columns["specdec"] = {key: getattr(ours, key) for key in keys}
    shown = {title: figures for title, figures in columns.items() if figures}
    table = [["", *shown]] + [
        [name, *(show(figures[key]) if figures.get(key) else "-" for figures in shown.values())]
        for name, (key, show) in ROWS.items()
    ]
    sampling = f"temperature {entry['temperature']:g}" if entry["temperature"] else "greedy"
    return [
        f"{server['engine']} at {server['url']} serving {server['model']}, on {entry['prompts']} "
        f"({counted(entry['prompt_count'], 'prompt')}, {sampling}, concurrency {entry['concurrency']})",
        *(f"  {line}" for line in table_lines(table)),
        *(f"  {note}" for note in (_gain_note(entry), ours and _agreement_note(entry, ours)) if note),
    ]


def _draft_length(server: Figures) -> int:
    """An engine shortens an answer's last drafts, and llama-server lists no position that never passed."""
    return max(len(server["acceptance_by_position"]), math.ceil(server["drafts_per_round"] or 0))


def _comparable(entry: Figures, results: Sequence[Result]) -> Result | None:
    """The first drafter's result, at the server's draft length if there is one."""
    alike = [each for each in results if (each.prompts, each.temperature) == (entry["prompts"], entry["temperature"])]
    size = _draft_length(entry["server"])
    return min(alike, key=lambda each: (each.drafter != alike[0].drafter, each.draft_tokens != size), default=None)


def _gain_note(entry: Figures) -> str:
    if entry["speedup"] is None:
        return "For a speedup, give --baseline-server: the same engine and target, without a head."
    interval, same = entry["speedup_interval"], entry["identical_outputs"]
    spread = f"95% interval {interval[0]:.2f} to {interval[1]:.2f}" if interval else "one timing, so no spread"
    note = f"Speedup {entry['speedup']:.2f}x ({spread}); {entry['throughput_speedup']:.2f}x in throughput."
    return note if same is None else f"{note} {same:.0%} of answers equal the baseline's."


def _agreement_note(entry: Figures, ours: Result) -> str:
    theirs, size = entry["server"]["accept_length"], _draft_length(entry["server"])
    if theirs is None:
        return ""
    if ours.draft_tokens != size:
        return f"The server drafts {size} tokens, not {ours.draft_tokens}. To compare, pass --draft-tokens {size}."
    gap = theirs / ours.accept_length - 1
    note = f"The server's accept length is {gap:+.1%} from ours."
    if entry["temperature"]:
        return f"{note} Engines draft their best token when sampling; --draft-rule best does the same."
    return note if gap > -TOLERANCE else f"{note} Check that it runs this head and target, with the exported command."
