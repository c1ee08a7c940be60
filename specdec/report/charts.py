"""Draw line charts as inline SVG.

No user's text goes into the SVG. The page renders titles and legends itself, and escapes them.
"""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

COLOURS = ("#1f77c4", "#e07b12", "#1b9e77", "#c04ba0", "#8a6bd1", "#b8a000", "#d6453d", "#5f8a99")
AXIS_COLOUR = "#78828c"
"""A grey that is readable on both a light page and a dark one."""
MARKER_LIMIT = 30
"""A line with this many points or more is drawn without markers."""
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "specdec",
    "font.size": 9,
    "text.usetex": False,
    "axes.edgecolor": AXIS_COLOUR,
    "axes.labelcolor": AXIS_COLOUR,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.color": AXIS_COLOUR,
    "ytick.color": AXIS_COLOUR,
    "grid.color": AXIS_COLOUR,
    "grid.alpha": 0.2,
}


class Line(NamedTuple):
    """One data series of a chart."""

    label: str
    colour: str
    x: Sequence[float]
    y: Sequence[float]
    intervals: Sequence[Sequence[float] | None] = ()
    """The `[low, high]` error bar of each point that has one."""


class Chart(NamedTuple):
    """A rendered chart, with the title and the lines that the page needs for caption and legend."""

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
    """Plot `lines` and return the chart as SVG.

    `y_format` formats the y axis's labels, as in `{x:.0%}`. With `ticks`, the x axis is
    categorical, and x values are indices into `ticks`. `level` is the y value of a dashed
    horizontal reference line.
    """
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(4.2, 2.5))
        axes = figure.add_axes((0.13, 0.18, 0.84, 0.78), xlabel=x_label)
        for line in lines:
            _plot_line(axes, line)
        if level is not None:
            axes.axhline(level, color=AXIS_COLOUR, linestyle="--", linewidth=1)
        if ticks:
            axes.set_xticks(range(len(ticks)), ticks)
            axes.set_xlim(-0.3, len(ticks) - 0.7)
        else:
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.set_ylim(y_range)
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(StrMethodFormatter(y_format))
        axes.grid(axis="y")
        svg = _render_svg(figure)
    return Chart(title, lines, svg)


def _plot_line(axes: Axes, line: Line) -> None:
    """Draw one series and its error bars on `axes`."""
    marker = "o" if len(line.x) < MARKER_LIMIT else ""
    axes.plot(line.x, line.y, color=line.colour, marker=marker, markersize=4)
    for x, interval in zip(line.x, line.intervals, strict=False):
        if interval:
            axes.plot(
                [x, x], interval, color=line.colour, alpha=0.35, linewidth=4, solid_capstyle="butt"
            )


def _render_svg(figure: Figure) -> str:
    """Return the figure's `<svg>` element, without the XML prologue and without metadata."""
    buffer = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(buffer, format="svg", transparent=True, metadata=no_metadata)
    document = buffer.getvalue()
    return document[document.index("<svg") :]
