"""`data.server`, against stand-ins on loopback that answer with the stock model. The engine tests have real ones."""

import base64
import json
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch

import specdec
from specdec.clients import connection
from specdec.train.data import completion_sources
from specdec.train.data.shards import read_samples
from tests.images.tiny import Stock, asking, png
from tests.processes import free_port
from tests.tiny import EOS, ROOT, stock_greedy, stock_model, write_jsonl
from tests.train.runs import command, count_calls, run, shard_bytes, weights


class Engine(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, document, wait=0):
        self.send_response(status)
        self.send_header("Retry-After", wait)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def do_GET(self):
        if self.headers["Authorization"] != self.server.authorization:
            return self.reply(401, {"error": "Unauthorized"})
        return self.reply(200, {"data": [self.server.card]})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.asked.set()
        with server.lock:
            server.requests += 1
            fault = server.faults.pop() if server.faults else None
        if fault:
            return self.reply(*fault)
        if server.together:
            server.together.wait(10)
        if self.path == "/v1/chat/completions":
            return self.reply(200, server.chat(body))
        count = body.get("max_tokens") or body.get("n_predict") or body["sampling_params"]["max_new_tokens"]
        if len(body.get("prompt", ())) + count > server.card.get("max_model_len", 1024):
            return self.reply(400, {"error": "too long"})
        with server.lock:
            tokens = stock_greedy(server.model, body.get("prompt") or body["input_ids"], count, [EOS])
        tokens = body["prompt"] + tokens if server.echoes else tokens
        replies = {
            "/v1/completions": {"choices": [{"token_ids": tokens if body.get("return_token_ids") else None}]},
            "/completion": {"tokens": tokens if body.get("return_tokens") else []},
            "/generate": {"output_ids": [7, *tokens], "meta_info": {"completion_tokens": len(tokens)}},
        }
        return self.reply(200, replies[self.path])


@pytest.fixture
def server(target_folder, monkeypatch):
    monkeypatch.setattr(connection, "FIRST_WAIT", 0)
    monkeypatch.delenv(connection.KEY_VARIABLE, raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Engine) as server:
        server.model, server.card = stock_model(target_folder()), {"id": "alias", "root": str(target_folder())}
        server.lock, server.faults, server.requests = threading.Lock(), [], 0
        server.authorization = server.together = server.echoes = None
        server.asked = threading.Event()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        server.keys = {"data__server": url, "data__temperature": 0, "data__limit": 4, "data__max_new_tokens": 5}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "card", [{}, {"id": "models/Llama-Q8_0.gguf", "root": None, "owned_by": "llamacpp"}, {"owned_by": "sglang"}]
)
def test_a_server_gives_the_same_samples_concurrently_with_no_weights_loaded(recipe, server, monkeypatch, card):
    local = run(recipe, "local", "sample", **server.keys | {"data__server": None})
    server.card, server.together = server.card | card, threading.Barrier(4)
    loads = count_calls(monkeypatch, completion_sources, "load_target")
    assert shard_bytes(run(recipe, stage="sample", **server.keys)) == shard_bytes(local)
    assert not loads


def test_passing_faults_are_retried_and_the_key_is_sent_but_never_stored(recipe, server, monkeypatch):
    server.authorization, server.faults = "Bearer sk-secret", [(503, {}), (429, {})]
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")  # It would pass, if it were sent.
    with pytest.raises(specdec.SpecdecError, match="Set SPECDEC_SERVER_API_KEY"):
        run(recipe, **server.keys)
    monkeypatch.setenv("SPECDEC_SERVER_API_KEY", "sk-secret")
    folder = run(recipe, data__features="store", **server.keys)
    assert server.requests == 4 + 2
    assert not any(b"sk-secret" in path.read_bytes() for path in folder.rglob("*") if path.is_file())
    local = run(recipe, "local", **server.keys | {"data__server": None})
    torch.testing.assert_close(weights(folder), weights(local), atol=2e-2, rtol=0)


@pytest.mark.parametrize(
    ("fault", "requests", "message"),
    [
        ((500, {"error": "engine dead"}), connection.ATTEMPTS, "status 500.*engine dead"),
        ((400, {"error": "too long"}), 1, "status 400.*too long"),
        ((200, {"choices": [{"text": "words"}]}), 1, "lacks the token ids"),
        ((200, {"choices": [{"token_ids": [10**6]}]}), 1, "Check that it serves that model"),
    ],
)
def test_a_lasting_fault_ends_the_run_with_its_cause(recipe, server, fault, requests, message):
    server.faults = [fault] * 100
    with pytest.raises(specdec.SpecdecError, match=message):
        run(recipe, stage="sample", **server.keys | {"data__limit": 1})
    assert server.requests == requests
    assert not shard_bytes(recipe.parent / "run")


