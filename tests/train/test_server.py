"""`data.server`, against stand-ins on loopback that answer with the stock model. tests/engines runs real engines."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

import specdec
from specdec.clients import answers, connection
from specdec.train import pipeline
from tests.processes import free_port
from tests.tiny import EOS, stock_greedy, stock_model
from tests.train.runs import count_calls, run, shard_bytes, weights


class Engine(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, document):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def do_GET(self):
        if self.headers["Authorization"] != self.server.authorization:
            return self.reply(401, {"error": "Unauthorized"})
        return self.reply(200, {"data": [self.server.card]})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests += 1
            fault = server.faults.pop() if server.faults else None
        if fault:
            return self.reply(*fault)
        if server.together:
            server.together.wait(10)
        count = body.get("max_tokens") or body.get("n_predict") or body["sampling_params"]["max_new_tokens"]
        with server.lock:
            tokens = stock_greedy(server.model, body.get("prompt") or body["input_ids"], count, [EOS])
        replies = {
            "/v1/completions": {"choices": [{"token_ids": tokens if body.get("return_token_ids") else None}]},
            "/completion": {"tokens": tokens if body.get("return_tokens") else []},
            "/generate": {"output_ids": [7, *tokens], "meta_info": {"completion_tokens": len(tokens)}},
        }
        return self.reply(200, replies[self.path])


@pytest.fixture
def server(target_folder, monkeypatch):
    monkeypatch.setattr(answers, "FIRST_WAIT", 0)
    monkeypatch.delenv(connection.KEY_VARIABLE, raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Engine) as server:
        server.model, server.card = stock_model(target_folder()), {"id": "alias", "root": str(target_folder())}
        server.lock, server.faults, server.requests = threading.Lock(), [], 0
        server.authorization = server.together = None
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
    loads = count_calls(monkeypatch, pipeline, "load_target")
    assert shard_bytes(run(recipe, stage="sample", **server.keys)) == shard_bytes(local)
    assert not loads


def test_passing_faults_are_retried_and_the_key_is_sent_but_never_stored(recipe, server, monkeypatch):
    server.authorization, server.faults = "Bearer sk-secret", [(503, {}), (429, {})]
    with pytest.raises(specdec.SpecdecError, match="Set OPENAI_API_KEY"):
        run(recipe, **server.keys)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    folder = run(recipe, data__features="store", **server.keys)
    assert server.requests == 4 + 2
    assert not any(b"sk-secret" in path.read_bytes() for path in folder.rglob("*") if path.is_file())
    local = run(recipe, "local", **server.keys | {"data__server": None})
    torch.testing.assert_close(weights(folder), weights(local), atol=2e-2, rtol=0)


@pytest.mark.parametrize(
    ("fault", "requests", "message"),
    [
        ((500, {"error": "engine dead"}), answers.ATTEMPTS, "status 500.*engine dead"),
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
