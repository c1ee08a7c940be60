from dataclasses import replace

import pytest

from specdec.report.verdict import decide

VLLM = {"vLLM": None, "SGLang": "It cannot."}
NOWHERE = {"vLLM": "It cannot.", "SGLang": "It cannot."}


@pytest.fixture
def result(measured):
    def make(drafter, drafts, batch, speedup, engines=VLLM, **more):
        setting = {"drafter": drafter, "draft_tokens": drafts, "batch_size": batch, "largest_batch": batch}
        figures = {"end_to_end_speedup": speedup, "end_to_end_interval": [speedup - 0.05, speedup + 0.05], "speedup": 9}
        return replace(measured.results[0], **setting | figures | {"engines": engines, "timings": 20} | more)

    return make


def test_the_verdict_is_the_best_setting_that_the_engine_runs_and_where_it_stops_paying(result):
    results = [
        *(result("head", 2, batch, speedup) for batch, speedup in [(1, 1.4), (8, 1.3), (32, 1.1)]),
        *(result("head", 4, batch, speedup) for batch, speedup in [(1, 1.6), (8, 1.2), (32, 0.8)]),
        result("head+suffix", 4, 1, 2.0, NOWHERE),
        result("synthetic:0.9", 4, 1, 3.0, exact=False),
    ]
    (verdict,) = decide(results, [])
    assert (verdict.outcome, verdict.drafter, verdict.draft_tokens, verdict.stops_paying_at) == ("pays", "head", 4, 32)
    assert verdict.headline.startswith("Serve head with 4 drafts: 1.60x")
    details = " ".join(verdict.details)
    assert all(part in details for part in ("head with 2 drafts still pays", "vLLM can run", "head+suffix with 4"))
    assert decide(results, ["specdec"])[0].drafter == "head+suffix"
    (verdict,) = decide(results, ["SGLang"])
    assert (verdict.outcome, verdict.details[-1]) == ("nothing to serve", "SGLang: It cannot.")
    assert decide(results[-1:], ["specdec"])[0].drafter is None


@pytest.mark.parametrize(
    ("speedup", "more", "outcome", "words"),
    [
        (0.9, {}, "does not pay", "does not pay here"),
        (1.02, {}, "unclear", "No clear gain"),
        (1.5, {"end_to_end_interval": None, "timings": 1}, "unclear", "rests on 1 timing."),
        (1.5, {}, "pays", "No batch above 1 was measured"),
    ],
)
def test_only_a_clear_end_to_end_gain_pays(result, speedup, more, outcome, words):
    (verdict,) = decide([result("head", 4, 1, speedup, **more)], [])
    assert (verdict.outcome, verdict.stops_paying_at) == (outcome, None)
    assert words in " ".join([verdict.headline, *verdict.details])
