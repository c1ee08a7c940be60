"""The definitions behind every reported figure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from specdec.decoder.requests import Round

RESAMPLES = 2000


@dataclass(frozen=True)
class Acceptance:
    """Counts are pooled over prompts, every round counts, and the token that prefill yields does not."""

    rounds: int
    length: float
    """Tokens for each verifying pass, the target's own included."""
    rate: float
    """Accepted over drafted tokens."""
    by_position: list[float]
    """Cumulative: the share of rounds whose first 1, 2, ... drafts all passed."""

    @classmethod
    def of(cls, rounds: Iterable[Round], size: int) -> "Acceptance":
        drafted, accepted = np.array([each[:2] for each in rounds], dtype=int).reshape(-1, 2).T
        count = max(len(accepted), 1)
        by_position = [float((accepted > position).sum() / count) for position in range(size)]
        return cls(
            len(accepted), float(1 + accepted.sum() / count), float(accepted.sum() / max(drafted.sum(), 1)), by_position
        )


class Clocked(NamedTuple):
    """One timed call. Each answer's first token belongs to prefill."""

    answers: int
    decoded_tokens: int
    prefill_seconds: float
    decode_seconds: float


def decode_speed(calls: Sequence[Clocked]) -> float:
    return sum(call.decoded_tokens for call in calls) / sum(call.decode_seconds for call in calls)


def end_to_end_speed(calls: Sequence[Clocked]) -> float:
    tokens = sum(call.answers + call.decoded_tokens for call in calls)
    return tokens / sum(call.prefill_seconds + call.decode_seconds for call in calls)


def speedup_interval(calls: Sequence[Clocked], baseline: Sequence[Clocked]) -> list[float] | None:
    """A 95% bootstrap interval for the ratio of decode speeds. Calls that ran side by side are resampled together."""
    pairs = np.array([(*ours, *base) for ours, base in zip(calls, baseline, strict=True)])
    pairs = pairs[(pairs[:, 1] > 0) & (pairs[:, 5] > 0)]
    if len(pairs) < 2:
        return None
    picks = np.random.default_rng(0).multinomial(len(pairs), [1 / len(pairs)] * len(pairs), RESAMPLES)
    _, tokens, _, seconds, _, base_tokens, _, base_seconds = (picks @ pairs).T
    return np.quantile((tokens / seconds) / (base_tokens / base_seconds), [0.025, 0.975]).tolist()
