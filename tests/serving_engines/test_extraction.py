"""`data.features: server`, with the printed command in a real vLLM."""

import json
import os
import shlex
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import specdec
from specdec.train.data.features import compute_states
from specdec.train.data.shards import Samples
from specdec.train.pipeline import Run
from specdec.train.recipe_io import load_recipe
from specdec.train.run_estimate import estimate_lines
from tests.serving_engines.servers import VLLM_ENVIRONMENT, serving
from tests.serving_engines.subjects import DRAFTS, LENGTH, save_learnable_target, texts
from tests.serving_engines.test_vllm import GREEDY, PYTHON, engine
from tests.tiny import open_target, write_jsonl, write_recipe

REAL = os.environ.get("SPECDEC_TARGET")
pytestmark = [pytest.mark.engine, pytest.mark.skipif(not PYTHON, reason="needs VLLM_PYTHON")]
ON_A_CPU = shlex.split("--enforce-eager --max-num-seqs 32 --distributed-executor-backend uni --no-async-scheduling")


@contextmanager
def extracting(recipe, keys, log, dtype="float32", changes=()):
    """Yields the keys with the server's URL."""
    keys = keys | {"data.features": "server"}
    printed = estimate_lines(Run(load_recipe(recipe, keys)))[-1]
    for change in changes:
        printed = printed.replace(*change)
    _, *words = shlex.split(printed.replace("ExampleHiddenStatesConnector", "CpuConnector"))
    at = words.index("--kv-transfer-config") + 1
    words[at] = json.dumps(json.loads(words[at]) | {"kv_connector_module_path": "cpu_connector"})
    environment = VLLM_ENVIRONMENT | {"PYTHONPATH": str(Path(__file__).parent)}
    with serving([Path(PYTHON).with_name("vllm"), *words, *ON_A_CPU, "--dtype", dtype], log, environment) as url:
        yield keys | {"data.server": url}


def worst_layer(run):
    """The largest distance of a stored layer from our own float32 states, over the spread of those."""
    samples, target = Samples(run.shards()), open_target(run.info.name)
    stored = torch.cat(run.store.source(samples)(range(8))).float().unflatten(1, (-1, run.info.hidden_size))
    own = torch.cat(compute_states(target, [samples[n] for n in range(8)], run.taps)).float().view_as(stored)
    return float(((stored - own).std(-1) / own.std(-1)).mean(0).max())


def test_a_family_that_our_decoder_refuses_trains_by_the_server_and_drafts_in_vllm(tmp_path):
    target = tmp_path / "target"
    save_learnable_target(target, "nemotron_h")
    recipe = write_recipe(tmp_path, target)
    with pytest.raises(specdec.SpecdecError, match=r"set data\.features to server"):
        specdec.run_recipe(recipe)
    write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": text} for text in texts(128, seed=0)])
    keys = {"data.temperature": 0, "data.max_new_tokens": LENGTH, "data.shard_size": 128, "head.draft_vocab": 250}
    keys |= {"train.max_steps": 200, "train.batch_tokens": 768, "train.depth": DRAFTS}
    with extracting(recipe, keys, tmp_path / "server.log") as keys:
        run = Run(load_recipe(recipe, keys))
        replayed = run.execute().replay.accept_length
        samples = Samples(run.shards())
        held_out = [samples[number] for number in run.trainer().packer.held_out.tolist()]
    prompts = [each.prompt() for each in held_out]
    with engine(tmp_path, VLLM_ENVIRONMENT) as vllm:
        (theirs,) = vllm(specdec.export_head(tmp_path / "run" / "head", tmp_path / "out"), prompts, GREEDY)
    print(f"\nreplayed {replayed:.3f}; {theirs['accept_length']:.3f} in vLLM")
    assert theirs["tokens"] == [each.tokens[each.loss_mask].tolist() for each in held_out]
    assert replayed > 1.5
    assert theirs["accept_length"] == pytest.approx(replayed, rel=0.03)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ([("2, 4, 5", "2, 3, 5"), ("2-4-5", "2-3-5")], r"hands over the layers \[2, 3, 5, 8\]"),
        ([("5, 8]", "5, 7]")], "last layer id"),
    ],
)
def test_wrong_layer_ids_stop_the_run(recipe, tmp_path, made_once, changes, message):
    keys = {"target.model": made_once("learnable", save_learnable_target)}
    with (
        extracting(recipe, keys, tmp_path / "log", changes=changes) as keys,
        pytest.raises(specdec.SpecdecError, match=message),
    ):
        specdec.run_recipe(recipe, keys)
    assert not (tmp_path / "run" / "state").exists()


@pytest.mark.skipif(not REAL, reason="needs SPECDEC_TARGET")
def test_a_real_targets_states_are_ours_and_train_as_good_a_head(tmp_path):
    keys = {"target.model": REAL, "target.dtype": "float32", "output": tmp_path / "served", "data.limit": 120}
    keys |= {"data.max_new_tokens": 64, "data.max_length": 256, "data.validation": 0.25, "train.max_steps": 60}
    keys |= {"train.batch_tokens": 768, "head.draft_vocab": 2048}
    with extracting("quickstart", keys, tmp_path / "log") as served:
        run = Run(load_recipe("quickstart", served))
        theirs = run.execute().replay.accept_length
    own = keys | {"output": tmp_path / "own", "data.samples": tmp_path / "served", "data.features": "auto"}
    ours = Run(load_recipe("quickstart", own)).trainer().run().best["accept_length"]
    print(
        f"\nstates differ by {(gap := worst_layer(run)):.5f}; accept length {theirs:.3f}, and {ours:.3f} from our own"
    )
    assert gap < torch.finfo(torch.bfloat16).eps
    assert theirs == pytest.approx(ours, rel=0.03)
    assert not list((tmp_path / "served" / "handover").glob("*/*"))
