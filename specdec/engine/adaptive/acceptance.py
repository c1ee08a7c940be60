"""Acceptance statistics: how often a drafter's tokens have lately passed, by its confidence and by depth."""

from bisect import bisect
from collections.abc import Sequence

EDGES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98)
PRIOR_TRIES = 4.0
BIN_DECAY, DECAY = 0.98, 0.95
FIRST_CHANCE = 0.7
"""The first guess is high, so that a new drafter gets tried."""


class _Share:
    """A running ratio that slowly forgets."""

    def __init__(self, decay: float) -> None:
        self.decay, self.part, self.whole = decay, 0.0, 0.0

    def add(self, part: float, whole: float) -> None:
        self.part, self.whole = self.part * self.decay + part, self.whole * self.decay + whole

    def given(self, prior: float, weight: float) -> float:
        return (self.part + weight * prior) / (self.whole + weight)


class AcceptanceStats:
    def __init__(self) -> None:
        self._bins = [_Share(BIN_DECAY) for _ in range(len(EDGES) + 1)]
        self._calibration = _Share(DECAY)
        self._depths: list[_Share] = []

    def chance(self, confidence: float) -> float:
        """The chance that a token of this confidence passes. A bin with few tries leans on all the others."""
        prior = min(confidence * self._calibration.given(1.0, PRIOR_TRIES), 1.0)
        return self._bins[bisect(EDGES, confidence)].given(prior, PRIOR_TRIES)

    def learn(self, confidences: Sequence[float], accepted: int) -> None:
        """Count a draft's outcome. Tokens after the first refusal were never judged, and so do not count."""
        for depth, confidence in enumerate(confidences[: accepted + 1]):
            self._bins[bisect(EDGES, confidence)].add(depth < accepted, 1.0)
            self._calibration.add(depth < accepted, confidence)

    def note_depth(self, depth: int, reach: float, reach_before: float) -> None:
        """Record how many rows' drafts are expected to pass up to `depth`, from 0, and up to the depth before."""
        if depth == len(self._depths):
            self._depths.append(_Share(DECAY))
        self._depths[depth].add(reach, reach_before)

    def expected_acceptance(self, size: int) -> list[float]:
        """Each depth's chance of passing if those before it do, as known before a draft is made."""
        chances = [FIRST_CHANCE]
        for depth in range(size):
            chances.append(self._depths[depth].given(chances[-1], 1.0) if depth < len(self._depths) else chances[-1])
        return chances[1:]
