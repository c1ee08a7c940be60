"""Render the history of a refresh folder as one HTML page with no script."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from specdec.report.charts import COLOURS, Line, line_chart
from specdec.support.formats import write_text

SERIES_LABELS = {
    "accept_length": "the head that was being served",
    "candidate_accept_length": "the candidate",
}
"""The label of each key of a refresh's result that is charted."""


def write_page(history: Sequence[Mapping[str, Any]], path: Path) -> None:
    """Write a chart and a table of the accept lengths in `history`, one result per refresh."""
    refresh_numbers = range(1, len(history) + 1)
    lines = [
        Line(label, colour, refresh_numbers, [result[key] for result in history])
        for (key, label), colour in zip(SERIES_LABELS.items(), COLOURS, strict=False)
    ]
    title = "Accept length on each refresh's newest conversations"
    chart = line_chart(title, lines, "refresh", "{x:.2f}")
    style = Markup(files("specdec.report").joinpath("page.css").read_text("utf-8"))
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    source = files(__package__).joinpath("page.html.jinja").read_text("utf-8")
    page = environment.from_string(source).render(history=history, chart=chart, style=style)
    write_text(path, page)