def test_another_model_or_no_server_is_an_error(recipe, server):
    server.card = {"id": "llama", "root": "other/llama-70b"}
    with pytest.raises(specdec.SpecdecError, match=r"serves llama, not .*data\.server_model"):
        run(recipe, **server.keys)
    with pytest.raises(specdec.SpecdecError, match="Check the URL, and that the server is up"):
        run(recipe, **server.keys | {"data__server": f"http://127.0.0.1:{free_port()}"})
    assert shard_bytes(run(recipe, stage="sample", data__server_model="llama", **server.keys))


def test_an_unfinished_reply_is_asked_for_again_after_the_wait_that_the_server_names(recipe, server, monkeypatch):
    waits, keys = [], server.keys | {"data__limit": 1}
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=waits.append))
    server.faults = [(429, {}, 7), (200, {"choices": [{"token_ids": [5], "finish_reason": "abort"}]})]
    local = run(recipe, "local", "sample", **keys | {"data__server": None})
    assert shard_bytes(run(recipe, stage="sample", **keys)) == shard_bytes(local)
    assert waits == [0, 7]


def test_a_reply_that_echoes_the_prompt_is_never_stored(recipe, server):
    server.echoes = True
    with pytest.raises(specdec.SpecdecError, match="echoes the prompt"):
        run(recipe, stage="sample", **server.keys)
    assert not shard_bytes(recipe.parent / "run")


def test_a_password_in_the_url_is_sent_and_neither_shown_nor_stored(recipe, server, cli):
    server.authorization, server.faults = "Basic bWU6aHVudGVyMg==", [(400, {"error": "bad hunter2"})]
    keys = server.keys | {"data__server": server.keys["data__server"].replace("//", "//me:hunter2@")}
    failed, passed = (cli(*command(recipe, **keys)) for _ in range(2))
    assert (failed[0], passed[0]) == (2, 0)
    assert "hunter2" not in "".join(failed[1:] + passed[1:])
    assert not any(b"hunter2" in path.read_bytes() for path in recipe.parent.rglob("*") if path.is_file())


@pytest.mark.slow
def test_ctrl_c_ends_a_run_whose_server_has_stalled(recipe, server):
    with server.lock:
        arguments = [sys.executable, "-m", "specdec", *map(str, command(recipe, **server.keys)), "--stage=sample"]
        process = subprocess.Popen(arguments, cwd=ROOT, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
        try:
            assert server.asked.wait(120)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            process.kill()


def test_requests_fit_the_servers_own_context(recipe, server):
    server.card["max_model_len"] = 32
    samples = read_samples(run(recipe, stage="sample", **server.keys) / "samples" / "00000.safetensors")
    assert (len(samples), max(len(sample.tokens) for sample in samples)) == (4, 32)


def test_llama_servers_answers_are_cut_at_a_rows_own_stop_token(recipe, server, tmp_path):
    server.card["owned_by"], keys = "llamacpp", server.keys | {"data__limit": 1, "data__validation": 0}
    (whole,) = read_samples(run(recipe, "whole", "sample", **keys) / "samples" / "00000.safetensors")
    log = write_jsonl(tmp_path / "log.jsonl", [{"prompt": "Why tea?", "stop_token_ids": [int(whole.tokens[-3])]}])
    (cut,) = read_samples(run(recipe, "cut", "sample", data__prompts=log, **keys) / "samples" / "00000.safetensors")
    assert cut.tokens.tolist() == whole.tokens[:-2].tolist()


def test_a_prompt_with_an_image_goes_as_a_chat_and_its_tokens_are_compared(recipe, server, seeing, tmp_path):
    stock, extra = Stock(folder := seeing("qwen3_vl")), []

    def chat(body):
        image, text = body["messages"][0]["content"]
        parts = base64.b64decode(image["image_url"]["url"].partition(",")[2]), text["text"]
        prompt = stock.inputs(parts)["input_ids"][0].tolist() + extra
        return {"prompt_token_ids": prompt, "choices": [{"token_ids": stock.answer(parts, body["max_tokens"])}]}

    server.chat, server.card = chat, {"id": str(folder)}
    log = write_jsonl(tmp_path / "log.jsonl", [{"messages": asking(png(seed), "Why?")} for seed in range(2)])
    keys = server.keys | {"target__model": folder, "data__prompts": log, "data__server_concurrency": 1}
    local = run(recipe, "local", "sample", **keys | {"data__server": None})
    assert shard_bytes(run(recipe, "served", "sample", **keys)) == shard_bytes(local)
    extra.append(7)
    with pytest.raises(specdec.SpecdecError, match="makes other tokens"):
        run(recipe, "other", "sample", **keys)
