"""The accept length over time, as one page with no script."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from specdec.report.charts import COLOURS, Line, line_chart
from specdec.support.formats import write_text

SERIES = {"accept_length": "the head that was being served", "candidate_accept_length": "the candidate"}


def write_page(history: Sequence[Mapping[str, Any]], path: Path) -> None:
    lines = [
        Line(label, colour, range(1, len(history) + 1), [each[key] for each in history])
        for (key, label), colour in zip(SERIES.items(), COLOURS, strict=False)
    ]
    chart = line_chart("Accept length on each refresh's newest conversations", lines, "refresh", "{x:.2f}")
    template = files(__package__).joinpath("page.html.jinja").read_text("utf-8")
    style = Markup(files("specdec.report").joinpath("page.css").read_text("utf-8"))
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    write_text(path, environment.from_string(template).render(history=history, chart=chart, style=style))
