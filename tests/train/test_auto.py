"""`specdec train MODEL`: what it chooses, and that its run is an ordinary one."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import yaml

from specdec.train.auto import probe, timed_run
from specdec.train.auto.budget import TimeSplit, loss_vocabulary
from specdec.train.auto.memory import choose_gpu_count, memory_keys
from specdec.train.auto.sample_cost import SampleCost
from specdec.train.auto.survey import PromptSurvey
from specdec.train.checks.footprint import Footprint
from specdec.train.data.corpus import Corpus
from specdec.train.fit.forecast import forecast
from specdec.train.fit.head_init import HeadPlan
from specdec.train.recipe_io import load_recipe
from tests.heads.test_mtp import ship_mtp
from tests.processes import free_port
from tests.tiny import PROMPTS, open_target, run_python, write_jsonl
from tests.train.runs import report, run, shard_bytes, weights

SMALL = ["--target.device=cpu", "--data.max_new_tokens=8", "--eval.limit=2", "--eval.max_new_tokens=4"]
QUICK = [*SMALL, "--train.max_steps=3", "--data.limit=20"]
COST = SampleCost(PromptSurvey(100, 60, 20, 200), 100, probe.Throughput(4000, 1000), training_speed=25, processes=1)


@pytest.fixture
def log(tmp_path):
    return write_jsonl(tmp_path / "log.jsonl", [{"prompt": text, "temperature": 0} for text in PROMPTS])


def saved(folder):
    return yaml.safe_load((folder / "recipe.yaml").read_text())


def test_a_small_log_is_filled_out_and_the_saved_recipe_gives_the_same_head(cli, target_folder, log, tmp_path):
    arguments = ["train", target_folder(), "--minutes=5", f"--data.prompts={log}", *QUICK]
    status, output, error = cli(*arguments, "--verbose", "--output", folder := tmp_path / "a")
    assert (status, "Verdict for held-out" in output, "train.lr: " in error) == (0, True, True), error
    keys, index = saved(folder), Corpus(folder).index()
    assert (keys["data"]["prompts"], keys["data"]["as_served"], keys["train"]["max_steps"]) == (
        [str(log), "self"],
        None,
        3,
    )
    assert (index["request"] != 0).tolist() == [True] * len(PROMPTS) + [False] * (20 - len(PROMPTS))
    counts = {
        result["prompt_count"] for result in report(folder)["results"] if result["prompts"].startswith("held-out")
    }
    assert counts == {index["held_out"][: len(PROMPTS)].sum()}
    assert cli("train", folder / "recipe.yaml", "--output", tmp_path / "b")[0] == 0
    assert all(tensor.equal(weights(tmp_path / "b")[name]) for name, tensor in weights(folder).items())
    answers = shard_bytes(folder)
    status, _, error = cli(*arguments, "--output", folder)
    assert (status, "Training finished at step 3" in error, shard_bytes(folder)) == (0, True, answers)


def test_a_filled_run_takes_a_longer_log_and_a_higher_limit(recipe, log):
    keys = {"data__prompts": [log, "self"], "stage": "sample"}
    answers = shard_bytes(run(recipe, data__limit=16, **keys))
    write_jsonl(log, [{"prompt": text, "temperature": 0} for text in [*PROMPTS, "And now?"]])
    folder = run(recipe, data__limit=20, **keys)
    own = Corpus(folder).index()["request"] != 0
    assert (len(own), own.sum(), own[16]) == (20, len(PROMPTS) + 1, True)
    assert shard_bytes(folder)[: len(answers)] == answers


def test_more_minutes_continue_a_run_and_fewer_are_refused(cli, target_folder, tmp_path, monkeypatch):
    # So slow a target gets the fewest prompts, whatever this machine's speed is.
    monkeypatch.setattr(probe, "measure_throughput", lambda *_: probe.Throughput(500, 500))
    arguments = ["train", target_folder(), *SMALL, "--output", tmp_path / "run"]
    status, _, error = cli(*arguments, "--minutes=0.02")
    assert (status, "too small to pay" in error or "too little data" in error) == (0, True), error
    before, steps = saved(tmp_path / "run"), report(tmp_path / "run")["training"]["steps"]
    status, _, error = cli(*arguments, "--minutes=0.01")
    assert (status, "was planned for 0.02 minutes" in error) == (2, True)
    assert cli(*arguments, "--minutes=0.07")[0] == 0
    after = saved(tmp_path / "run")
    assert after["data"]["limit"] > before["data"]["limit"]
    added = sum(after[name]["max_minutes"] - before[name]["max_minutes"] for name in ("data", "train"))
    assert added == pytest.approx(0.05, abs=0.011)
    assert report(tmp_path / "run")["training"]["resumed_from_step"] == steps
    assert json.loads((tmp_path / "run" / "run.json").read_text())["minutes"] == 0.07


@pytest.mark.parametrize(("minutes", "work"), [(60, 48), (33, 26.4), (300, 288)])
def test_an_extension_leaves_time_to_load_and_evaluate_again(recipe, minutes, work):
    # Of the first 30 minutes, 6 went to neither generation nor training.
    keys = {"data.limit": 240, "data.max_minutes": 18, "train.max_minutes": 6, "train.max_steps": None}
    extended = timed_run._extended_budget_keys(load_recipe(recipe, keys), 30, minutes)
    expected = {"data.limit": 10 * work, "data.max_minutes": 0.75 * work, "train.max_minutes": 0.25 * work}
    assert extended == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize(("rows", "limit"), [(24, 24), (100, 32)])
def test_a_timed_run_takes_spare_prompts_of_the_users(cli, target_folder, tmp_path, monkeypatch, rows, limit):
    # The plan affords 16 prompts, but their completions come far faster than it expects.
    monkeypatch.setattr(probe, "measure_throughput", lambda *_: probe.Throughput(500, 500))
    log = write_jsonl(tmp_path / "log.jsonl", [{"prompt": f"Count to {number}."} for number in range(rows)])
    keys = [f"--data.prompts={log}", "--data.max_minutes=5", "--minutes=0.02", "--stage=sample"]
    assert cli("train", target_folder(), *SMALL, *keys, "--output", tmp_path / "run")[0] == 0
    assert sum(shard.count for shard in Corpus(tmp_path / "run").wanted()) == limit


def test_a_dry_run_plans_from_the_target_and_the_data_and_writes_nothing(cli, tmp_path):
    ship_mtp("qwen3_5_text", tmp_path / "target")
    config = tmp_path / "target" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 8192}))
    log = write_jsonl(tmp_path / "log.jsonl", [{"prompt": "x" * 3000}, {"prompt": "Why?"}])
    keys = [f"--data.prompts={log}", "--data.limit=2", "--output", tmp_path / "run", "--dry-run"]
    keys += ["--target.dtype=bfloat16", "--verbose"]
    status, output, error = cli("train", tmp_path / "target", *SMALL, *keys)
    assert status == 0, error
    assert all(
        line in output for line in ("head.kind: mtp", "the longest 3,0", "The target will write", "The run fits")
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("keys", "status", "words"),
    [
        ([], 0, "so it gets a new head"),
        (["--head.init=random"], 0, "head.kind: eagle3"),
        (["--head.kind=dspark"], 0, "The target will write"),
        (["--head.kind=mtp"], 2, "promises MTP weights"),
    ],
)
def test_missing_mtp_weights_stop_only_a_plan_that_asks_for_them(cli, target_folder, tmp_path, keys, status, words):
    keys = [*QUICK, *keys, "--train.batch_tokens=256", "--dry-run", "--verbose"]
    found, *texts = cli("train", target_folder("deepseek_v3"), *keys, "--output", tmp_path / "run")
    assert (found, words in "".join(texts)) == (status, True), texts


@pytest.mark.parametrize("keys", [["--head.kind=dspark"], ["--head.init={}"], ["--data.keep_answers=true"]])
def test_the_users_own_keys_are_planned_around(cli, target_folder, trained, tmp_path, keys):
    keys = [key.format(trained / "head") for key in keys]
    status, _, error = cli("train", target_folder(), *QUICK, *keys, "--output", tmp_path / "run")
    assert (status, report(tmp_path / "run")["training"]["steps"]) == (0, 3), error


@pytest.mark.slow
def test_every_process_follows_one_plan(target_folder, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    arguments = [target_folder(), "--minutes=0.1", *SMALL, "--data.limit=20", f"--output={tmp_path / 'run'}"]
    finished = run_python(*launcher, f"--master_port={free_port()}", "-m", "specdec.train", *arguments)
    assert (finished.stderr.count("The plan for"), finished.stdout.count("Verdict for")) == (1, 1)
    assert saved(tmp_path / "run")["train"]["batch_tokens"] >= 2048


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["quickstart", "--minutes=5"], "goes with a model"),
        (["qwen3-8b/eagel3"], "qwen3-8b/eagle3"),
        (["quikstart"], "There is no recipe quikstart"),
        (["gpt2", "--minutes=0"], "more than 0"),
        (["gpt2", "--minutes=nan"], "more than 0"),
        (["gpt2", "--target.model=other"], "named twice"),
    ],
)
def test_a_mistake_names_its_remedy(cli, arguments, words):
    status, _, error = cli("train", *arguments)
    assert (status, words in error) == (2, True), error


@pytest.mark.parametrize("seconds", [600, 6000])
def test_the_parts_add_up_to_the_budget(seconds):
    split = TimeSplit.of(seconds, COST, stored=True, may_add_self=True, limit=None)
    assert split.self_prompt_seconds + split.generation_seconds + split.training_seconds == pytest.approx(seconds)
    # An answer takes 40 / 4,000 + 100 / 1,000 seconds, and a pass over it 1 / 25.
    assert (split.user_prompts, split.generation_seconds) == (100, pytest.approx(0.11 * split.count))
    assert split.epochs * split.count / 25 == pytest.approx(split.training_seconds)
    assert 3 < split.epochs < 6
    assert TimeSplit.of(seconds, COST, stored=True, may_add_self=False, limit=None).count == 100


def test_no_more_is_answered_than_slow_training_gets_through_twice():
    assert (
        TimeSplit.of(6000, replace(COST, training_speed=0.5), stored=True, may_add_self=True, limit=None).epochs >= 1.9
    )


def test_a_rounds_cost_is_the_usual_one_and_not_the_luckiest(target_folder, recipe, monkeypatch):
    # Steps take 10 ms. Rounds take 16, but for a slow first one and a lucky one.
    times = iter(each for whole in [90, 16, 12, *[16] * 20] for each in (10, whole))
    answers = [SimpleNamespace(rounds=[None])]
    monkeypatch.setattr(
        probe, "timed_generate", lambda *_: (answers, SimpleNamespace(decode_seconds=next(times) / 1e3))
    )
    target = open_target(target_folder())
    assert probe.time_rounds(target, HeadPlan(load_recipe(recipe), target.info), 4) == pytest.approx((0.01, 1.6))


def test_memory_keys_are_the_largest_that_fit():
    def estimate(keys):
        rows = keys.get("train.pack_rows", 0) * (1 if keys.get("train.checkpoint_activations") else 2)
        return Footprint(1000, keys.get("data.batch_tokens", 0), rows, 0, None)

    assert memory_keys(estimate, 40000, 2**19, 64) == {"data.batch_tokens": 32768, "train.pack_rows": 16384}
    tight = {"data.batch_tokens": 4096, "train.pack_rows": 4096, "train.checkpoint_activations": True}
    assert memory_keys(estimate, 6000, 2**19, 64) == tight
    assert memory_keys(estimate, 10, 2**19, 64)["head.intermediate_size"] == 64
    assert "head.intermediate_size" not in memory_keys(estimate, 10, 2**19, None)
    assert [choose_gpu_count(size, 68, 8) for size in (16, 54, 140)] == [1, 1, 4]


def test_the_forecast_holds_the_reference_heads_run():
    """These are validations of its first stage, by thousands of tokens. After 3.51 million it reached 2.62."""
    curve = [(410, 1.95), (820, 2.20), (1640, 2.42)]
    for count in (2, 3):
        expected = forecast(curve[:count], curve[count - 1][0] / 3510)
        assert expected.low < 2.62 < expected.high
    assert expected.doubling == pytest.approx(2.62 - 2.42, abs=0.03)
    assert forecast([(0, 2.0), (410, 1.95)], 0.1) is None


def test_a_plan_for_a_cpu_narrows_the_loss_where_a_batchs_tokens_fit(cli, target_folder, tmp_path):
    assert [loss_vocabulary(16384, batch) for batch in (1024, 3072, 8192)] == [4096, 6144, None]
    keys = [*SMALL, "--train.batch_tokens=40", "--output", tmp_path / "run", "--dry-run", "--verbose"]
    assert "train.loss_vocab: 80" in cli("train", target_folder(), *keys)[1]


def test_the_plan_of_a_continued_head_has_its_vocabulary_and_the_users_steps(cli, target_folder, trained, log):
    keys = [f"--data.prompts={log}", "--data.limit=8", "--data.max_new_tokens=8", "--head.init", trained / "head"]
    keys += ["--train.max_steps=1", "--train.batch_tokens=64", "--output", log.with_name("next"), "--dry-run"]
    status, output, error = cli("train", target_folder(), "--minutes=5", "--verbose", *keys)
    assert (status, "head.draft_vocab" in output, "too little data" in error) == (0, False, False)
    assert " for 0.2 passes" in output
