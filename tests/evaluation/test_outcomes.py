"""What an evaluation hands over: quick answers, comparisons, launch commands, and the rest of an interrupted run."""

import json
import shlex
import time

import pytest

import specdec
from specdec.api import Setup
from specdec.engine.engine import Engine
from specdec.engine.options import make_params
from specdec.evaluation import machine, timing
from specdec.evaluation.engines import support_for
from specdec.serving_engines.registry import engines_at_releases
from tests.tiny import ROOT, open_target
from tests.train.runs import count_calls

CPU = {"dtype": "float32", "device": "cpu"}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in ("eagle3", "peagle", "dflash")),
        ("ngram", {"stop_tokens": list(range(0, 264, 9))}),
        ("eagle3", {"presence_penalty": 1.0, "stop_tokens": list(range(0, 264, 9))}),
    ],
)
def test_one_untimed_pass_gives_what_a_timed_run_of_each_length_does(
    trained_kind, target_folder, monkeypatch, kind, options
):
    run = trained_kind("eagle3" if kind == "ngram" else kind)
    given = (target_folder(), kind if kind == "ngram" else run / "head", run.parent / "prompts.jsonl")
    options = options | CPU | {"max_new_tokens": 40, "limit": 4}
    timed = specdec.evaluate(*given, draft_tokens=[1, 2, 3], batch_size=4, **options).results
    passes = count_calls(monkeypatch, Engine, "stream")
    quick = specdec.evaluate(*given, draft_tokens=3, acceptance_only=True, **options)
    assert (len(passes), quick.results, quick.verdicts) == (1, [], [])
    for ours, slow in zip(quick.acceptance, timed, strict=True):
        assert (ours.by_prompt, ours.acceptance_by_position) == (slow.by_prompt, slow.acceptance_by_position)


def test_drawn_drafts_take_a_pass_for_each_length_and_show_an_engines_figure(cli, trained, tmp_path):
    flags = ["--acceptance-only", "--temperature=1", "--draft-tokens=2,4", "--max-new-tokens=20", "--limit=8"]
    status, output, _ = cli("eval", "--drafter", trained / "head", *flags, "--json", tmp_path / "r.json")
    results = json.loads((tmp_path / "r.json").read_text())["acceptance"]
    assert (status, [each["draft_tokens"] for each in results], "no verdict" in output) == (0, [2, 4], True)
    assert all(each["engine_accept_length"] < each["accept_length"] for each in results)


def test_two_drafters_and_two_reports_are_compared_prompt_by_prompt(cli, trained, target_folder, tmp_path):
    given, old, new = (target_folder(), trained.parent / "prompts.jsonl"), tmp_path / "old.json", tmp_path / "new.json"
    options = CPU | {"max_new_tokens": 24, "batch_size": 8}
    (pair,) = specdec.evaluate(given[0], ["ngram", trained / "head"], given[1], **options).comparisons
    for path, drafter in ((old, "ngram"), (new, trained / "head")):
        specdec.evaluate(given[0], drafter, given[1], **options).save(path)
    status, output, _ = cli("compare", old, new, "--json", tmp_path / "out.json")
    (drift,) = json.loads((tmp_path / "out.json").read_text())["drift"]
    assert (status, drift["change"], pair.wins, "better on 8 of 8 prompts" in output) == (0, "higher", 8, True)
    assert drift["accept_length_gain"] == pytest.approx(drift["accept_length"][1] - drift["accept_length"][0])
    assert drift["accept_length_gain_interval"] == pytest.approx(pair.accept_length_gain_interval)
    assert "would be lost" in cli("compare", old, new, "--json", old)[2]
    specdec.evaluate(given[0], "ngram", given[1], draft_tokens=2, limit=1, **options).save(old)
    assert "has a counterpart" in cli("compare", old, new)[2]


def test_a_report_of_the_first_release_is_compared_without_pairs(cli):
    path = next((ROOT / "tests" / "stored" / "1").rglob("report.json"))
    status, output, _ = cli("compare", path, path)
    assert (status, "+0.00" in output, "not paired" in output) == (0, True, True)


