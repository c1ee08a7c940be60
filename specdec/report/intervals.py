"""95% intervals for figures that are pooled over prompts or timings: Student's t, with the jackknife's error.

Unlike a percentile bootstrap, this holds its level for a dozen units, and is honestly wide for two.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

NORMAL = 1.959964
SMALL_T = {1: 12.706, 2: 4.303, 3: 3.182}


def t_quantile(freedom: float) -> float:
    """At 97.5%. From four degrees of freedom on, Fisher's series is within a thousandth."""
    if freedom < 4:
        return SMALL_T[max(1, int(freedom))]
    return NORMAL + 2.37227 / freedom + 2.8225 / freedom**2 + 2.5558 / freedom**3 + 1.5895 / freedom**4


class Estimate(NamedTuple):
    value: float
    error: float
    freedom: float

    @property
    def interval(self) -> list[float]:
        margin = t_quantile(self.freedom) * self.error
        return [self.value - margin, self.value + margin]

    def less(self, other: "Estimate") -> "Estimate":
        """The difference from an independent estimate, with Welch's degrees of freedom."""
        variance = self.error**2 + other.error**2
        parts = sum(each.error**4 / each.freedom for each in (self, other))
        return Estimate(self.value - other.value, math.sqrt(variance), variance**2 / parts if parts else 1)


def jackknife(units: Sequence[Sequence[float]], figure: Callable[[np.ndarray], np.ndarray]) -> Estimate | None:
    """`figure` takes the sum of each column over the units. With fewer than two there is no estimate."""
    if len(units) < 2:
        return None
    table = np.array(units, dtype=float)
    without_each = figure((table.sum(0) - table).T)
    return Estimate(float(figure(table.sum(0))), float(without_each.std() * math.sqrt(len(table) - 1)), len(table) - 1)
