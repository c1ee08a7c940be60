"""Replay prompts against a server, and against a baseline server, and work out what speculation gains there."""

import logging
import time
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import compress
from statistics import mode
from typing import Any, NamedTuple

import numpy as np
from tenacity import Retrying, retry_if_result, stop_after_delay, wait_fixed

from specdec.clients.arrivals import Load
from specdec.clients.connection import concurrently
from specdec.clients.counters import Counters
from specdec.clients.timed import TITLES, Server, TimedReply
from specdec.engine.options import with_options
from specdec.engine.requests import RequestParams
from specdec.errors import SpecdecError
from specdec.report.metrics import Clocked, decode_speed, speedup_interval
from specdec.support.terminal import progress_bar

log = logging.getLogger(__name__)

WARM_UP_TOKENS = 8
MOST_IN_FLIGHT = 512
"""At a rate or on timestamps. A request that must wait for one of these counts the wait."""
SETTLING_SECONDS = 3
"""An engine may count a request a moment after it has answered."""


class ReplayRequest(NamedTuple):
    prompt: Mapping[str, Any]
    """Holds `prompt` or `messages`."""
    options: Mapping[str, Any]
    """What it adds to the replay's settings."""
    time: Any


class _Send(NamedTuple):
    due: float
    prompt: Mapping[str, Any]
    settings: RequestParams


@dataclass
class _Record:
    server: Server
    replies: list[TimedReply] = field(default_factory=list)
    seconds: float = 0
    totals: Counter[str] = field(default_factory=Counter)
    by_position: Counter[int] = field(default_factory=Counter)

    @property
    def calls(self) -> list[Clocked]:
        return [
            Clocked(1, max(reply.tokens - 1, 0), reply.first_seconds, reply.seconds - reply.first_seconds)
            for reply in self.replies
        ]


@dataclass(frozen=True)
class TrafficReplay:
    settings: RequestParams
    load: Load
    repeats: int = 1
    as_served: bool | None = None

    def __post_init__(self) -> None:
        if self.repeats < 1 or self.settings.max_new_tokens < 2:
            raise SpecdecError("Use repeats of 1 or more, and max-new-tokens of 2 or more.")

    def due(self, source: str, requests: Sequence[ReplayRequest]) -> list[float]:
        return self.load.due(source, [each.time for each in requests], self.settings.seed)

    def compare(
        self, source: str, requests: Sequence[ReplayRequest], server: Server, baseline: Server | None
    ) -> dict[str, Any]:
        """An entry of a report's `served` list."""
        records, due = [_Record(each) for each in (server, baseline) if each], self.due(source, requests)
        sends = sorted(
            (
                _Send(moment, request.prompt, replace(with_options(self.settings, request.options), seed=seed % 2**31))
                for seed, (moment, request) in enumerate(
                    zip(due, requests, strict=True), self.settings.seed * 1_000_003
                )
            ),
            key=lambda send: send.due,
        )
        warm_up = [_Send(0, each.prompt, replace(each.settings, max_new_tokens=WARM_UP_TOKENS)) for each in sends]
        warm_up = warm_up[: self.load.concurrency or 1]
        for record in records:
            self._send(_Record(record.server), warm_up)
        with progress_bar(total=self.repeats * len(records) * len(requests), desc="Replaying", unit="prompt") as bar:
            for repeat in range(self.repeats):
                # One server at a time, as they may share a machine; and not always the same one first.
                for record in records[:: -1 if repeat % 2 else 1]:
                    if record.server.reloads:
                        self._send(_Record(record.server), warm_up)
                    self._send(record, sends, bar)
        figures = [_figures(record) for record in records]
        if server.counts_rounds and not records[0].totals["rounds"]:
            log.warning("%s counted no drafts. Start it with the command that `specdec export` prints.", server.url)
        if baseline and (figures[1]["accept_length"] or figures[1]["acceptance_rate"]):
            log.warning("The baseline %s drafts too, so the speedup is not over plain decoding.", baseline.url)
        sampling, as_served = self.settings.sampling, self.as_served or any(each.options for each in requests)
        return {
            **{"prompts": source, "prompt_count": len(requests), "as_served": as_served},
            **asdict(self.load),
            **{
                "temperature": mode(send.settings.sampling.temperature for send in sends),
                "top_k": sampling.top_k,
                "top_p": sampling.top_p,
            },
            **{"max_new_tokens": self.settings.max_new_tokens, "repeats": self.repeats},
            **{"server": figures[0], "baseline": figures[1] if baseline else None},
            **_gain([send.settings.sampling.greedy for send in sends] * self.repeats, *records),
        }

    def _send(self, record: _Record, sends: Sequence[_Send], bar: Any = None) -> None:
        server, salt, replies = record.server, uuid.uuid4().hex, dict[int, TimedReply]()

        def ask(index: int) -> TimedReply:
            due, prompt, settings = sends[index]
            if self.load.concurrency:
                return server.answer(prompt, settings, salt)
            time.sleep(max(0, start + due - time.perf_counter()))
            # Its user has waited since it was due, even if this process was late in sending it.
            late, reply = max(0, time.perf_counter() - start - due), server.answer(prompt, settings, salt)
            return reply._replace(first_seconds=reply.first_seconds + late, seconds=reply.seconds + late)

        before, start, retries = server.counters(), time.perf_counter(), server.retries
        for index, reply in concurrently(ask, len(sends), self.load.concurrency or MOST_IN_FLIGHT):
            replies[index] = reply
            if bar is not None:
                bar.update()
        if bar is not None and server.retries > retries:
            log.warning("%s made us ask again, and the waits count against its throughput.", server.url)
        record.seconds += time.perf_counter() - start
        if server.engine == TITLES["llamacpp"] and (before.are_rounded or server.counters().are_rounded):
            counted = _counted_by(list(replies.values()))
        else:
            counted = _counted_since(server, before, sum(reply.tokens for reply in replies.values()))
            counted = counted.with_drafts(len(replies))
        record.replies += [replies[index] for index in sorted(replies)]
        record.totals.update(counted.totals)
        record.by_position.update(counted.by_position)


