"""How a plan spends its time: batches that end on time, a mapped head's passes, the disk, and whose prompts."""

import shutil
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from specdec.errors import SpecdecError
from specdec.ops.sampling import Sampling
from specdec.prompts.rows import Prompt
from specdec.prompts.sources import PromptSet
from specdec.target.describe import inspect_target
from specdec.train.auto import probe
from specdec.train.auto.budget import TimeSplit
from specdec.train.auto.data_plan import DataPlanner
from specdec.train.auto.evaluation_budget import EvaluationCost, plan_evaluation
from specdec.train.auto.rates import DiskSpeed, RoundTiming, Throughput
from specdec.train.auto.sample_cost import MappingCost, SampleCost
from specdec.train.auto.survey import PromptSurvey
from specdec.train.data import generate, self_filling
from specdec.train.data.corpus import Corpus
from specdec.train.data.shards import Samples
from specdec.train.fit.head_init import HeadPlan
from specdec.train.recipe_io import build_recipe
from tests.tiny import PROMPTS, open_target, save_target, write_jsonl
from tests.train.runs import count_calls, report, run

COST = SampleCost(PromptSurvey(200, 60, 20, 200), 100, Throughput(4000, 1000), training_speed=25, processes=1)


def recipe_for(target, **keys):
    return build_recipe({"output": "unused", "target": {"model": str(target)}}, keys)


def test_the_last_batch_shrinks_to_the_time_left_and_the_rest_can_follow(recipe, monkeypatch):
    batches, generate_shards = [], generate._generate_shards

    def a_minute_for_each(shards, *arguments):
        batches.append(len(shards))
        generate_shards(shards, *arguments)
        return 60 * len(shards)

    monkeypatch.setattr(generate, "_generate_shards", a_minute_for_each)
    keys = {"data__shard_size": 1, "data__batch_shards": 4, "data__features": "store", "train__max_steps": None}
    assert len(Corpus(run(recipe, stage="sample", data__max_minutes=6.5, **keys)).wanted()) == 6
    folder = run(recipe, stage="sample", data__max_minutes=60, **keys)
    assert (batches, len(list(folder.glob("features/*.bin")))) == ([4, 2, 4, 2], 12)
    assert all(sample.loss_mask.any() for sample in Samples(Corpus(folder).wanted()))
    assert [generate.next_batch_shards(pending, 2, 16) for pending in (9, 2)] == [0, 2]


def test_a_slow_target_is_timed_on_a_small_batch_and_its_rates_are_recovered(target_folder, monkeypatch):
    sizes = []

    def timed_generate(engine, prompts, params):
        sizes.append(len(prompts))
        step = 0.3 + 0.025 * len(prompts)
        decode_seconds = step * (params.max_new_tokens - 1)
        return [], SimpleNamespace(prefill_seconds=0.3 + 0.15 * len(prompts), decode_seconds=decode_seconds)

    monkeypatch.setattr(probe, "timed_generate", timed_generate)
    speeds = probe.measure_throughput(open_target(target_folder()), Sampling(1.0))
    assert sizes == [1, 1, 15]
    # A batch of 26 takes 0.95 seconds for a step.
    assert 26 * speeds.decode_seconds(1, 1, 26, context=0) == pytest.approx(0.95)
    assert speeds.decode_seconds(1, 1, 26, context=500) > 0.95 / 26


@pytest.mark.parametrize(("training_speed", "epochs"), [(2000, 4), (100, 2), (25, 2)])
def test_a_mapped_head_makes_few_passes_over_more_completions(training_speed, epochs):
    cost = replace(COST, prompts=COST.prompts._replace(user_count=10**6), training_speed=training_speed)
    continued = TimeSplit.of(6000, cost, True, False, None, continued=True)
    mapped = TimeSplit.of(6000, replace(cost, mapping=MappingCost(0, 1, 100, 4)), True, False, None, continued=True)
    assert mapped.epochs == pytest.approx(epochs, abs=0.05)
    assert mapped.count > 1.1 * continued.count


def test_a_slow_target_takes_its_only_start_untried_and_lets_the_old_target_write_prompts(
    cli, trained, target_folder, tmp_path, monkeypatch
):
    shutil.copytree(trained / "head", tmp_path / "earlier" / "head")
    large = save_target("llama", tmp_path / "large", hidden_size=128)
    (large / "README.md").write_text(f"---\nbase_model: {target_folder()}\n---\n")
    monkeypatch.setattr(probe, "measure_throughput", lambda *_: Throughput(5, 5))
    monkeypatch.setattr(probe, "time_training", lambda *_: 1.0)
    keys = ["--target.device=cpu", "--minutes=5", "--dry-run", "--verbose", "--output", tmp_path / "run"]
    status, output, error = cli("train", large, *keys)
    assert (status, "Starting from the head of an earlier run" in output, "Tried" in output) == (0, True, False), error
    assert f"The prompts are written by {target_folder()};" in output
    assert "train.epochs: 2\n" in output


