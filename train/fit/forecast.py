"""Where a run's learning curve is heading. An accept length rises about evenly with each doubling of the steps."""

import math
from collections.abc import Sequence
from statistics import linear_regression
from typing import NamedTuple

LATEST = 4
"""Only so many validations count, since the curve is steeper at its start."""
MARGIN, DOUBT = 0.03, 0.5
"""The range reaches this far either way, and further by this share of the gain that is still to come."""
SLOWING = 0.8
"""A doubling adds about this much of what the one before it did."""


class Forecast(NamedTuple):
    low: float
    high: float
    doubling: float
    """What twice the budget would add."""


def forecast(curve: Sequence[tuple[int, float]], spent: float) -> Forecast | None:
    """`curve` has each validation's step and accept length, and `spent` is the budget's share at the last one."""
    if len(points := [(math.log2(step), length) for step, length in curve[-LATEST:] if step]) < 2:
        return None
    slope = max(0.0, linear_regression(*zip(*points, strict=True)).slope)
    coming = slope * -math.log2(min(spent, 1))
    # A run keeps its best head.
    middle, margin = max(points[-1][1] + coming, *(length for _, length in curve)), MARGIN + DOUBT * coming
    return Forecast(max(1.0, middle - margin), middle + margin, SLOWING * slope)


def in_words(expected: Forecast, finished: bool) -> str:
    doubling = f"Twice the budget, with twice the answers, would add about {expected.doubling:.2f}."
    return doubling if finished else f"It should end between {expected.low:.2f} and {expected.high:.2f}. {doubling}"
