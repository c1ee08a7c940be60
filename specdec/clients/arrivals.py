"""Schedule a replay's requests: at a fixed concurrency, at a rate, or by a log's timestamps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np

from specdec.errors import SpecdecError
from specdec.limits import MAX_CONCURRENT_REQUESTS

MAX_EPOCH_SECONDS = 1e11
"""A larger timestamp is taken to be in milliseconds, microseconds or nanoseconds."""
MAX_REPLAY_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Load:
    """The load to put on a server. Exactly one field is set.

    With `rate` or `replay_speed`, a request is sent when it is due, however many are in flight.
    """

    concurrency: int | None = None
    """The number of requests to keep in flight."""
    rate: float | None = None
    """The mean number of requests a second, which arrive as a Poisson process."""
    replay_speed: float | None = None
    """The speed at which to replay a log: 1 keeps the gaps between timestamps, 2 halves them."""

    def __post_init__(self) -> None:
        if self.concurrency is not None and not 1 <= self.concurrency <= MAX_CONCURRENT_REQUESTS:
            raise SpecdecError(
                f"The concurrency is {self.concurrency}. Use 1 or more, and at most "
                f"{MAX_CONCURRENT_REQUESTS}."
            )
        for speed in (self.rate, self.replay_speed):
            if speed is not None and not 0 < speed < math.inf:
                raise SpecdecError(
                    "A rate or a replay's speed is not a positive number. Give one such as 2."
                )

    def send_times(self, source: str, timestamps: Sequence[Any], seed: int) -> list[float]:
        """Return when to send each request, in seconds after the earliest one.

        `timestamps` has each row's raw timestamp, which only `replay_speed` reads. At a fixed
        concurrency every time is 0. `source` names the prompts in error messages.
        """
        if self.rate:
            gaps = np.random.default_rng(seed).exponential(1 / self.rate, len(timestamps))
            seconds = gaps.cumsum()
        elif self.replay_speed:
            epochs = [_parse_timestamp(source, timestamp) for timestamp in timestamps]
            seconds = np.array(epochs) / self.replay_speed
        else:
            seconds = np.zeros(len(timestamps))
        seconds = seconds - seconds.min()
        if seconds.max() > MAX_REPLAY_SECONDS:
            raise SpecdecError(
                f"Sending {source} would take {seconds.max() / 3600:,.0f} hours. Take fewer "
                "requests with --limit, or send them faster, as with --replay-timestamps 60."
            )
        return seconds.tolist()


def _parse_timestamp(source: str, timestamp: Any) -> float:
    """Convert a number, an ISO 8601 string or a datetime to seconds since the epoch.

    A time without a zone is taken as UTC. `source` names the prompts in the error message.
    """
    seconds = _parse_epoch_number(timestamp)
    if seconds is not None:
        return seconds
    if isinstance(timestamp, datetime):
        moment = timestamp
    else:
        try:
            moment = datetime.fromisoformat(str(timestamp).strip())
        except ValueError as error:
            problem = "no timestamp"
            if timestamp is not None:
                problem = f"the timestamp {str(timestamp)[:40]!r}"
            raise SpecdecError(
                f"A row of {source} has {problem}. Give each a `timestamp` in seconds or in "
                "ISO 8601, or use --rate."
            ) from error
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _parse_epoch_number(timestamp: Any) -> float | None:
    """Convert an epoch time in s, ms, µs or ns to seconds. Return None if it is not a number."""
    try:
        seconds = float(timestamp)
    except (TypeError, ValueError):
        return None
    if not math.isfinite(seconds):
        return None
    while seconds > MAX_EPOCH_SECONDS:
        seconds /= 1000
    return seconds
