"""Calibrate a head's confidence on held-out completions, with a scale and a shift for each depth.

Draft tokens are counted in a histogram of their confidence logits. So memory stays fixed, and
processes need only add up their counts.
"""

import torch
from torch import Tensor

NUM_BINS = 128
MAX_LOGIT = 8.0
"""The histogram covers the logits from minus this to plus this."""
PRIOR_STRENGTH = 2.0
"""The pull towards leaving a logit unchanged, which decides at a depth with few draft tokens."""
NEWTON_STEPS = 50
NUM_ERROR_BINS = 10


def new_histogram(depth: int) -> Tensor:
    """Return empty counts [2, depth, NUM_BINS] of draft tokens, and of the accepted ones."""
    return torch.zeros(2, depth, NUM_BINS)


def update_histogram(histogram: Tensor, logits: Tensor, accepted: Tensor, reached: Tensor) -> None:
    """Count draft tokens into `histogram` by their confidence `logits`, in place.

    Only those marked in `reached` count: the ones whose predecessors were all accepted. `logits`,
    `accepted` and `reached` are [depth, anchors].
    """
    bins = ((logits + MAX_LOGIT) / (2 * MAX_LOGIT) * NUM_BINS).long().clamp(0, NUM_BINS - 1)
    counts = torch.stack([reached, reached & accepted]).float()
    histogram.scatter_add_(2, bins.expand(2, -1, -1), counts)


def fit_calibration(histogram: Tensor) -> tuple[Tensor, float, float]:
    """Fit each depth's scale and shift of the confidence logit, by logistic regression.

    Returns them as [depth, 2], with the expected calibration error before and after applying them.
    """
    drafted, accepted = histogram.double()
    bin_logits = (torch.arange(NUM_BINS).double() + 0.5) * 2 * MAX_LOGIT / NUM_BINS - MAX_LOGIT
    inputs = torch.stack([bin_logits, torch.ones(NUM_BINS)])
    identity = torch.tensor([1.0, 0.0]).double()
    # Newton's method can overshoot from a confident start, and does not from zero.
    coefficients = drafted.new_zeros(len(drafted), 2)
    for _ in range(NEWTON_STEPS):
        probs = (coefficients @ inputs).sigmoid()
        gradient = (drafted * probs - accepted) @ inputs.T
        gradient = gradient + PRIOR_STRENGTH * (coefficients - identity)
        variance = drafted * probs * (1 - probs)
        hessian = (variance[:, None] * inputs) @ inputs.T + PRIOR_STRENGTH * torch.eye(2)
        coefficients = coefficients - torch.linalg.solve(hessian, gradient)
    error_before = _calibration_error(bin_logits.expand_as(drafted).sigmoid(), drafted, accepted)
    error_after = _calibration_error((coefficients @ inputs).sigmoid(), drafted, accepted)
    return coefficients.float(), error_before, error_after


def _calibration_error(probs: Tensor, drafted: Tensor, accepted: Tensor) -> float:
    """Return the expected calibration error of the acceptance probabilities `probs`.

    That is the mean gap between predicted and true acceptance, taken by depth and by tenth of
    probability. `drafted` and `accepted` are counts. All three are [depth, NUM_BINS].
    """
    error_bins = (probs * NUM_ERROR_BINS).long().clamp(max=NUM_ERROR_BINS - 1)
    gaps = drafted.new_zeros(len(drafted), NUM_ERROR_BINS)
    gaps.scatter_add_(1, error_bins, drafted * probs - accepted)
    return float(gaps.abs().sum() / drafted.sum())
