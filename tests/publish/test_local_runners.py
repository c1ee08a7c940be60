"""Ollama and LM Studio: their exports, the keys that are chosen for them, and measuring stand-ins of them."""

import json
import shlex
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gguf
import pytest
import torch

import specdec
from specdec.heads.io import find_head, save_head
from specdec.train.pipeline import Run
from specdec.train.recipe_io import load_recipe
from tests.images.tiny import asking, data_url, png
from tests.tiny import VOCAB, open_target, random_head, save_target, write_jsonl


def test_ollama_gets_a_folder_with_a_modelfile(cli, target_folder, tmp_path, monkeypatch):
    head = random_head(open_target(target_folder()), 4, kind="dspark", mask_token=9)
    save_head(head, tmp_path / "head", torch.float32)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my target.gguf").touch()
    status, output, error = cli("export", "head", "My Head", "--format=ollama", "--target-gguf=my target.gguf")
    assert "needs a recent Ollama" in error
    modelfile = tmp_path / "My Head" / "Modelfile"
    assert (status, shlex.split(output)) == (
        0,
        shlex.split(f"ollama create my-head -f '{modelfile}' && ollama run my-head"),
    )
    lines = [f'FROM "{tmp_path}/my target.gguf"', "DRAFT ./head-f16.gguf", "PARAMETER draft_num_predict 4"]
    assert modelfile.read_text().splitlines() == lines
    keys = {name: field.contents() for name, field in gguf.GGUFReader("My Head/head-f16.gguf").fields.items()}
    expected = {"general.architecture": "dflash", "dflash.block_size": 4, "tokenizer.ggml.mask_token_id": 9}
    assert {key: keys[key] for key in expected} == expected
    assert (keys["dflash.target_layers"], len(keys["tokenizer.ggml.tokens"])) == (list(head.config.taps), VOCAB)
    status, _, error = cli("export", "head", "other", "--format=ollama", "--target-gguf=a\nSYSTEM b")
    assert (status, "cannot name" in error, (tmp_path / "other").exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("keys", "chosen"),
    [
        ({"head.engines": ["ollama"]}, {"kind": "dflash", "draft_vocab": None}),
        ({"head.engines": ["lmstudio", "sglang"]}, {"kind": "dspark", "draft_vocab": None}),
        ({"head.engines": ["gguf"]}, {"kind": "eagle3", "fc_norm": True, "norm_output": True}),
        ({"head.engines": ["ollama"], "head.fc_norm": True}, {"fc_norm": True, "kind": "eagle3"}),
        ({"head.engines": ["vllm"]}, {"kind": "eagle3", "fc_norm": True, "draft_vocab": 8192}),
    ],
)
def test_head_engines_chooses_only_what_the_user_left_unset(tmp_path, keys, chosen):
    keys = keys | {"target.model": save_target("llama", tmp_path / "t", vocab_size=9000), "output": tmp_path / "run"}
    run = Run(load_recipe("quickstart", keys))
    assert run.recipe.head.model_dump(include=set(chosen)) == chosen


@pytest.mark.parametrize(("first", "kind"), [([], "eagle3"), (["ollama"], "dspark")])
def test_a_resumed_run_stays_what_it_began_as(recipe, first, kind):
    specdec.run_recipe(recipe, {"head.engines": first}, "sample")
    for engines, steps in ((first, 1), (["ollama"], 2)):
        specdec.run_recipe(recipe, {"head.engines": engines, "train.max_steps": steps}, "fit")
        assert find_head(recipe.parent / "run" / "head").config.specdec.kind == kind


class Runner(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, *lines):
        self.send_response(200)
        self.end_headers()
        for line in lines:
            self.wfile.write(f"{line}\n".encode())
            time.sleep(0.002)

    def do_GET(self):
        models = {"data": [{"id": "served:latest", "owned_by": self.server.owner}]}
        self.send(json.dumps(models if self.path == "/v1/models" else {"version": "0.33.0"}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append((self.path, body))
        if self.path == "/api/chat":
            nanoseconds = 2e9 if body["options"].get("draft_num_predict") == 0 else 1e9
            last = {"done": True, "message": {"content": ""}, "eval_count": 11, "eval_duration": nanoseconds}
            return self.send(json.dumps({"message": {"content": "a"}, "done": False}), json.dumps(last))
        stats = {"total_draft_tokens_count": 12, "accepted_draft_tokens_count": 9}
        events = [{"choices": [{"delta": {"content": "a"}}]}] * 2
        events.append({"choices": [], "usage": {"completion_tokens": 11}, "stats": stats})
        self.send(*(f"data: {json.dumps(event)}" for event in events))


@pytest.mark.parametrize("owner", ["library", "organization_owner"])
def test_eval_measures_each_with_what_it_reports(cli, target_folder, tmp_path, owner):
    with ThreadingHTTPServer(("127.0.0.1", 0), Runner) as server:
        vars(server).update(owner=owner, asked=[])
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        options = ["--baseline-server", url] * (owner == "library") + ["--target", target_folder(), "--limit=3"]
        status, _, error = cli("eval", "--server", url, *options, "--json", tmp_path / "report.json")
        server.shutdown()
    (entry,) = json.loads((tmp_path / "report.json").read_text())["served"]
    assert (status, "Warning" in error, entry["server"]["accept_length"]) == (0, False, None)
    assert all("messages" in body for _, body in server.asked)
    if owner == "library":
        assert (entry["server"]["engine"], entry["server"]["tokens_per_second"]) == ("Ollama", pytest.approx(10))
        assert entry["speedup"] == pytest.approx(2)
    else:
        assert (entry["server"]["engine"], entry["server"]["acceptance_rate"]) == ("LM Studio", 0.75)


def test_ollama_is_asked_by_a_name_without_its_tag_and_gets_images_in_its_own_form(cli, tmp_path):
    log = write_jsonl(tmp_path / "log.jsonl", [{"messages": asking(png(0), "Why?")}])
    with ThreadingHTTPServer(("127.0.0.1", 0), Runner) as server:
        vars(server).update(owner="library", asked=[])
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        status, _, error = cli("eval", "--server", url, "--server-model=served", "--prompts", log)
        server.shutdown()
    assert status == 0, error
    message = {"role": "user", "content": "Why?", "images": [data_url(png(0)).partition(",")[2]]}
    assert (server.asked[-1][1]["model"], server.asked[-1][1]["messages"]) == ("served:latest", [message])


def test_a_refused_export_advises_what_the_planner_would_choose(cli, trained, tmp_path):
    status, _, error = cli("export", trained / "head", tmp_path / "out", "--format=ollama")
    assert (status, "head.engines" in error, "dspark" in error) == (2, True, False)