def _gain(greedy: Sequence[bool], record: _Record, plain: _Record | None = None) -> dict[str, Any]:
    if plain is None:
        return dict.fromkeys(("speedup", "speedup_interval", "throughput_speedup", "identical_outputs"))
    pairs = compress(zip(record.replies, plain.replies, strict=True), greedy)
    same = [ours.text == base.text for ours, base in pairs]
    return {
        "speedup": decode_speed(record.calls) / decode_speed(plain.calls),
        "speedup_interval": speedup_interval(record.calls, plain.calls),
        "throughput_speedup": _throughput(record) / _throughput(plain),
        "identical_outputs": sum(same) / len(same) if same else None,
    }


def _counted_by(replies: Sequence[TimedReply]) -> Counters:
    """Add up the replies' own counts. Each token but an answer's first is an accepted draft, or ends a round."""
    totals = Counter[str]()
    for reply in replies:
        totals.update(generated=reply.tokens, drafted=reply.drafted, accepted=reply.accepted)
    if totals["drafted"]:
        totals["rounds"] = totals["generated"] - len(replies) - totals["accepted"]
    return Counters(totals, Counter())


def _counted_since(server: Server, before: Counters, tokens: int) -> Counters:
    counted = Retrying(
        retry=retry_if_result(lambda counters: counters.totals["generated"] < tokens),
        stop=stop_after_delay(SETTLING_SECONDS),
        wait=wait_fixed(0.1),
        retry_error_callback=lambda state: state.outcome and state.outcome.result(),
    )(lambda: server.counters().since(before))
    if min(counted.totals.values(), default=0) < 0:
        raise SpecdecError(f"The counters of {server.url} fell. Run again, against one replica that stays up.")
    return counted


def _throughput(record: _Record) -> float:
    return sum(reply.tokens for reply in record.replies) / record.seconds


def _figures(record: _Record) -> dict[str, Any]:
    server, totals, replies = record.server, record.totals, record.replies
    decoded = [call for call in record.calls if call.decoded_tokens and call.decode_seconds]
    if not decoded:
        raise SpecdecError(
            f"Every answer from {server.url} came in one piece, so its decoding cannot be timed. Use prompts that call "
            "for longer answers, and no proxy that buffers them."
        )
    rounds, tokens = totals["rounds"], sum(reply.tokens for reply in replies)
    if abs(totals["generated"] - tokens) > 0.02 * tokens + len(replies):
        log.warning(
            "%s counted %d tokens while we received %d, so its acceptance covers other traffic or other replicas, "
            "and is left out. Measure a replica that gets no other requests.",
            *(server.url, totals["generated"], tokens),
        )
        rounds, totals = 0, Counter()
    positions = range(max(record.by_position, default=-1) + 1)
    return {
        **{"url": server.url, "engine": server.engine, "model": server.model, "tokens": tokens, "rounds": rounds},
        "accept_length": 1 + totals["accepted"] / rounds if rounds else None,
        "acceptance_rate": totals["accepted"] / totals["drafted"] if totals["drafted"] else None,
        "acceptance_by_position": [record.by_position[position] / rounds for position in positions if rounds],
        "drafts_per_round": totals["drafted"] / rounds if rounds else None,
        "tokens_per_second": decode_speed(record.calls),
        "throughput": _throughput(record),
        "first_token_ms": _percentiles([reply.first_seconds for reply in replies]),
        "token_ms": _percentiles([call.decode_seconds / call.decoded_tokens for call in decoded]),
        "request_ms": _percentiles([reply.seconds for reply in replies]),
    }


def _percentiles(seconds: Sequence[float]) -> dict[str, float]:
    return {f"p{rank}": 1000 * float(np.percentile(seconds, rank)) for rank in (50, 95)}
