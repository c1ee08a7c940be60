"""Compare two accept lengths prompt by prompt. Prompts differ far more than drafters do, and pairing cancels that."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from specdec.report.intervals import jackknife

ByPrompt = Mapping[str, Sequence[int]]
"""Each prompt's key, with its rounds and its accepted drafts."""
FEWEST_PAIRS = 3
HIGHER, LOWER, NOISE, UNKNOWN = "higher", "lower", "within the noise", "of unknown significance"


class Gain(NamedTuple):
    """Under the names of the report's keys. The counts are of prompts, and are 0 where those were not paired."""

    accept_length_gain: float | None = None
    accept_length_gain_interval: list[float] | None = None
    wins: int = 0
    losses: int = 0
    paired_prompts: int = 0


def paired_gain(ours: ByPrompt, other: ByPrompt) -> Gain:
    """Our accept length less the other's, over the prompts that both have."""
    pairs = [(*ours[key], *other[key]) for key in ours if key in other and ours[key][0] and other[key][0]]
    if not pairs:
        return Gain()
    rounds, accepted, their_rounds, theirs = map(sum, zip(*pairs, strict=True))
    estimate = jackknife(pairs, lambda sums: sums[1] / sums[0] - sums[3] / sums[2])
    leads = [own[1] * own[2] - own[3] * own[0] for own in pairs]
    return Gain(
        accepted / rounds - theirs / their_rounds,
        estimate.interval if estimate and len(pairs) >= FEWEST_PAIRS else None,
        sum(lead > 0 for lead in leads),
        sum(lead < 0 for lead in leads),
        len(pairs),
    )


def change(interval: Sequence[float] | None) -> str:
    if interval is None:
        return UNKNOWN
    return HIGHER if interval[0] > 0 else LOWER if interval[1] < 0 else NOISE
