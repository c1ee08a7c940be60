"""`data.features: server`, against a stand-in. tests/serving_engines/test_extraction.py has a real vLLM."""

import json
import shlex
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

import specdec
from specdec.clients import connection, pool, state_files
from specdec.target.describe import describe_target
from specdec.target.layerless import LayerlessTarget
from specdec.train.data import completion_sources, server_states
from tests.tiny import save_target, stock_model, write_recipe
from tests.train.extracting import extracting
from tests.train.runs import command, count_calls, metrics, report, run, shard_bytes, weights

IDS = [2, 4, 5, 8]
SHORT = {"data__temperature": 0, "data__limit": 6, "data__max_new_tokens": 5, "train__max_steps": 4}


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr(connection, "FIRST_WAIT", 0)
    monkeypatch.setattr(pool, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(state_files, "APPEARING_SECONDS", 0)


@pytest.fixture
def server(target_folder, tmp_path):
    with extracting(stock_model(target_folder()), target_folder(), IDS, tmp_path / "handover") as server:
        server.keys = SHORT | {"data__features": "server", "data__server": server.url, "data__server_concurrency": 1}
        yield server


@pytest.fixture(scope="module")
def local(tmp_path_factory, target_folder):
    """The same run on our own decoder's states."""
    recipe = write_recipe(tmp_path_factory.mktemp("local"), target_folder())
    run(recipe, stage="sample", **SHORT)
    return run(recipe, stage="fit", **SHORT)


def assert_same_run(folder, local):
    assert shard_bytes(folder) == shard_bytes(local)
    losses = [[row["loss"] for row in metrics(each) if "loss" in row] for each in (folder, local)]
    assert losses[0] == pytest.approx(losses[1], rel=2e-3)
    torch.testing.assert_close(weights(folder), weights(local), atol=2e-2, rtol=0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_servers_states_train_the_head_that_ours_do_with_no_layer_loaded(
    cli, recipe, server, local, monkeypatch, stream
):
    loads, folder = count_calls(monkeypatch, completion_sources, "load_target"), recipe.parent / "run"
    status, output, _ = cli(*command(recipe, data__stream=stream, **server.keys))
    assert (status, loads, list(server.folder.iterdir())) == (0, [], [])
    assert_same_run(folder, local)
    # With a store there are three requests for the check, and one for each answer and its states.
    assert (len(server.bodies) == 3 + 6, (folder / "features").exists()) == (not stream, not stream)
    length = metrics(folder)[-1]["validation/accept_length"]
    assert report(folder)["replay"]["accept_length"] == length
    assert f"Accept length {length:.2f} at 3 drafts" in output
    assert "specdec eval --server" in output


def test_the_printed_command_has_the_layers_and_no_secret(cli, recipe):
    keys = {"data__features": "server", "data__server": "http://me:hunter2@localhost:8123/v1"}
    words = shlex.split(cli(*command(recipe, **keys), "--dry-run")[1].splitlines()[-1])
    speculation, transfer = (
        json.loads(words[words.index(f"--{f}-config") + 1]) for f in ("speculative", "kv-transfer")
    )
    assert speculation["draft_model_config"]["hf_config"] == {"eagle_aux_hidden_state_layer_ids": IDS}
    assert transfer["kv_connector_extra_config"]["shared_storage_path"].endswith("run/handover/layers-2-4-5-8")
    assert (words[-4:], "hunter2" in "".join(words)) == (["--host", "localhost", "--port", "8123"], False)
    status, _, error = cli(*command(recipe, data__features="server"))
    assert (status, "give its URL as data.server" in error, "vllm serve" in error) == (2, True, True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ids": [2, 4, 5, 7]}, "its last layer id is not 8"),
        ({"ids": [2, 4, 8]}, "hands over 3 layers"),
        ({"ids": [2, 3, 5, 8], "folder": "layers-2-3-5-8"}, r"hands over the layers \[2, 3, 5, 8\]"),
        ({"longest": 100}, "takes 100 tokens"),
        ({"path": "/on/another/machine"}, "this machine must see"),
    ],
)
def test_a_wrong_server_stops_the_run_before_any_answer(recipe, server, tmp_path, changes, message):
    vars(server).update(changes)
    server.folder = tmp_path / server.folder
    server.folder.mkdir(exist_ok=True)
    with pytest.raises(specdec.SpecdecError, match=f"(?s){message}.*vllm serve"):
        run(recipe, **server.keys)
    assert not shard_bytes(recipe.parent / "run")


def test_a_file_that_is_not_the_requests_is_never_deleted(recipe, server, tmp_path):
    server.path = tmp_path / "model.safetensors"
    save_file({"weight": torch.ones(1)}, server.path)
    with pytest.raises(specdec.SpecdecError, match="holds no hidden states"):
        run(recipe, **server.keys)
    assert server.path.exists()


def crash(server, **changes):
    def fault(tensors):
        vars(server).update({"down": 3} | changes)
        return tensors

    return fault


def test_bad_files_and_a_restart_lose_nothing(recipe, server, local):
    server.faults = {
        4: lambda _: None,
        6: lambda tensors: {name: tensor[:-2].clone() for name, tensor in tensors.items()},
        7: lambda tensors: tensors | {"hidden_states": tensors["hidden_states"] / 0},
        10: crash(server),
    }
    assert_same_run(run(recipe, **server.keys), local)
    assert (server.faults, list(server.folder.iterdir())) == ({}, [])


@pytest.mark.parametrize(("changes", "message"), [({"down": 10**6}, "No server has"), ({"ids": IDS[1:]}, "3 layers")])
def test_a_server_that_stays_away_or_returns_altered_leaves_a_run_to_resume(
    recipe, server, local, monkeypatch, changes, message
):
    monkeypatch.setattr(server_states, "RESTART_SECONDS", 1 if "down" in changes else 60)
    server.faults, keys = {26: crash(server, **changes)}, server.keys | {"data__stream": True}
    with pytest.raises(specdec.SpecdecError, match=message):
        run(recipe, **keys)
    server.down, server.ids = 0, IDS
    folder = run(recipe, **keys)
    assert report(folder)["training"]["resumed_from_step"] > 0
    assert_same_run(folder, local)


def test_several_servers_share_the_work_and_stand_in_for_each_other(recipe, server, local):
    with extracting(stock_model(server.name), server.name, IDS, server.folder) as second:
        second.faults = {5: crash(second, down=10**6)}
        keys = {"data__server": [server.url, second.url], "data__server_concurrency": 4, "data__stream": True}
        assert_same_run(run(recipe, **server.keys | keys), local)
    assert len(server.bodies) > len(second.bodies) >= 5


def test_results_do_not_pile_up_behind_a_slow_reader():
    started, overrun = [], threading.Event()

    def work(number):
        started.append(number)
        if len(started) > 6:
            overrun.set()

    results = connection.concurrently(work, 100, 4)
    next(results)
    assert not overrun.wait(0.2)
    assert len(list(results)) == 99


def test_closing_lets_the_request_in_flight_finish_and_starts_no_other():
    """A run ends while it reads one step ahead, and a request that is cut short would leave its file behind."""
    servers, started, finished = pool.ServerPool(["one"], 1), threading.Event(), []

    def work(_, number):
        started.set()
        assert servers._closed.wait(10)
        time.sleep(0.05)
        finished.append(number)

    with ThreadPoolExecutor() as loader:
        reading = loader.submit(list, servers.map_unordered(work, 3))
        assert started.wait(10)
        servers.close()
        assert finished == [0]
    assert (type(reading.exception()), finished) == (CancelledError, [0])
    with pytest.raises(CancelledError):
        servers._run(work, 1)


def test_a_stalled_request_does_not_keep_a_run_from_ending(monkeypatch):
    monkeypatch.setattr(pool, "CLOSING_SECONDS", 0.01)
    servers, started, ended = pool.ServerPool(["one"], 1), threading.Event(), threading.Event()
    with ThreadPoolExecutor() as loader:
        stalled = loader.submit(servers._run, lambda *_: started.set() or ended.wait(10), 0)
        assert started.wait(10)
        servers.close()
        ended.set()
    assert stalled.result()


def test_a_model_and_minutes_are_enough_and_the_server_writes_the_prompts(cli, server, tmp_path, monkeypatch):
    flags = ["--data.features=server", f"--data.server={server.url}", "--data.limit=2", "--data.max_new_tokens=4"]
    monkeypatch.setattr("specdec.prompts.self_prompts.MAX_NEW_TOKENS", 2)
    monkeypatch.setattr("specdec.prompts.self_prompts.ATTEMPTS", 1)
    status, _, error = cli(
        "train", server.name, "--minutes=1", f"--output={tmp_path / 'run'}", "--train.max_steps=1", *flags
    )
    assert status == 0, error
    assert (report(tmp_path / "run")["training"]["steps"], list(server.folder.iterdir())) == (1, [])


REFUSED = {
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "mlp", "attention"], "head_dim": 16, "n_groups": 1}
    | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "chunk_size": 16},
    "deepseek_v4": {"head_dim": 32, "num_key_value_heads": 1, "q_lora_rank": 16, "o_lora_rank": 16, "o_groups": 2}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "index_head_dim": 16}
    | {"layer_types": ["sliding_attention"] * 3 + ["heavily_compressed_attention"], "mlp_layer_types": ["moe"] * 4},
}


