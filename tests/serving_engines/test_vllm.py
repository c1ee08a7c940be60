"""The command that `export` prints, in a real vLLM."""

import json
import os
import re
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file

import specdec
from benchmarks.options import BY_SCHEMA, SCHEMA, json_prompts
from specdec.clients.counters import Counters
from specdec.commands.refresh import reload_vllm
from specdec.engine.options import make_params
from specdec.errors import SpecdecError
from specdec.heads.io import save_head
from specdec.publish.export import export_head
from specdec.publish.push import preview
from tests.publish.heads import mapped_head
from tests.serving_engines.conftest import evaluate_server
from tests.serving_engines.servers import VLLM_ENVIRONMENT, running, serving, wait_for
from tests.serving_engines.subjects import DRAFTS, GIVEN, LENGTH, Subject, save_learnable_target, tiny_heads_only
from tests.tiny import ROOT, open_target
from tests.train.runs import run, shard_bytes

PYTHON = os.environ.get("VLLM_PYTHON")
pytestmark = [pytest.mark.engine, pytest.mark.skipif(not PYTHON, reason="needs VLLM_PYTHON")]

NAMES = ["given"] if GIVEN else ["eagle3", "peagle", "mtp", "dflash", "eagle1", "window"]
REPEATS = 2 if GIVEN else 8
ON_A_CPU = shlex.split(
    "--dtype float32 --enforce-eager --max-model-len 1024 --max-num-seqs 16 --max-num-batched-tokens 2048 "
    "--distributed-executor-backend uni --no-enable-prefix-caching --no-async-scheduling --generation-config vllm"
)
INTERPRETED = {"VLLM_USE_V2_MODEL_RUNNER": "1", "TRITON_INTERPRET": "1"}
GREEDY = {"temperature": 0, "max_tokens": LENGTH, "repeats": 1}
SAMPLED = {"temperature": 0.7, "max_tokens": LENGTH, "repeats": REPEATS}


@contextmanager
def engine(folder, environment):
    """Runs a serving command on prompts, and returns a result for each of `runs`."""
    worker, log, numbers = [PYTHON, Path(__file__).with_name("vllm_worker.py")], folder / "log", count()
    with running(worker, log, environment, stdin=subprocess.PIPE) as process:

        def answer(command, prompts, *runs):
            output = folder / f"{next(numbers)}.json"
            job = {"arguments": shlex.split(command)[2:] + ON_A_CPU, "prompts": prompts, "runs": runs}
            print(json.dumps(job | {"output": str(output)}), file=process.stdin, flush=True)
            wait_for(Path(f"{output}.done").exists, process, log)
            assert output.exists(), log.read_text()[-4000:]
            return json.loads(output.read_text())

        yield answer


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    with engine(tmp_path_factory.mktemp("vllm"), VLLM_ENVIRONMENT) as answer:
        yield answer


def equal_drafts(ours, theirs):
    """The share of rounds. vLLM shortens an answer's last drafts."""
    pairs = [pair for answer in zip(ours, theirs, strict=True) for pair in zip(*answer, strict=False)]
    return sum(our[: len(their)] == their for our, their in pairs) / len(pairs)


@pytest.mark.parametrize("name", NAMES)
def test_vllm_gives_our_tokens_drafts_and_accept_length(vllm, subject, tmp_path_factory, name):
    head = subject(name)
    command = export_head(head.head, tmp_path_factory.mktemp("out"), "vllm", draft_tokens=DRAFTS)
    greedy, sampled = vllm(command, head.prompts, GREEDY, SAMPLED)
    ours, best, drawn = head.greedy(), head.sampled("best", REPEATS), head.sampled("sample", REPEATS)
    same = equal_drafts(ours.drafts, greedy["drafts"])
    print(
        f"\n{name}: greedy {greedy['accept_length']:.3f} in vLLM, {ours.accept_length:.3f} ours, {same:.1%} equal "
        f"drafts; at 0.7, {sampled['accept_length']:.3f} in vLLM, {best.accept_length:.3f} ± {best.error:.3f} ours "
        f"by the rule best, {drawn.accept_length:.3f} by the rule sample"
    )
    assert ours.accept_length > 1.5
    assert greedy["tokens"] == ours.tokens
    assert greedy["accept_length"] == pytest.approx(ours.accept_length, rel=0.03)
    assert same > 0.98
    # Three standard errors of a difference.
    assert sampled["accept_length"] == pytest.approx(best.accept_length, abs=3 * 2**0.5 * best.error)


