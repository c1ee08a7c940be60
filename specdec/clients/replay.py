"""Replay prompts against a server and a baseline server, to measure what speculation gains."""

import logging
import time
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import mode
from typing import Any, NamedTuple

from tenacity import Retrying, retry_if_result, stop_after_delay, wait_fixed

from specdec.clients.arrivals import Load
from specdec.clients.connection import concurrently
from specdec.clients.counters import Counters
from specdec.clients.measurement import ServerMeasurement, speedup_metrics
from specdec.clients.timed import TimedClient
from specdec.engine.options import with_options
from specdec.engine.requests import RequestParams
from specdec.errors import SpecdecError
from specdec.serving_engines.server_api import TimedReply
from specdec.support.terminal import progress_bar

log = logging.getLogger(__name__)

WARM_UP_TOKENS = 8
MAX_IN_FLIGHT = 512
"""The most requests in flight at a rate or on timestamps. Waiting for a slot counts as latency."""
SETTLING_SECONDS = 3
"""How long to wait for an engine's counters, which it may update just after it has responded."""


class ReplayRequest(NamedTuple):
    """One request to replay."""

    prompt: Mapping[str, Any]
    """The request field `prompt`, or `messages` with any other chat fields."""
    options: Mapping[str, Any]
    """The request's own sampling options, which override the replay's."""
    time: Any
    """The raw timestamp of its row, if it has one."""


class _ScheduledRequest(NamedTuple):
    """A request with its final parameters, and when to send it in seconds from the start."""

    send_time: float
    prompt: Mapping[str, Any]
    params: RequestParams


@dataclass(frozen=True)
class TrafficReplay:
    """Sends the same requests, under one load, to a server and to its baseline."""

    params: RequestParams
    """The parameters of every request, apart from its own options and its seed."""
    load: Load
    repeats: int = 1
    as_served: bool | None = None
    """The user's `--as-served`, which only labels the result."""

    def __post_init__(self) -> None:
        if self.repeats < 1 or self.params.max_new_tokens < 2:
            raise SpecdecError("Use repeats of 1 or more, and max-new-tokens of 2 or more.")

    def due(self, source: str, requests: Sequence[ReplayRequest]) -> list[float]:
        """Return when each request is due, in seconds from the start. `source` names the prompts.

        Raises a `SpecdecError` if a timestamp is needed but unreadable, or the replay is too long.
        """
        timestamps = [request.time for request in requests]
        return self.load.send_times(source, timestamps, self.params.seed)

    def compare(
        self,
        source: str,
        requests: Sequence[ReplayRequest],
        server: TimedClient,
        baseline: TimedClient | None,
    ) -> dict[str, Any]:
        """Replay `requests` on both servers, and return an entry of the report's `served` list.

        `source` is the name of the prompts. Without a `baseline`, the entry has no speedups.
        """
        schedule = self._schedule(source, requests)
        measured = ServerMeasurement(server)
        measured_baseline = ServerMeasurement(baseline) if baseline else None
        self._run_passes(schedule, list(filter(None, (measured, measured_baseline))))

        metrics = measured.metrics()
        baseline_metrics = measured_baseline.metrics() if measured_baseline else None
        if server.api.has_metrics and not measured.totals["rounds"]:
            log.warning(
                "%s counted no drafts. Start it with the command that `specdec export` prints.",
                server.url,
            )
        if baseline_metrics and (
            baseline_metrics["accept_length"] or baseline_metrics["acceptance_rate"]
        ):
            log.warning(
                "The baseline %s drafts too, so the speedup is not over plain decoding.",
                baseline_metrics["url"],
            )
        is_greedy = [request.params.sampling.greedy for request in schedule] * self.repeats
        return {
            "prompts": source,
            "prompt_count": len(requests),
            "as_served": self.as_served or any(request.options for request in requests),
            **asdict(self.load),
            "temperature": mode(request.params.sampling.temperature for request in schedule),
            "top_k": self.params.sampling.top_k,
            "top_p": self.params.sampling.top_p,
            "max_new_tokens": self.params.max_new_tokens,
            "repeats": self.repeats,
            "server": metrics,
            "baseline": baseline_metrics,
            **speedup_metrics(measured, measured_baseline, is_greedy),
        }

    def _schedule(self, source: str, requests: Sequence[ReplayRequest]) -> list[_ScheduledRequest]:
        """Give each request its parameters, its own seed and its send time, and sort by time."""
        send_times = self.due(source, requests)
        first_seed = self.params.seed * 1_000_003
        schedule = []
        for index, request in enumerate(requests):
            params = with_options(self.params, request.options)
            params = replace(params, seed=(first_seed + index) % 2**31)
            schedule.append(_ScheduledRequest(send_times[index], request.prompt, params))
        return sorted(schedule, key=lambda request: request.send_time)

    def _run_passes(
        self, schedule: Sequence[_ScheduledRequest], measurements: Sequence[ServerMeasurement]
    ) -> None:
        """Warm each server up, then send it `schedule` `repeats` times, filling `measurements`."""
        for measurement in measurements:
            self._warm_up(measurement.server, schedule)
        total = self.repeats * len(measurements) * len(schedule)
        with progress_bar(total=total, desc="Replaying", unit="prompt") as bar:
            for repeat in range(self.repeats):
                # The servers may share a machine, so they run one at a time, in alternating order.
                for measurement in reversed(measurements) if repeat % 2 else measurements:
                    if measurement.server.api.reloads_model:
                        self._warm_up(measurement.server, schedule)
                    self._run_pass(measurement, schedule, bar)

    def _warm_up(self, server: TimedClient, schedule: Sequence[_ScheduledRequest]) -> None:
        """Send short versions of the first requests, as many as run at once, and discard them."""
        requests = [
            _ScheduledRequest(0, prompt, replace(params, max_new_tokens=WARM_UP_TOKENS))
            for _, prompt, params in schedule[: self.load.concurrency or 1]
        ]
        self._run_pass(ServerMeasurement(server), requests)

    def _run_pass(
        self, measurement: ServerMeasurement, schedule: Sequence[_ScheduledRequest], bar: Any = None
    ) -> None:
        """Send `schedule` once, and add the replies, wall time and counts to `measurement`.

        A pass has a cache salt of its own, so it reuses no earlier pass's prefixes. `bar` is the
        progress bar, which a warm-up does not have.
        """
        server = measurement.server
        cache_salt = uuid.uuid4().hex
        counters_before = server.counters()
        retries_before = server.retries
        start = time.perf_counter()

        def send(index: int) -> TimedReply:
            send_time, prompt, params = schedule[index]
            if self.load.concurrency:
                return server.complete(prompt, params, cache_salt)
            time.sleep(max(0, start + send_time - time.perf_counter()))
            # Latency counts from when the request was due, even if this process sent it late.
            delay = max(0, time.perf_counter() - start - send_time)
            reply = server.complete(prompt, params, cache_salt)
            return reply._replace(
                first_seconds=reply.first_seconds + delay, seconds=reply.seconds + delay
            )

        replies_by_index = {}
        num_threads = self.load.concurrency or MAX_IN_FLIGHT
        for index, reply in concurrently(send, len(schedule), num_threads):
            replies_by_index[index] = reply
            if bar is not None:
                bar.update()
        if bar is not None and server.retries > retries_before:
            log.warning(
                "Requests to %s had to be retried, and the waits count against its throughput.",
                server.url,
            )
        measurement.seconds += time.perf_counter() - start

        replies = [replies_by_index[index] for index in sorted(replies_by_index)]
        counts = _count_pass(server, counters_before, replies)
        measurement.replies += replies
        measurement.totals.update(counts.totals)
        measurement.by_position.update(counts.by_position)


