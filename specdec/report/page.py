"""A report as one HTML page, with no script and nothing to fetch."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from importlib.resources import files
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from specdec.engine.requests import AUTO
from specdec.prompts.sources import is_builtin
from specdec.report import text
from specdec.report.charts import COLOURS, Chart, Line, line_chart
from specdec.report.model import Report, Result, Verdict
from specdec.report.verdict import outcome, runners
from specdec.support.formats import read_metrics, write_text
from specdec.support.terminal import printable

CURVE_POINTS = 150


class PageSection(NamedTuple):
    """One prompt source at one temperature."""

    verdict: Verdict
    chosen: Result
    """The verdict's setting, or the first if it has none."""
    results: list[Result]
    charts: list[Chart]


def write_page(report: Report, path: Path, metrics: Path | None = None) -> None:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_visible
    )
    template, style = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.html.jinja", "page.css"))
    names = [name for each in report.results for name in (each.drafter, *each.rounds_by_proposer)]
    colours = dict(zip(dict.fromkeys(names), cycle(COLOURS), strict=False))
    page = environment.from_string(template).render(
        report=report,
        sections=[_section(verdict, report.results, colours) for verdict in report.verdicts],
        curves=_curves(metrics) if metrics and metrics.is_file() else [],
        colours=colours,
        style=Markup(style),
        text=text,
        outcome=outcome,
        runners=runners,
    )
    quotes_user = any(result.samples and not is_builtin(result.prompts) for result in report.results)
    write_text(path, page, private=quotes_user)


def _visible(value: Any) -> Any:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _section(verdict: Verdict, everything: list[Result], colours: dict[str, str]) -> PageSection:
    results = [
        each for each in everything if (each.prompts, each.temperature) == (verdict.prompts, verdict.temperature)
    ]
    setting = verdict.drafter, verdict.draft_tokens, verdict.batch_size
    chosen = next(
        (each for each in results if (each.drafter, each.draft_tokens, each.batch_size) == setting), results[0]
    )
    by_drafter: dict[str, list[Result]] = defaultdict(list)
    for each in results:
        by_drafter[each.drafter].append(each)
    at_batch = [[each for each in own if each.batch_size == chosen.batch_size] for own in by_drafter.values()]

    def label(result: Result, drafts: bool = True) -> str:
        return result.drafter + f", {result.drafts}" * drafts + " (not the target's output)" * (not result.exact)

    def speedups(title: str, series: Iterable[list[Result]], x_label: str, x: Callable[[Result], Any]) -> Chart:
        ticks, lines = sorted({x(each) for each in results}, key=lambda tick: (tick == AUTO, tick)), []
        for own in (sorted(own, key=lambda each: ticks.index(x(each))) for own in series):
            points = [ticks.index(x(each)) for each in own], [each.end_to_end_speedup for each in own]
            name = label(own[0], drafts=len({each.draft_tokens for each in own}) == 1)
            lines.append(Line(name, colours[own[0].drafter], *points, [each.end_to_end_interval for each in own]))
        return line_chart(title, lines, x_label, "{x:.2f}x", list(map(str, ticks)), level=1)

    positions = []
    for own in at_batch:
        longest = max(own, key=lambda each: (each.draft_tokens != AUTO, len(each.acceptance_by_position)))
        shares = longest.acceptance_by_position
        positions.append(Line(label(longest), colours[longest.drafter], range(1, len(shares) + 1), shares))
    lengths = [
        chosen.draft_tokens if own[0].drafter == chosen.drafter else max(own, key=_gain).draft_tokens
        for own in at_batch
    ]
    by_batch = [
        [each for each in own if each.draft_tokens == length]
        for own, length in zip(by_drafter.values(), lengths, strict=True)
    ]
    charts = [
        line_chart("Acceptance by position (cumulative)", positions, "draft position", "{x:.0%}", y_range=(0, 1.03)),
        speedups(
            "Speedup by draft length",
            at_batch,
            f"draft tokens, at batch {text.batch(chosen)}",
            lambda each: each.draft_tokens,
        ),
    ]
    if len({each.largest_batch for each in results}) > 1:
        charts.append(speedups("Speedup by batch size", by_batch, "batch size", lambda r: r.largest_batch))
    return PageSection(verdict, chosen, results, charts)


def _gain(result: Result) -> float:
    return result.end_to_end_speedup


def _curves(path: Path) -> list[Chart]:
    titles = {"loss": "Training loss", "validation/accept_length": "Accept length on held-out answers"}
    points: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for row in read_metrics(path):
        for key in titles.keys() & row.keys():
            points[key].append((row["step"], row[key]))
    charts = []
    for key in filter(points.__contains__, titles):
        parts = np.array_split(np.array(points[key]), min(CURVE_POINTS, len(points[key])))
        steps, values = np.array([part.mean(0) for part in parts]).T
        charts.append(line_chart(titles[key], [Line("", COLOURS[0], steps, values)], "step", "{x:.3g}"))
    return charts
