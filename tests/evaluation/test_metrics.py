import mmap
import sys

import pytest
import torch

from specdec.engine.requests import RequestOutput, Round
from specdec.evaluation.memory import MemoryTracker
from specdec.evaluation.oracle import cheapest_path
from specdec.report.metrics import (
    Acceptance,
    CallTiming,
    decode_speed,
    draft_share,
    end_to_end_speed,
    latency,
    speedup_interval,
)


def test_acceptance_figures_follow_their_definitions():
    acceptance = Acceptance.of([Round(3, accepted) for accepted in (3, 0, 1, 2)], 3)
    assert (acceptance.length, acceptance.rate, acceptance.by_position) == (2.5, 0.5, [0.75, 0.5, 0.25])


def test_speeds_pool_tokens_and_leave_prefill_out():
    calls = [CallTiming(1, 10, 4.0, 1.0), CallTiming(1, 50, 2.0, 3.0)]
    assert (decode_speed(calls), end_to_end_speed(calls)) == (15.0, 6.2)


def test_the_interval_pairs_calls_so_that_shared_drift_cancels():
    baseline = [CallTiming(1, 10, 0, seconds) for seconds in (1.0, 5.0, 2.0, 9.0)]
    halved = [call._replace(decode_seconds=call.decode_seconds / 2) for call in baseline]
    assert speedup_interval(halved, baseline) == pytest.approx([2, 2])
    low, high = speedup_interval(halved[::-1], baseline)
    assert low < 1.5 < 2.5 < high
    assert speedup_interval(halved[:1], baseline[:1]) is None


def test_the_end_to_end_interval_counts_prefill_and_an_untimed_draft_has_no_share():
    calls, baseline = [CallTiming(1, 9, 1.0, 1.0, 0.25)] * 2, [CallTiming(1, 9, 1.0, 2.0)] * 2
    assert speedup_interval(calls, baseline, end_to_end=True) == pytest.approx([1.5, 1.5])
    assert (draft_share(calls), draft_share(baseline)) == (0.25, 0)


def test_latency_counts_the_wait_for_a_round_once():
    times = latency([RequestOutput([0], arrivals=[0.5, 0.6, 0.6, 0.6, 0.9])])
    medians = {"first_token_ms": 500, "inter_token_ms": 200, "token_ms": 100, "request_ms": 900}
    assert {name: each["p50"] for name, each in times.items()} == pytest.approx(medians)
    assert times["inter_token_ms"]["p95"] == pytest.approx(290)


def test_the_oracle_finds_the_cheapest_path_and_not_the_greediest():
    short = [Round(2, accepted) for accepted in (1, 0, 0, 0, 0, 0)]
    long = [Round(4, accepted) for accepted in (0, 4, 0, 0, 0, 0)]
    # Taking the short draft first would step over the only place where the long one passes.
    assert cheapest_path([short, long], [{2: 1.1}, {4: 1.5}]) == 2.5
    assert cheapest_path([short], [{2: 1.1}]) == pytest.approx(5.1)
    assert cheapest_path([short], [{2: 3.0, 4: 0.1}]) == 6


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process's peak")
def test_peak_memory_is_that_of_the_latest_call():
    memory = MemoryTracker(torch.device("cpu"))
    with memory.watching(0), mmap.mmap(-1, 100_000_000) as pages:  # malloc may reuse what earlier tests freed.
        pages[:: mmap.PAGESIZE] = b"1" * len(range(0, len(pages), mmap.PAGESIZE))
    large = memory.peak
    with memory.watching(0):
        pass
    assert 0.9e8 < large - memory.peak < 1.2e8


def test_a_gpus_peak_leaves_out_what_other_decoders_keep(monkeypatch):
    used = {"now": 100, "peak": 100}
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.memory_allocated", lambda _: used["now"])
    monkeypatch.setattr("torch.cuda.max_memory_allocated", lambda _: used["peak"])
    monkeypatch.setattr("torch.cuda.reset_peak_memory_stats", lambda _: used.update(peak=used["now"]))
    memory = MemoryTracker(torch.device("cuda"))
    for owner, now, peak, expected in [("a", 120, 125, 125), ("b", 150, 160, 140), ("a", 150, 155, 125)]:
        with memory.watching(owner):
            used.update(now=now, peak=peak)
        assert memory.peak == expected
