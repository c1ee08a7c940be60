"""95% confidence intervals for metrics that are pooled over prompts or timings.

They use Student's t with the jackknife's standard error. Unlike a percentile bootstrap, this keeps
its coverage with a dozen observations, and is suitably wide with two.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

NORMAL_QUANTILE = 1.959964
"""The 97.5% quantile of the standard normal distribution."""
SMALL_SAMPLE_T_QUANTILES = {1: 12.706, 2: 4.303, 3: 3.182}
"""The 97.5% quantile of Student's t, by degrees of freedom."""


def t_quantile(degrees_of_freedom: float) -> float:
    """Return the 97.5% quantile of Student's t distribution.

    From four degrees of freedom on it uses Fisher's series, which is within a thousandth.
    """
    if degrees_of_freedom < 4:
        return SMALL_SAMPLE_T_QUANTILES[max(1, int(degrees_of_freedom))]
    return (
        NORMAL_QUANTILE
        + 2.37227 / degrees_of_freedom
        + 2.8225 / degrees_of_freedom**2
        + 2.5558 / degrees_of_freedom**3
        + 1.5895 / degrees_of_freedom**4
    )


class Estimate(NamedTuple):
    """An estimated value with its uncertainty."""

    value: float
    standard_error: float
    degrees_of_freedom: float

    @property
    def interval(self) -> list[float]:
        """Return the 95% confidence interval as `[low, high]`."""
        margin = t_quantile(self.degrees_of_freedom) * self.standard_error
        return [self.value - margin, self.value + margin]

    def minus(self, other: "Estimate") -> "Estimate":
        """Subtract an independent estimate. The result has Welch's degrees of freedom."""
        variance = self.standard_error**2 + other.standard_error**2
        denominator = (
            self.standard_error**4 / self.degrees_of_freedom
            + other.standard_error**4 / other.degrees_of_freedom
        )
        degrees_of_freedom = variance**2 / denominator if denominator else 1
        return Estimate(self.value - other.value, math.sqrt(variance), degrees_of_freedom)


def jackknife(
    observations: Sequence[Sequence[float]], statistic: Callable[[np.ndarray], np.ndarray]
) -> Estimate | None:
    """Estimate `statistic` and its standard error, by leaving out one observation at a time.

    Each observation is a row of numbers, and `statistic` takes the columns' sums along its first
    axis. Fewer than two observations give None.
    """
    if len(observations) < 2:
        return None
    table = np.array(observations, dtype=float)
    totals = table.sum(0)
    leave_one_out = statistic((totals - table).T)
    degrees_of_freedom = len(table) - 1
    standard_error = leave_one_out.std() * math.sqrt(degrees_of_freedom)
    return Estimate(float(statistic(totals)), float(standard_error), degrees_of_freedom)