@pytest.mark.parametrize(("disk", "features"), [(DiskSpeed(1e9, 1e9), "store"), (DiskSpeed(1e5, 1e5), "online")])
def test_states_are_stored_only_on_a_fast_disk_and_a_small_log_keeps_its_weight(target_folder, disk, features):
    recipe = recipe_for(target_folder(), **{"data.prompts": "log.jsonl", "data.max_new_tokens": 128})
    info = inspect_target(target_folder())
    rates = SimpleNamespace(disk=lambda folder: disk)
    planned = DataPlanner(recipe, info, HeadPlan(recipe, info), rates, 1e15, True).plan(7200, COST)
    data = planned.recipe.data
    assert (data.features, bool(planned.lines)) == (features, features == "online")
    assert 0.2 < 200 * data.completions_per_prompt / data.limit <= 0.25


def test_timing_the_disk_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "DISK_BLOCK_BYTES", 2**12)
    assert min(probe.time_disk(tmp_path / "new" / "run")) > 0
    assert not list(tmp_path.iterdir())


def test_the_evaluations_time_follows_the_users_limit(target_folder):
    def seconds(**keys):
        cost = EvaluationCost(RoundTiming(0.3, 1.1), 2.0, 1, False, 512)
        return plan_evaluation(recipe_for(target_folder(), **keys), 900, cost, False, True)[1]

    assert seconds(**{"eval.limit": 60}) == pytest.approx(10 * seconds(), rel=0.06)
    assert seconds(**{"eval.limit": 10**6}) == seconds(**{"eval.limit": 70}) > seconds(**{"eval.limit": 69})
    assert seconds(**{"eval.max_new_tokens": 320}) > 7 * seconds()


def test_repeats_of_a_greedy_log_are_sampled_and_another_model_writes_the_rest(recipe, target_folder, monkeypatch):
    log = write_jsonl(recipe.with_name("log.jsonl"), [{"prompt": text, "temperature": 0} for text in PROMPTS[:4]])
    calls = count_calls(monkeypatch, self_filling, "sample_self_prompts")
    keys = {"data__prompts": [log, "self"], "data__limit": 14, "data__completions_per_prompt": 3}
    for _ in range(2):
        corpus = Corpus(run(recipe, stage="sample", data__prompt_writer=target_folder("qwen3"), **keys))
    ((engine, _, count, *_),) = calls
    assert (engine.target.info.name, count) == (str(target_folder("qwen3")), 2)
    index = corpus.index()
    assert sorted(Counter(index["prompt"].tolist()).values()) == [1, 1, 3, 3, 3, 3]
    assert set(index["prompt"][index["held_out"]]).isdisjoint(index["prompt"][~index["held_out"]])
    assert len({tuple(sample.tokens.tolist()) for sample in Samples(corpus.wanted())}) == 14


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"data__completions_per_prompt": 2}, "Give both in data.prompts"),
        ({"data__prompt_writer": "gpt2"}, "Add `self`"),
        ({"data__prompt_writer": "./missing", "data__prompts": "self"}, "That is data.prompt_writer"),
    ],
)
def test_a_key_that_cannot_apply_names_its_remedy(recipe, keys, words):
    with pytest.raises(SpecdecError, match=words):
        run(recipe, **keys)


def test_the_rows_that_a_verdict_calls_left_out_are_the_users_alone(recipe, monkeypatch):
    def write(*_):
        prompts = [Prompt([{"role": "user", "content": text}]) for text in ("Why so?", "How so?")]
        written = PromptSet("self", prompts)
        written.skipped["rough"] = 9
        return written

    monkeypatch.setattr(self_filling, "sample_self_prompts", write)
    log = write_jsonl(recipe.with_name("log.jsonl"), [{"prompt": text} for text in ("a", "b", "c", "x" * 200)])
    keys = {"data__prompts": [log, "self"], "data__limit": 11, "data__completions_per_prompt": 3}
    found = report(run(recipe, data__max_length=100, train__max_steps=1, **keys))
    assert found["verdicts"][0]["details"][0].endswith("leave out 1 of 4 rows (25%): 1 longer than 100 tokens.")


@pytest.mark.parametrize(("user_prompts", "self_prompts", "share"), [(40, 0, 0.2), (0, 40, 0.1), (200, 0, 0.1)])
def test_a_few_prompts_of_the_users_leave_enough_for_a_verdict(user_prompts, self_prompts, share):
    split = TimeSplit(user_prompts, self_prompts, 0, 60, 60, epochs=2)
    assert split.data_keys(32, spare_prompts=0)["data.validation"] == share
