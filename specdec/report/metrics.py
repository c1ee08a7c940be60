"""The definitions behind every reported figure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from specdec.engine.requests import RequestOutput, Round
from specdec.report.intervals import Estimate, jackknife
from specdec.report.pairing import ByPrompt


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
    draft_seconds: float = 0.0


def decode_speed(calls: Sequence[Clocked]) -> float:
    return sum(call.decoded_tokens for call in calls) / sum(call.decode_seconds for call in calls)


def end_to_end_speed(calls: Sequence[Clocked]) -> float:
    tokens = sum(call.answers + call.decoded_tokens for call in calls)
    return tokens / sum(call.prefill_seconds + call.decode_seconds for call in calls)


def draft_share(calls: Sequence[Clocked]) -> float:
    """Of the decoding time."""
    return sum(call.draft_seconds for call in calls) / sum(call.decode_seconds for call in calls)


def speedup_interval(
    calls: Sequence[Clocked], baseline: Sequence[Clocked], end_to_end: bool = False
) -> list[float] | None:
    """A 95% interval for the ratio of speeds. Calls that ran side by side are one unit, so shared drift cancels."""

    def work(call: Clocked) -> tuple[int, float]:
        if end_to_end:
            return call.answers + call.decoded_tokens, call.prefill_seconds + call.decode_seconds
        return call.decoded_tokens, call.decode_seconds

    pairs = [(*work(ours), *work(base)) for ours, base in zip(calls, baseline, strict=True)]
    ratio = jackknife([pair for pair in pairs if all(pair)], lambda sums: np.log(sums[0] / sums[1] * sums[3] / sums[2]))
    return None if ratio is None else np.exp(ratio.interval).tolist()


def accept_length_estimate(by_prompt: ByPrompt) -> Estimate | None:
    return jackknife([counts for counts in by_prompt.values() if counts[0]], lambda sums: 1 + sums[1] / sums[0])


def accept_length_interval(by_prompt: ByPrompt) -> list[float] | None:
    estimate = accept_length_estimate(by_prompt)
    return None if estimate is None else [max(1.0, end) for end in estimate.interval]


def latency(answers: Sequence[RequestOutput]) -> dict[str, dict[str, float]]:
    """Medians and 95th percentiles, in milliseconds."""
    arrivals = [np.array(answer.arrivals) for answer in answers]
    seconds = {
        "first_token_ms": [times[0] for times in arrivals],
        # A round's tokens arrive together, and engines count the wait for them once.
        "inter_token_ms": [gap for times in arrivals for gap in np.diff(times) if gap > 0],
        "token_ms": [(times[-1] - times[0]) / (len(times) - 1) for times in arrivals if len(times) > 1],
        "request_ms": [times[-1] for times in arrivals],
    }
    return {
        name: dict(zip(("p50", "p95"), (1000 * np.quantile(values, [0.5, 0.95])).tolist(), strict=True))
        for name, values in seconds.items()
    }
