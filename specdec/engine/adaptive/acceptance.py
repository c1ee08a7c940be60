"""Running statistics of how often a proposer's tokens are accepted, by confidence and by depth."""

from bisect import bisect
from collections.abc import Sequence

CONFIDENCE_BIN_EDGES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98)
PRIOR_WEIGHT = 4.0
"""A prior counts as this many observed tokens."""
BIN_DECAY = 0.98
DECAY = 0.95
INITIAL_ACCEPTANCE = 0.7
"""The first estimate is high, so that a new drafter gets tried."""


class _DecayingRatio:
    """A ratio of two exponentially decaying sums."""

    def __init__(self, decay: float) -> None:
        self._decay = decay
        self._numerator = 0.0
        self._denominator = 0.0

    def add(self, numerator: float, denominator: float) -> None:
        """Decay both sums, and add one observation to them."""
        self._numerator = self._numerator * self._decay + numerator
        self._denominator = self._denominator * self._decay + denominator

    def estimate(self, prior: float, weight: float) -> float:
        """Return the ratio, smoothed towards a `prior` that counts as `weight` observations."""
        return (self._numerator + weight * prior) / (self._denominator + weight)


class AcceptanceStats:
    """Calibrates one proposer's confidence, and tracks its acceptance rate at each depth."""

    def __init__(self) -> None:
        self._bins = [_DecayingRatio(BIN_DECAY) for _ in range(len(CONFIDENCE_BIN_EDGES) + 1)]
        self._calibration = _DecayingRatio(DECAY)
        self._depths: list[_DecayingRatio] = []

    def accept_prob(self, confidence: float) -> float:
        """Return the calibrated probability that a token with this confidence is accepted.

        A confidence bin with few observations leans on the calibration over all bins.
        """
        prior = min(confidence * self._calibration.estimate(1.0, PRIOR_WEIGHT), 1.0)
        return self._bins[bisect(CONFIDENCE_BIN_EDGES, confidence)].estimate(prior, PRIOR_WEIGHT)

    def learn(self, confidences: Sequence[float], accepted: int) -> None:
        """Record that the first `accepted` tokens of a draft with these confidences were accepted.

        Tokens after the first rejection were never verified, and so do not count.
        """
        for depth, confidence in enumerate(confidences[: accepted + 1]):
            was_accepted = depth < accepted
            self._bins[bisect(CONFIDENCE_BIN_EDGES, confidence)].add(was_accepted, 1.0)
            self._calibration.add(was_accepted, confidence)

    def record_depth(self, depth: int, survivors: float, previous_survivors: float) -> None:
        """Record how many rows are expected to be accepted through `depth` and the depth before.

        Depths count from 0. The ratio of the two is that depth's acceptance rate.
        """
        if depth == len(self._depths):
            self._depths.append(_DecayingRatio(DECAY))
        self._depths[depth].add(survivors, previous_survivors)

    def expected_acceptance(self, length: int) -> list[float]:
        """Return each depth's acceptance probability, given that the earlier depths are accepted.

        This is the estimate before drafting. A depth with no data takes the previous one's value.
        """
        probs = []
        prob = INITIAL_ACCEPTANCE
        for depth in range(length):
            if depth < len(self._depths):
                prob = self._depths[depth].estimate(prob, 1.0)
            probs.append(prob)
        return probs
