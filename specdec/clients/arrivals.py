"""When requests are sent to a server: so many at once, at a rate, or as a log's timestamps say."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np

from specdec.errors import SpecdecError
from specdec.limits import MOST_CONCURRENT_REQUESTS

LATEST_EPOCH_SECONDS = 1e11
"""A larger timestamp is in milliseconds, microseconds or nanoseconds."""
LONGEST_REPLAY = 24 * 3600


@dataclass(frozen=True)
class Load:
    """Exactly one is given. With the last two, a request is sent when it is due, however many are in flight."""

    concurrency: int | None = None
    rate: float | None = None
    """Requests a second, at random moments."""
    replay_speed: float | None = None
    """1 keeps the gaps between a log's timestamps, and 2 halves them."""

    def __post_init__(self) -> None:
        if self.concurrency is not None and not 1 <= self.concurrency <= MOST_CONCURRENT_REQUESTS:
            raise SpecdecError(
                f"The concurrency is {self.concurrency}. Use 1 or more, and at most {MOST_CONCURRENT_REQUESTS}."
            )
        if not all(0 < each < math.inf for each in (self.rate, self.replay_speed) if each is not None):
            raise SpecdecError("A rate or a replay's speed is not a positive number. Give one such as 2.")

    def due(self, source: str, times: Sequence[Any], seed: int) -> list[float]:
        """For each request, the seconds from the start until it is sent. `times` are as the rows have them."""
        if self.rate:
            seconds = np.random.default_rng(seed).exponential(1 / self.rate, len(times)).cumsum()
        else:
            seconds = np.array(
                [_seconds(source, each) / self.replay_speed if self.replay_speed else 0 for each in times]
            )
        seconds = seconds - seconds.min()
        if seconds.max() > LONGEST_REPLAY:
            raise SpecdecError(
                f"Sending {source} would take {seconds.max() / 3600:,.0f} hours. Take fewer requests with --limit, or "
                "send them faster, as with --replay-timestamps 60."
            )
        return seconds.tolist()


def _seconds(source: str, time: Any) -> float:
    try:
        if not isinstance(time, datetime) and math.isfinite(seconds := float(time)):
            while seconds > LATEST_EPOCH_SECONDS:
                seconds /= 1000
            return seconds
    except (TypeError, ValueError):
        pass
    try:
        moment = time if isinstance(time, datetime) else datetime.fromisoformat(str(time).strip())
    except ValueError as error:
        fault = "no timestamp" if time is None else f"the timestamp {str(time)[:40]!r}"
        raise SpecdecError(
            f"A row of {source} has {fault}. Give each a `timestamp` in seconds or in ISO 8601, or use --rate."
        ) from error
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