@pytest.mark.parametrize("family", REFUSED)
def test_a_family_that_our_decoder_refuses_is_told_the_route_and_learns_by_it(cli, tmp_path, family):
    target = save_target(family, tmp_path / "target", **REFUSED[family])
    recipe = write_recipe(tmp_path, target)
    status, _, error = cli("train", recipe)
    assert (status, " layers. vLLM can return" in error, "set data.features to server" in error) == (2, True, True)
    keys = SHORT | {"data__limit": 2, "data__validation": 0, "train__max_steps": 25, "train__lr": 0.02}
    with extracting(stock_model(target), target, [1, 2, 3, 4], tmp_path / "handover") as server:
        keys |= {"data__features": "server", "data__server": server.url, "train__greedy_weight": 1}
        first, *_, last = metrics(run(recipe, **keys))
    assert last["loss"] < first["loss"] / 4
    assert "vllm serve" in specdec.export_head(tmp_path / "run" / "head", tmp_path / "out")


@pytest.mark.parametrize("family", ["gemma2", "qwen3", "phi", "gpt2", "lfm2", "unknown"])
@torch.no_grad()
def test_three_tensors_give_the_stock_models_logits(target_folder, tmp_path, family):
    folder = save_target("qwen2", tmp_path) if family == "unknown" else target_folder(family)
    model, last = stock_model(folder), []
    if family == "unknown":
        config = json.loads((folder / "config.json").read_text()) | {
            "model_type": "new",
            "auto_map": {"AutoConfig": "a.B"},
        }
        (folder / "config.json").write_text(json.dumps(config))
    norm = [child for child in model.get_decoder().children() if "Norm" in type(child).__name__][-1]
    norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0]))
    expected = model(torch.arange(9)[None]).logits
    target = LayerlessTarget(describe_target(folder), torch.float32, torch.device("cpu"))
    torch.testing.assert_close(target.logits(target.final_norm()(last[0])), expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(target.embedding, model.get_input_embeddings().weight)


def test_a_server_that_decodes_wrongly_is_refused_although_its_prefill_is_right(cli, recipe, server):
    server.corrupt = lambda answer: answer[:4] + answer[:3:-1]
    status, _, error = cli(*command(recipe, **server.keys))
    assert (status, "corrupt completions" in error, shard_bytes(recipe.parent / "run")) == (2, True, [])
