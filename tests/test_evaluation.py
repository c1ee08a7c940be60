import json

import pytest

import specdec
from specdec.decoder.requests import Round
from specdec.evaluation import run as evaluation
from specdec.metrics import Acceptance, Clocked, decode_speed, end_to_end_speed, speedup_interval
from specdec.report.text import verdict
from tests.tiny import PROMPTS, stock_greedy, stock_model

CPU = {"dtype": "float32", "device": "cpu"}


def test_acceptance_figures_follow_their_definitions():
    acceptance = Acceptance.of([Round(3, accepted) for accepted in (3, 0, 1, 2)], 3)
    assert (acceptance.length, acceptance.rate, acceptance.by_position) == (2.5, 0.5, [0.75, 0.5, 0.25])


def test_speeds_pool_tokens_and_leave_prefill_out():
    calls = [Clocked(1, 10, 4.0, 1.0), Clocked(1, 50, 2.0, 3.0)]
    assert (decode_speed(calls), end_to_end_speed(calls)) == (15.0, 6.2)


def test_the_interval_pairs_calls_so_that_shared_drift_cancels():
    baseline = [Clocked(1, 10, 0, seconds) for seconds in (1.0, 5.0, 2.0, 9.0)]
    halved = [call._replace(decode_seconds=call.decode_seconds / 2) for call in baseline]
    assert speedup_interval(halved, baseline) == pytest.approx([2, 2])
    low, high = speedup_interval(halved[::-1], baseline)
    assert low < 1.5 < 2.5 < high
    assert speedup_interval(halved[:1], baseline[:1]) is None


def test_runs_are_interleaved_after_a_warm_up_and_a_slow_drafter_is_called_slow(trained, monkeypatch):
    generate, order = evaluation.Decoder.generate, []

    def timed(self, prompts, settings):
        answers = generate(self, prompts, settings)
        order.append("D" if self.drafter else "b")
        self.timing.decode_seconds = 100.0 if len(order) <= 2 else 2.0 if self.drafter else 1.0
        return answers

    monkeypatch.setattr(evaluation.Decoder, "generate", timed)
    (result,) = specdec.evaluate(drafter=trained / "head", limit=2, repeats=2, max_new_tokens=6, **CPU).results
    assert "".join(order) == "bD" + "bDDbbDDb"
    assert (result.speedup, result.baseline_tokens_per_second, result.prompt_count) == (0.5, 5.0, 2)
    assert verdict(result).startswith("Slower than plain decoding")


def test_the_report_has_a_result_for_each_drafter_and_source(cli, trained, target_folder, tmp_path):
    head, prompts, path = trained / "head", trained.parent / "prompts.jsonl", tmp_path / "new" / "report.json"
    options = ["--limit=3", "--batch-size=2", "--max-new-tokens=9", "--dtype=float32", "--device=cpu", "--save-outputs"]
    sources = ["--prompts", prompts, "builtin", "--prompts", "self"]
    status, output, _ = cli("eval", "--drafter", head, "--drafter", head, *sources, "--json", path, *options)
    report = json.loads(path.read_text())
    assert (status, report["format"], report["version"]) == (0, "specdec-report", 1)
    assert report["environment"].keys() == {"hardware", "threads", "versions", "dtype", "decode_mode"}
    assert [result["prompts"] for result in report["results"]] == [str(prompts)] * 2 + ["builtin"] * 2 + ["self"] * 2
    model = stock_model(target_folder())
    for result in report["results"]:
        assert (result["draft_tokens"], result["batch_size"], result["identical_outputs"]) == (4, 2, 1.0)
        assert result["accept_length"] == pytest.approx(1 + sum(result["acceptance_by_position"]))
        assert result["accept_length"] == pytest.approx(1 + 4 * result["acceptance_rate"])
        assert result["speedup"] == pytest.approx(result["tokens_per_second"] / result["baseline_tokens_per_second"])
        assert f"{result['speedup']:.2f}x (95% interval" in output
    outputs = report["results"][0]["outputs"]
    assert [len(each["prompt_ids"]) for each in outputs] == [len(text.encode()) + 19 for text in PROMPTS[:3]]
    assert [each["token_ids"] for each in outputs] == [stock_greedy(model, o["prompt_ids"], 9, (1,)) for o in outputs]
    assert report["results"][0]["accept_length"] > 3 > report["results"][2]["accept_length"]


def test_sampled_answers_are_not_compared_and_each_prompt_has_its_own_noise(trained, tmp_path):
    (tmp_path / "same.jsonl").write_text('{"prompt": "a"}\n' * 4)
    report = specdec.evaluate(None, trained / "head", tmp_path / "same.jsonl", max_new_tokens=5, temperature=1, **CPU)
    assert report.results[0].identical_outputs is None
    assert len({tuple(each["token_ids"]) for each in report.results[0].outputs}) == 4