def test_an_interrupted_evaluation_keeps_the_batches_that_it_finished(cli, trained, tmp_path, monkeypatch):
    clock, calls = timing.timed_generate, []

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 2 * (5 + 3) + 2:
            raise KeyboardInterrupt
        return clock(*arguments)

    monkeypatch.setattr(timing, "timed_generate", interrupted)
    files = ["--json", tmp_path / "r.json", "--html", tmp_path / "r.html"]
    flags = ["--limit=5", "--max-new-tokens=6", "--draft-tokens=1,2,3"]
    status, output, _ = cli("eval", "--drafter", trained / "head", *flags, *files)
    report = json.loads((tmp_path / "r.json").read_text())
    assert (status, report["interrupted"], [each["prompt_count"] for each in report["results"]]) == (130, True, [5, 3])
    assert all("was interrupted" in text for text in (output, (tmp_path / "r.html").read_text()))


def test_time_without_a_core_and_a_changing_speed_are_noticed(target_folder, monkeypatch):
    watch = machine.MachineWatch(open_target(target_folder()))
    probes = iter([1.0, 1.1, 9.0, 1.0, 1.2, 1.1, 1.5, 1.7, 1.65])
    assert watch._probe() > 0
    monkeypatch.setattr(watch, "_probe", probes.__next__)
    for _ in range(9):
        with watch.timing():
            time.sleep(0.01)
    assert (watch.cpu_share < 0.5, watch.speed_drift) == (True, pytest.approx(0.5))


@pytest.fixture(scope="module")
def support(trained, target_folder):
    target = open_target(target_folder())

    def of(name, engines=(), **options):
        name = name.replace("HEAD", str(trained / "head")).replace("TARGET", str(target_folder()))
        (source,) = Setup.of(target_folder(), [name]).drafters
        settings = make_params(draft_tokens=3, **options)
        return support_for(source, source.build(target), [settings], target.info, engines_at_releases(engines), {})

    return of


@pytest.mark.parametrize(
    ("name", "options", "able"),
    [
        ("ngram", {}, "vLLM SGLang TensorRT-LLM llama.cpp"),
        ("ngram:mod", {}, "llama.cpp"),
        ("suffix", {}, "vLLM"),
        ("model:TARGET,cross", {}, ""),
        ("model:TARGET,cross", {"engines": ["vllm==0.33"]}, "vLLM"),
        ("model:TARGET+ngram:map-k+ngram:cache", {}, "llama.cpp"),
        ("model:TARGET+suffix", {}, ""),
        ("model:TARGET+HEAD", {}, ""),
        ("skip", {}, ""),
        ("HEAD", {"tree_nodes": 8}, "SGLang TensorRT-LLM"),
        ("HEAD", {"tree_nodes": 32}, "SGLang"),
        ("HEAD", {"tree_nodes": 2}, "SGLang"),
        ("HEAD", {"min_p": 0.1, "temperature": 1}, "vLLM SGLang TensorRT-LLM llama.cpp transformers"),
        (
            "HEAD",
            {"min_p": 0.1, "temperature": 1, "engines": ["vllm==0.33"]},
            "SGLang TensorRT-LLM llama.cpp transformers",
        ),
    ],
)
def test_an_engine_has_a_command_just_if_it_can_run_the_setting(support, name, options, able):
    engines, commands, _ = support(name, **options)
    assert list(commands) == [title for title, fault in engines.items() if fault is None] == able.split()


def test_a_heads_command_exports_it_and_then_serves_what_the_export_prints(support, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export, serve = support("HEAD").commands["vLLM"].split(" && ")
    status, output, _ = cli(*shlex.split(export)[1:])
    assert (status, output.strip().replace(f"{tmp_path}/", "")) == (0, serve)
    assert (
        "--speculative-eagle-topk 3 --speculative-num-draft-tokens 9"
        in support("HEAD", tree_nodes=8).commands["SGLang"]
    )


@pytest.mark.parametrize(("release", "offered"), [("0.32", False), ("0.36", True)])
def test_a_lookup_for_a_hybrid_is_offered_only_where_vllm_keeps_its_text(target_folder, release, offered):
    options = {"limit": 1, "max_new_tokens": 3, "acceptance_only": True, "engine": f"vllm=={release}"}
    report = specdec.evaluate(target_folder("qwen3_5_text"), "ngram", device="cpu", **options)
    assert ("vLLM" in report.acceptance[0].commands) == offered
