"""Compare two accept lengths prompt by prompt.

Prompts differ far more than drafters do, and pairing cancels that variance.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from specdec.report.intervals import jackknife

ByPrompt = Mapping[str, Sequence[int]]
"""`[rounds, accepted draft tokens]`, by each prompt's hash."""
MIN_PAIRS = 3
"""The fewest shared prompts for which a confidence interval is given."""
HIGHER = "higher"
LOWER = "lower"
NOISE = "within the noise"
UNKNOWN = "of unknown significance"


class Gain(NamedTuple):
    """The difference between two accept lengths, with fields named as the report's keys.

    `wins`, `losses` and `paired_prompts` count prompts, and are 0 if the prompts were not paired.
    """

    accept_length_gain: float | None = None
    accept_length_gain_interval: list[float] | None = None
    wins: int = 0
    losses: int = 0
    paired_prompts: int = 0


def paired_gain(candidate: ByPrompt, reference: ByPrompt) -> Gain:
    """Return the accept length of `candidate` minus that of `reference`, on their shared prompts.

    A prompt counts only if it had a round on both sides.
    """
    pairs = []
    wins = losses = 0
    for key, (rounds, accepted) in candidate.items():
        reference_rounds, reference_accepted = reference.get(key, (0, 0))
        if not (rounds and reference_rounds):
            continue
        pairs.append((rounds, accepted, reference_rounds, reference_accepted))
        # Cross-multiplied, so that a tie is exact.
        lead = accepted * reference_rounds - reference_accepted * rounds
        wins += lead > 0
        losses += lead < 0
    if not pairs:
        return Gain()
    gain = float(_accept_length_difference(np.sum(pairs, axis=0)))
    estimate = jackknife(pairs, _accept_length_difference)
    interval = estimate.interval if estimate and len(pairs) >= MIN_PAIRS else None
    return Gain(gain, interval, wins, losses, len(pairs))


def _accept_length_difference(sums: np.ndarray) -> np.ndarray:
    """Return the candidate's accept length minus the reference's.

    `sums` holds the candidate's total rounds and accepted tokens, and then the reference's.
    """
    rounds, accepted, reference_rounds, reference_accepted = sums
    return accepted / rounds - reference_accepted / reference_rounds


def classify_change(interval: Sequence[float] | None) -> str:
    """Classify a difference by its confidence interval.

    It is `HIGHER` or `LOWER` if the whole interval is on that side of zero, `NOISE` if the
    interval contains zero, and `UNKNOWN` if there is no interval.
    """
    if interval is None:
        return UNKNOWN
    low, high = interval
    if low > 0:
        return HIGHER
    return LOWER if high < 0 else NOISE
