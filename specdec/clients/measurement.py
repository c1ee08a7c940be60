"""What a replay measured on one server, and the report's metrics that follow from it."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np

from specdec.clients.timed import TimedClient
from specdec.errors import SpecdecError
from specdec.report.metrics import CallTiming, decode_speed, speedup_interval
from specdec.serving_engines.server_api import TimedReply

log = logging.getLogger(__name__)

TOKEN_COUNT_TOLERANCE = 0.02
"""The fraction by which a server's count of generated tokens may differ from those received.

One token for each request is allowed in addition.
"""


@dataclass
class ServerMeasurement:
    """The replies, wall time and counter increases of one server, over all passes of a replay."""

    server: TimedClient
    replies: list[TimedReply] = field(default_factory=list)
    seconds: float = 0
    totals: Counter[str] = field(default_factory=Counter)
    by_position: Counter[int] = field(default_factory=Counter)

    @property
    def timings(self) -> list[CallTiming]:
        """Each reply's prefill time, and its decode time and tokens after the first token."""
        timings = []
        for reply in self.replies:
            decoded_tokens = max(reply.tokens - 1, 0)
            decode_seconds = reply.seconds - reply.first_seconds
            timings.append(CallTiming(1, decoded_tokens, reply.first_seconds, decode_seconds))
        return timings

    @property
    def num_tokens(self) -> int:
        """The number of output tokens that were received."""
        return sum(reply.tokens for reply in self.replies)

    @property
    def throughput(self) -> float:
        """The output tokens of all requests, per second of wall time."""
        return self.num_tokens / self.seconds

    def metrics(self) -> dict[str, Any]:
        """Return the server's acceptance, speed and latency metrics, under the report's keys.

        Raises a `SpecdecError` if no reply was streamed in more than one piece.
        """
        timings = self.timings
        seconds_per_token = [
            timing.decode_seconds / timing.decoded_tokens
            for timing in timings
            if timing.decoded_tokens and timing.decode_seconds
        ]
        if not seconds_per_token:
            raise SpecdecError(
                f"Every completion from {self.server.url} came in one piece, so its decoding "
                "cannot be timed. Use prompts that call for longer completions, and no proxy that "
                "buffers them."
            )
        totals = self._trusted_totals()
        rounds = totals["rounds"]
        drafted = totals["drafted"]
        accepted = totals["accepted"]
        num_positions = max(self.by_position, default=-1) + 1 if rounds else 0
        by_position = [self.by_position[position] / rounds for position in range(num_positions)]
        return {
            "url": self.server.url,
            "engine": self.server.engine,
            "model": self.server.model,
            "tokens": self.num_tokens,
            "rounds": rounds,
            "accept_length": 1 + accepted / rounds if rounds else None,
            "acceptance_rate": accepted / drafted if drafted else None,
            "acceptance_by_position": by_position,
            "drafts_per_round": drafted / rounds if rounds else None,
            "tokens_per_second": decode_speed(timings),
            "throughput": self.throughput,
            "first_token_ms": _percentiles_ms([reply.first_seconds for reply in self.replies]),
            "token_ms": _percentiles_ms(seconds_per_token),
            "request_ms": _percentiles_ms([reply.seconds for reply in self.replies]),
        }

    def _trusted_totals(self) -> Counter[str]:
        """Return `totals`, or warn and return zeros if they cover other traffic than the replay."""
        generated = self.totals["generated"]
        allowed = TOKEN_COUNT_TOLERANCE * self.num_tokens + len(self.replies)
        if abs(generated - self.num_tokens) <= allowed:
            return self.totals
        log.warning(
            "%s counted %d tokens while we received %d, so its acceptance covers other traffic or "
            "other replicas, and is left out. Measure a replica that gets no other requests.",
            self.server.url,
            generated,
            self.num_tokens,
        )
        return Counter()


def speedup_metrics(
    speculative: ServerMeasurement, baseline: ServerMeasurement | None, is_greedy: Sequence[bool]
) -> dict[str, Any]:
    """Return the speedups over the baseline, and the fraction of identical greedy outputs.

    `is_greedy` has an entry for each reply. Without a baseline, every value is None.
    """
    if baseline is None:
        keys = ("speedup", "speedup_interval", "throughput_speedup", "identical_outputs")
        return dict.fromkeys(keys)
    greedy_pairs = compress(zip(speculative.replies, baseline.replies, strict=True), is_greedy)
    identical = [reply.text == baseline_reply.text for reply, baseline_reply in greedy_pairs]
    return {
        "speedup": decode_speed(speculative.timings) / decode_speed(baseline.timings),
        "speedup_interval": speedup_interval(speculative.timings, baseline.timings),
        "throughput_speedup": speculative.throughput / baseline.throughput,
        "identical_outputs": sum(identical) / len(identical) if identical else None,
    }


def _percentiles_ms(seconds: Sequence[float]) -> dict[str, float]:
    """Return the median and the 95th percentile of `seconds`, in milliseconds."""
    return {f"p{rank}": 1000 * float(np.percentile(seconds, rank)) for rank in (50, 95)}