@tiny_heads_only
@pytest.mark.parametrize("name", ["dspark", "dflash2"])
def test_its_second_runner_gives_our_drafts(subject, tmp_path, name):
    """Greedy only, as a CPU has to interpret that runner's kernels."""
    head = subject(name)
    with engine(tmp_path, VLLM_ENVIRONMENT | INTERPRETED) as vllm:
        (theirs,) = vllm(export_head(head.head, tmp_path / "out", "vllm"), head.prompts, GREEDY)
    ours = head.greedy()
    same = equal_drafts(ours.drafts, theirs["drafts"])
    print(f"\n{name}: {theirs['accept_length']:.3f} in vLLM, {ours.accept_length:.3f} ours, {same:.1%} equal drafts")
    assert ours.accept_length > 1.5
    assert theirs["tokens"] == ours.tokens
    assert theirs["accept_length"] == pytest.approx(ours.accept_length, rel=0.03)
    assert same > 0.98


@tiny_heads_only
@pytest.mark.parametrize(
    ("name", "config", "flag"),
    [
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [3, 5, 6]}, ""),
        ("eagle3", {"rope_scaling": None, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}, ""),
        ("peagle", {}, ', "parallel_drafting": true'),
    ],
    ids=["taps off by one", "no RoPE scaling", "not parallel"],
)
def test_a_fault_would_show(vllm, subject, tmp_path, name, config, flag):
    head, path = subject(name), tmp_path / "out" / "config.json"
    command = export_head(head.head, path.parent, "vllm", draft_tokens=DRAFTS).replace(flag, "")
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    (theirs,), ours = vllm(command, head.prompts, GREEDY), head.greedy()
    same = equal_drafts(ours.drafts, theirs["drafts"])
    print(f"\n{name}, broken: {theirs['accept_length']:.3f} for {ours.accept_length:.3f}, {same:.1%} equal drafts")
    assert theirs["tokens"] == ours.tokens
    assert same < 0.9


@pytest.mark.skipif(not GIVEN, reason="needs a real head")
@pytest.mark.parametrize(
    "options",
    [{"repetition_penalty": 1.1}, {"presence_penalty": 0.5, "frequency_penalty": 0.3}, BY_SCHEMA],
    ids=["repetition", "presence and frequency", "schema"],
)
def test_penalties_and_schemas_give_our_tokens_and_accept_length(vllm, subject, tmp_path_factory, options):
    head, constrained = subject("given"), options is BY_SCHEMA
    command = export_head(head.head, tmp_path_factory.mktemp("out"), "vllm", draft_tokens=DRAFTS)
    prompts = json_prompts(head.model) if constrained else head.prompts
    run = GREEDY | ({"schema": SCHEMA} if constrained else options)
    (theirs,) = vllm(f"{command} --structured-outputs-config.backend guidance", prompts, run)
    settings = make_params(LENGTH, draft_tokens=DRAFTS, batch_size=16, **options)
    answers = head.model.engine.generate(prompts, replace(settings, drafts_forced=False))
    rounds = [each.accepted for answer in answers for each in answer.rounds]
    # vLLM counts no round whose whole draft the grammar refused, so its rounds are worked out from its tokens.
    decoded = sum(len(tokens) - 1 for tokens in theirs["tokens"])
    ours, in_vllm = 1 + sum(rounds) / len(rounds), theirs["accept_length"]
    in_vllm = decoded / (decoded - theirs["accepted"]) if constrained else in_vllm
    print(f"\n{list(options)}: {in_vllm:.3f} in vLLM, which reports {theirs['accept_length']:.3f}; {ours:.3f} ours")
    assert theirs["tokens"] == [answer.token_ids for answer in answers]
    assert in_vllm == pytest.approx(ours, rel=0.03)


def test_probabilistic_drafting_is_our_rule_sample(vllm, subject, tmp_path_factory):
    head = subject(NAMES[0])
    command = export_head(head.head, tmp_path_factory.mktemp("out"), "vllm", draft_tokens=DRAFTS)
    (theirs,) = vllm(
        command.replace('"method"', '"draft_sample_method": "probabilistic", "method"'), head.prompts, SAMPLED
    )
    ours = head.sampled("sample", REPEATS)
    print(f"\nprobabilistic: {theirs['accept_length']:.3f} in vLLM, {ours.accept_length:.3f} ± {ours.error:.3f} ours")
    assert theirs["accept_length"] == pytest.approx(ours.accept_length, abs=3 * 2**0.5 * ours.error)


@pytest.mark.parametrize("drafter", ["ngram", "model:{}"])
def test_the_reports_command_for_a_training_free_drafter_drafts(vllm, made_once, drafter):
    target = made_once("learnable", save_learnable_target)
    report = specdec.evaluate(target, drafter.format(target), limit=2, max_new_tokens=4, acceptance_only=True)
    prompts = [output["prompt_ids"] for output in report.acceptance[-1].outputs]
    (theirs,) = vllm(report.acceptance[-1].commands["vLLM"], prompts, GREEDY)
    assert theirs["accept_length"] > 1