def _count_pass(server: TimedClient, before: Counters, replies: Sequence[TimedReply]) -> Counters:
    """Return the rounds and tokens of one pass: the rise in the server's counters since `before`.

    If the server may have rounded its counters, the counts in the `replies` are used instead.
    """
    limit = server.api.exact_counter_limit
    if limit and (before.largest_total >= limit or server.counters().largest_total >= limit):
        return _sum_reply_counts(replies)
    num_tokens = sum(reply.tokens for reply in replies)
    return _await_counters(server, before, num_tokens).with_derived_rounds(len(replies))


def _sum_reply_counts(replies: Sequence[TimedReply]) -> Counters:
    """Add up the token counts in `replies`, and derive the number of rounds from them."""
    totals = Counter[str]()
    for reply in replies:
        totals.update(generated=reply.tokens, drafted=reply.drafted, accepted=reply.accepted)
    if totals["drafted"]:
        # Every token after a completion's first is an accepted draft token or ends a round.
        totals["rounds"] = totals["generated"] - len(replies) - totals["accepted"]
    return Counters(totals, Counter())


def _await_counters(server: TimedClient, before: Counters, num_tokens: int) -> Counters:
    """Return the rise in the server's counters since `before`, once it includes `num_tokens`.

    It polls for at most `SETTLING_SECONDS`, and then returns the latest values. Raises a
    `SpecdecError` if a counter has fallen.
    """
    polling = Retrying(
        retry=retry_if_result(lambda counters: counters.totals["generated"] < num_tokens),
        stop=stop_after_delay(SETTLING_SECONDS),
        wait=wait_fixed(0.1),
        retry_error_callback=lambda state: state.outcome and state.outcome.result(),
    )
    increase = polling(lambda: server.counters().since(before))
    if min(increase.totals.values(), default=0) < 0:
        raise SpecdecError(
            f"The counters of {server.url} fell. Run again, against one replica that stays up."
        )
    return increase
