"""Make a head's confidence true of held-out answers, by a scale and a shift of its logit at each depth.

Drafts are counted in bins of that logit, so memory stays fixed and processes need only add up their counts.
"""

import torch
from torch import Tensor

BINS, LIMIT = 128, 8.0
PRIOR = 2.0
"""The pull towards leaving a logit as it is, which decides where a depth has few drafts."""
NEWTON_STEPS = 50
ERROR_BINS = 10


def new_tally(depth: int) -> Tensor:
    """[2, depth, BINS]: the drafts, and those of them that were accepted."""
    return torch.zeros(2, depth, BINS)


def tally(counts: Tensor, logits: Tensor, accepted: Tensor, reached: Tensor) -> None:
    """Add the drafts whose forerunners were all accepted, which `reached` marks. All three are [depth, anchors]."""
    bins = ((logits + LIMIT) / (2 * LIMIT) * BINS).long().clamp(0, BINS - 1)
    counts.scatter_add_(2, bins.expand(2, -1, -1), torch.stack([reached, reached & accepted]).float())


def fit_calibration(counts: Tensor) -> tuple[Tensor, float, float]:
    """The scale and shift for each depth, [depth, 2], and the calibration error before and after them."""
    drafts, accepted = counts.double()
    logits = (torch.arange(BINS).double() + 0.5) * 2 * LIMIT / BINS - LIMIT
    inputs, unchanged = torch.stack([logits, torch.ones(BINS)]), torch.tensor([1.0, 0.0]).double()
    # Logistic regression. Newton's method can overshoot from a confident start, and does not from zero.
    pairs = drafts.new_zeros(len(drafts), 2)
    for _ in range(NEWTON_STEPS):
        chance = (pairs @ inputs).sigmoid()
        slope = (drafts * chance - accepted) @ inputs.T + PRIOR * (pairs - unchanged)
        curvature = ((drafts * chance * (1 - chance))[:, None] * inputs) @ inputs.T + PRIOR * torch.eye(2)
        pairs = pairs - torch.linalg.solve(curvature, slope)
    before, after = (_error(each.sigmoid(), drafts, accepted) for each in (logits.expand_as(drafts), pairs @ inputs))
    return pairs.float(), before, after


def _error(chance: Tensor, drafts: Tensor, accepted: Tensor) -> float:
    """The expected calibration error: the mean gap between stated and true acceptance, by depth and by tenth."""
    tenth = (chance * ERROR_BINS).long().clamp(max=ERROR_BINS - 1)
    gaps = drafts.new_zeros(len(drafts), ERROR_BINS).scatter_add_(1, tenth, drafts * chance - accepted)
    return float(gaps.abs().sum() / drafts.sum())
