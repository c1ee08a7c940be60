"""Line charts as inline SVG. No user's text passes through here: titles and legends are the page's."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

COLOURS = ("#1f77c4", "#e07b12", "#1b9e77", "#c04ba0", "#8a6bd1", "#b8a000", "#d6453d", "#5f8a99")
INK = "#78828c"
"""Readable on a light page and a dark one."""
STYLE: dict[Any, Any] = {
    **{"svg.fonttype": "none", "svg.hashsalt": "specdec", "font.size": 9, "text.usetex": False},
    **dict.fromkeys(("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color", "grid.color"), INK),
    **{"axes.spines.top": False, "axes.spines.right": False, "grid.alpha": 0.2},
}


class Line(NamedTuple):
    label: str
    colour: str
    x: Sequence[float]
    y: Sequence[float]
    intervals: Sequence[Sequence[float] | None] = ()


class Chart(NamedTuple):
    title: str
    lines: list[Line]
    svg: str


def line_chart(
    title: str,
    lines: list[Line],
    x_label: str,
    y_format: str,
    ticks: Sequence[str] = (),
    level: float | None = None,
    y_range: tuple[float, float] | None = None,
) -> Chart:
    """With `ticks`, x counts them. `level` is ruled across, as the value to beat."""
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(4.2, 2.5))
        axes = figure.add_axes((0.13, 0.18, 0.84, 0.78), xlabel=x_label)
        for line in lines:
            axes.plot(line.x, line.y, color=line.colour, marker="o" if len(line.x) < 30 else "", markersize=4)
            for x, interval in zip(line.x, line.intervals, strict=False):
                if interval:
                    axes.plot([x, x], interval, color=line.colour, alpha=0.35, linewidth=4, solid_capstyle="butt")
        if level is not None:
            axes.axhline(level, color=INK, linestyle="--", linewidth=1)
        if ticks:
            axes.set_xticks(range(len(ticks)), ticks)
            axes.set_xlim(-0.3, len(ticks) - 0.7)
        else:
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.set_ylim(y_range)
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(StrMethodFormatter(y_format))
        axes.grid(axis="y")
        out = io.StringIO()
        figure.savefig(
            out, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return Chart(title, lines, out.getvalue()[out.getvalue().index("<svg") :])