def test_the_published_folder_serves_by_its_cards_command_and_eval_measures_it(cli, subject, tmp_path_factory):
    head, folder = subject(NAMES[0]), tmp_path_factory.mktemp("served")
    preview(head.head, "owner/head", out=folder / "head", draft_tokens=DRAFTS)
    command = re.search("vllm serve .*", (folder / "head" / "README.md").read_text())[0]
    words = shlex.split(command.replace("owner/head", str(folder / "head")).replace("YOUR_TARGET", head.target))
    with serving([Path(PYTHON).with_name("vllm"), *words[1:], *ON_A_CPU], folder / "log", VLLM_ENVIRONMENT) as url:
        served, ours = evaluate_server(cli, head, folder, "--server", url, "--concurrency=4")
        assert cli("eval", "--server", url, "--limit=2", "--max-new-tokens=16")[0] == 0  # By its own chat template.
    assert served["server"]["accept_length"] == pytest.approx(ours["accept_length"], rel=0.03)


@pytest.mark.parametrize("kind", ["eagle3", "peagle", "dflash"])
def test_a_pushed_mapped_head_is_served_by_its_name_alone_and_gives_our_drafts(vllm, made_once, tmp_path, kind):
    target, out = made_once("learnable", save_learnable_target), tmp_path / "published"
    save_head(mapped_head(open_target(target), 64, depth=DRAFTS, kind=kind), tmp_path / "head", torch.float32)
    preview(tmp_path / "head", out=out, base_model="owner/target", license="mit", gguf=False)
    (out / "config.json").write_text((out / "config.json").read_text().replace("owner/target", str(target)))
    head = Subject(tmp_path / "head")
    head.prompts = head.prompts[:2]
    (theirs,), ours = vllm(f"vllm serve {out}", head.prompts, GREEDY | {"max_tokens": 12}), head.greedy()
    assert theirs["tokens"] == [tokens[:12] for tokens in ours.tokens]
    assert equal_drafts(ours.drafts, theirs["drafts"]) == 1


def test_vllm_writes_the_answers_that_our_decoder_does(recipe, made_once, tmp_path):
    target = made_once("learnable", save_learnable_target)
    keys = {"target__model": target, "data__temperature": 0}
    with serving(
        [Path(PYTHON).with_name("vllm"), "serve", target, *ON_A_CPU], tmp_path / "log", VLLM_ENVIRONMENT
    ) as url:
        served = run(recipe, "served", "sample", data__server=url, **keys)
        with pytest.raises(SpecdecError, match="serves"):
            run(recipe, "other", "sample", data__server=url)
    assert shard_bytes(served) == shard_bytes(run(recipe, "own", "sample", **keys)) != []


@tiny_heads_only
def test_a_reload_under_load_changes_no_text_and_takes_the_new_head(subject, tmp_path):
    head, current, old = subject("eagle3"), tmp_path / "current", tmp_path / "old"
    weights = load_file(shutil.copytree(head.head, old) / "model.safetensors")
    save_file(weights | {"fc.weight": weights["fc.weight"].flip(0)}, old / "model.safetensors")
    current.symlink_to(old)
    command = export_head(head.head, tmp_path / "out", draft_tokens=DRAFTS).replace(str(tmp_path / "out"), str(current))
    words = [Path(PYTHON).with_name("vllm"), *shlex.split(command)[1:], *ON_A_CPU]
    words += ["--worker-extension-cls", "vllm_extension.HeadReloader"]
    (tmp_path / "vllm_extension.py").write_bytes((ROOT / "specdec/publish/vllm_extension.py").read_bytes())
    environment = VLLM_ENVIRONMENT | {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": str(tmp_path)}
    with serving(words, tmp_path / "log", environment) as url, ThreadPoolExecutor(4) as pool:

        def ask(prompt):
            body = {"prompt": prompt, "temperature": 0, "max_tokens": LENGTH, "return_token_ids": True}
            return httpx.post(f"{url}/v1/completions", json=body, timeout=300).json()["choices"][0]["token_ids"]

        def accept_length():
            before = Counters.parse(httpx.get(f"{url}/metrics").text)
            assert list(pool.map(ask, head.prompts)) == ours.tokens
            totals = Counters.parse(httpx.get(f"{url}/metrics").text).since(before).totals
            return 1 + totals["accepted"] / totals["rounds"]

        ours = head.greedy()
        weak, answers = accept_length(), pool.map(ask, head.prompts)
        first = next(answers)
        current.unlink()
        current.symlink_to(head.head)
        reload_vllm(url)
        assert [first, *answers] == ours.tokens
        print(f"\n{weak:.2f} before, {(strong := accept_length()):.2f} after, {ours.accept_length:.2f} ours")
    assert weak < 0.8 * strong
    assert strong == pytest.approx(ours.accept_length, rel=0.03)
