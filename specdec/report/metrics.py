"""The definitions of the reported metrics: acceptance, speed and latency."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from specdec.engine.requests import RequestOutput, Round
from specdec.report.intervals import Estimate, jackknife
from specdec.report.pairing import ByPrompt


@dataclass(frozen=True)
class Acceptance:
    """Acceptance metrics, pooled over the rounds of all prompts.

    Every round counts. A completion's first token does not, since prefill produces it.
    """

    rounds: int
    length: float
    """The accept length: the mean tokens emitted per round, including the bonus token."""
    rate: float
    """The acceptance rate: accepted draft tokens over proposed ones."""
    by_position: list[float]
    """The fraction of rounds whose first 1, 2, ... draft tokens were all accepted."""

    @classmethod
    def of(cls, rounds: Iterable[Round], size: int) -> "Acceptance":
        """Compute the metrics of `rounds`, with `by_position` for the first `size` positions."""
        counts = np.array([round_[:2] for round_ in rounds], dtype=int).reshape(-1, 2)
        drafted, accepted = counts.T
        round_count = max(len(accepted), 1)
        by_position = [float((accepted > position).sum() / round_count) for position in range(size)]
        return cls(
            rounds=len(accepted),
            length=float(1 + accepted.sum() / round_count),
            rate=float(accepted.sum() / max(drafted.sum(), 1)),
            by_position=by_position,
        )


def mean_accept_length(outputs: Iterable[RequestOutput]) -> float:
    """Return the mean tokens emitted per round, pooled over all rounds of `outputs`."""
    rounds = [round_ for output in outputs for round_ in output.rounds]
    return Acceptance.of(rounds, 0).length


class CallTiming(NamedTuple):
    """The token counts and durations of one timed `generate` call."""

    completions: int
    decoded_tokens: int
    """The generated tokens, except each completion's first, which belongs to prefill."""
    prefill_seconds: float
    decode_seconds: float
    draft_seconds: float = 0.0
    """The part of `decode_seconds` that was spent drafting."""

    @property
    def total_tokens(self) -> int:
        """Return the number of generated tokens, including those that prefill produced."""
        return self.completions + self.decoded_tokens

    @property
    def total_seconds(self) -> float:
        """Return the duration of prefill and decoding together."""
        return self.prefill_seconds + self.decode_seconds


def decode_speed(calls: Sequence[CallTiming]) -> float:
    """Return the tokens generated per second over all `calls`, excluding prefill."""
    return sum(call.decoded_tokens for call in calls) / sum(call.decode_seconds for call in calls)


def end_to_end_speed(calls: Sequence[CallTiming]) -> float:
    """Return the tokens generated per second over all `calls`, including prefill."""
    return sum(call.total_tokens for call in calls) / sum(call.total_seconds for call in calls)


def draft_share(calls: Sequence[CallTiming]) -> float:
    """Return the fraction of decode time spent drafting."""
    return sum(call.draft_seconds for call in calls) / sum(call.decode_seconds for call in calls)


def speedup_interval(
    calls: Sequence[CallTiming], baseline: Sequence[CallTiming], end_to_end: bool = False
) -> list[float] | None:
    """Return the 95% confidence interval of the speedup of `calls` over `baseline`.

    Each call is paired with the baseline call that ran beside it, so that drift in the machine's
    speed cancels. Prefill counts only with `end_to_end`. Fewer than two pairs give None.
    """

    def tokens_and_seconds(call: CallTiming) -> tuple[int, float]:
        if end_to_end:
            return call.total_tokens, call.total_seconds
        return call.decoded_tokens, call.decode_seconds

    def log_speedup(sums: np.ndarray) -> np.ndarray:
        tokens, seconds, baseline_tokens, baseline_seconds = sums
        return np.log(tokens / seconds * baseline_seconds / baseline_tokens)

    pairs = [
        (*tokens_and_seconds(call), *tokens_and_seconds(baseline_call))
        for call, baseline_call in zip(calls, baseline, strict=True)
    ]
    estimate = jackknife([pair for pair in pairs if all(pair)], log_speedup)
    return None if estimate is None else np.exp(estimate.interval).tolist()


def accept_length_estimate(by_prompt: ByPrompt) -> Estimate | None:
    """Return the accept length with its standard error over prompts.

    It is None unless at least two prompts had a round.
    """

    def accept_length(sums: np.ndarray) -> np.ndarray:
        rounds, accepted = sums
        return 1 + accepted / rounds

    counts = [(rounds, accepted) for rounds, accepted in by_prompt.values() if rounds]
    return jackknife(counts, accept_length)


def accept_length_interval(by_prompt: ByPrompt) -> list[float] | None:
    """Return the accept length's 95% confidence interval, or None if there are too few prompts.

    Its ends are clamped to 1, the lowest possible accept length.
    """
    estimate = accept_length_estimate(by_prompt)
    return None if estimate is None else [max(1.0, end) for end in estimate.interval]


def latency(outputs: Sequence[RequestOutput]) -> dict[str, dict[str, float]]:
    """Return the median (`p50`) and 95th percentile (`p95`) of four latencies, in milliseconds.

    They are the time to first token, the inter-token latency, the mean time per output token, and
    the time of the whole request.
    """
    arrivals = [np.array(output.arrivals) for output in outputs]
    seconds = {
        "first_token_ms": [times[0] for times in arrivals],
        # A round's tokens arrive together, and serving engines count the wait for them once.
        "inter_token_ms": [gap for times in arrivals for gap in np.diff(times) if gap > 0],
        "token_ms": [
            (times[-1] - times[0]) / (len(times) - 1) for times in arrivals if len(times) > 1
        ],
        "request_ms": [times[-1] for times in arrivals],
    }
    percentiles = {}
    for name, values in seconds.items():
        p50, p95 = (1000 * np.quantile(values, [0.5, 0.95])).tolist()
        percentiles[name] = {"p50": p50, "p95": p95}
    return percentiles
