"""A stand-in for a vLLM that extracts hidden states, on loopback. It runs the stock model."""

import fcntl
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from safetensors.torch import save_file

from tests.tiny import EOS, stock_greedy


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, document):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def do_GET(self):
        server = self.server
        if server.down:
            server.down -= 1
        elif self.path == "/v1/models":
            self.reply(200, {"data": [{"id": server.name, "max_model_len": server.longest}]})
        else:
            self.reply(404, {})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.bodies.append(body)
            fault = server.faults.pop(len(server.bodies), lambda tensors: tensors)
            prompt, answer = body["prompt"], stock_greedy(server.model, body["prompt"], body["max_tokens"], [EOS])
            answer = server.corrupt(answer)
            whole = body.get("kv_transfer_params", {}).get("include_output_tokens")
            tensors, log_probs = extract(server, prompt + answer[:-1] if whole else prompt)
            tensors = fault(tensors)
        if server.down:
            return
        path = server.folder / f"cmpl-{body['request_id']}-0.safetensors"
        rows = [
            None,
            *(
                {i: {"logprob": row[i].item()} for i in [*row.topk(5).indices.tolist(), actual]}
                for row, actual in zip(log_probs, prompt[1:], strict=False)
            ),
        ]
        choice = {"token_ids": answer, "prompt_logprobs": rows if body.get("prompt_logprobs") else None}
        # As in vLLM, the reply comes before the file.
        with path.with_name(f"{path.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.reply(
                200, {"choices": [choice], "kv_transfer_params": {"hidden_states_path": str(server.path or path)}}
            )
            self.connection.shutdown(1)
            if tensors:
                save_file(tensors, path)


@torch.no_grad()
def extract(server, tokens):
    last, decoder = [], server.model.get_decoder()
    norm = [child for child in decoder.children() if "Norm" in type(child).__name__][-1]
    with norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0])):
        output = server.model(torch.tensor([tokens]), output_hidden_states=True, use_cache=False)
    layers = [*output.hidden_states[:-1], *last]
    # Of several residual streams, vLLM hands over the mean.
    states = torch.stack([layers[i][0].view(len(tokens), -1, last[0].shape[-1]).mean(1) for i in server.ids], 1)
    return {"token_ids": torch.tensor(tokens), "hidden_states": states}, output.logits[0].log_softmax(-1)


@contextmanager
def extracting(model, name, ids, folder):
    """`faults` maps a request's number to what alters its file. While `down` counts, connections are dropped."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        folder.mkdir(exist_ok=True)
        vars(server).update(model=model, name=str(name), ids=ids, folder=folder, lock=threading.Lock(), longest=1024)
        vars(server).update(bodies=[], faults={}, down=0, path=None, corrupt=lambda answer: answer)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
