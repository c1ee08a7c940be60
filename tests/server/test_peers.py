"""No client can harm another, or hold the server: by a schema, by a large body, or by not reading."""

import json
import signal
import socket
import subprocess
import sys
import threading
import time
import tracemalloc

import httpx
import pytest

from specdec import limits
from specdec.api import Setup
from specdec.engine.options import make_params
from specdec.server import http_server, jobs, records
from specdec.server.api_error import ApiError
from specdec.server.jobs import ChatBody, JobReader, TextBody
from tests.bad_schemas import BAD_SCHEMAS
from tests.tiny import ROOT

ENDLESS = {"prompt": "Hello", "max_tokens": 900, "ignore_eos": True, "temperature": 0}
HELLO = [{"role": "user", "content": "Hello"}]


def post(client, route="completions", **body):
    return httpx.post(f"{client.url}/v1/{route}", json=body, timeout=60)


def stalled(url, **body):
    """A client that has asked for a stream, and reads none of it."""
    peer, data = socket.socket(), json.dumps(ENDLESS | {"stream": True} | body)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
    peer.connect(("127.0.0.1", httpx.URL(url).port))
    peer.sendall(
        f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()
    )
    peer.recv(1)
    return peer


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_schema_that_fails_gets_a_400_and_the_other_streams_go_on(serve, target_folder):
    client = serve(target_folder(), "ngram")
    expected = post(client, **ENDLESS).json()["choices"][0]["text"]
    with httpx.stream("POST", f"{client.url}/v1/completions", json=ENDLESS | {"stream": True}) as stream:
        refusals = [post(client, prompt="Hi", max_tokens=40, response_format=bad) for bad in BAD_SCHEMAS[:3]]
        events = [json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: {")]
    assert [(each.status_code, "schema" in each.json()["error"]["message"]) for each in refusals] == [(400, True)] * 3
    assert "".join(event["choices"][0]["text"] for event in events) == expected


def test_a_client_that_does_not_read_frees_its_rows_and_then_loses_its_place(serve, target_folder, monkeypatch):
    client = serve(target_folder(), rows=2, waiting=0, name="m" * 50_000)  # Such a name soon fills the socket.
    with stalled(client.url, n=2):
        assert post(client, prompt="Hi").status_code == 200
        monkeypatch.setattr(http_server, "STALL_SECONDS", 0.2)
        with stalled(client.url):
            wait_for(lambda: post(client, prompt="Hi").status_code == 200)


def test_a_peer_that_never_finishes_its_headers_is_dropped(serve, target_folder, monkeypatch):
    monkeypatch.setattr(http_server, "STALL_SECONDS", 0.2)
    with socket.create_connection(("127.0.0.1", httpx.URL(serve(target_folder()).url).port), timeout=60) as peer:
        peer.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: loc")
        assert peer.recv(1) == b""


def test_sigterm_ends_the_server_although_a_client_does_not_read(target_folder):
    flags = ["--target", target_folder(), "--port=0", "--device=cpu", "--shutdown-timeout=0.5"]
    command = [sys.executable, "-m", "specdec", "serve", *flags, "--served-model-name", "m" * 50_000]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            with stalled(server.stdout.readline().split()[-1], n=8):
                server.send_signal(signal.SIGTERM)
                errors = server.communicate(timeout=60)[1]
        finally:
            server.kill()
    assert (server.returncode, "1 requests were cut off" in errors, "Traceback" in errors) == (0, True, False)


@pytest.mark.parametrize("header", [{"Host": "[::1"}, {"Origin": "http://[::1"}])
def test_a_malformed_address_is_refused(serve, target_folder, header):
    assert httpx.get(f"{serve(target_folder()).url}/v1/models", headers=header).status_code == 403


def test_the_log_holds_a_body_once_whatever_its_choices_and_prompts(serve, target_folder, tmp_path):
    client = serve(target_folder(), log=tmp_path / "log")
    reply = post(client, prompt=["a", "b"], n=3, max_tokens=2, top_k=5, metadata={"page": "x" * 10_000}).json()
    first, second = map(json.loads, (tmp_path / "log").read_text().splitlines())
    logged = [choice["text"] for row in (first, second) for choice in row["response"]["choices"]]
    assert logged == [choice["text"] for choice in reply["choices"]]
    assert ("metadata" in first["request"], "metadata" in second["request"]) == (True, False)
    assert (second["request"]["prompt"], second["request"]["top_k"]) == ("<s>b", 5)


def test_a_log_on_a_stalled_disk_holds_up_no_answer(serve, target_folder, tmp_path, monkeypatch):
    client, disk, append = serve(target_folder(), log=tmp_path / "log"), threading.Event(), records.RequestLog._append
    monkeypatch.setattr(records, "WAIT_SECONDS", 0.01)
    monkeypatch.setattr(records.RequestLog, "_append", lambda *arguments: disk.wait(60) and append(*arguments))
    assert [post(client, prompt="Hi").status_code for _ in range(2)] == [200, 200]
    disk.set()
    wait_for(lambda: (tmp_path / "log").read_text().count("\n") == 2)


@pytest.fixture(scope="module")
def reader(target_folder):
    setup = Setup.of(target_folder(), [])
    return JobReader(setup.model(setup.chat(None), "float32", "cpu", "tuned"), make_params(), "tiny")


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [5.0] * 200_000},
        {"prompt": [[5.0] * 200_000]},
        {"messages": [10_000] * 200_000},
        {"messages": [{"role": "user", "content": "some words here"}] * 30_000},
        {"prompt": "Hi", "stop_token_ids": [1000] * 200_000, "n": 64},
        {"prompt": "Hi", "temperature": "x" * 1_000_000},
        {"prompt": "Hi", "stop": [10_000] * 200_000},
        {"prompt": "Hi", "logit_bias": dict.fromkeys(range(10**9, 10**9 + 100_000), "")},
        {"prompt": "Hi", "metadata": [[]] * limits.MAX_BODY_VALUES},
        {"prompt": "Hi", "metadata": "x" * limits.MAX_BODY_TEXT_LENGTH},
    ],
    ids=lambda fields: list(fields)[-1],
)
def test_a_refusal_is_short_and_takes_memory_near_the_bodys_size(reader, fields):
    data = json.dumps(fields).encode()
    tracemalloc.start()
    try:
        with pytest.raises(ApiError) as refusal:
            reader.read(data, ChatBody if "messages" in fields else TextBody)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (refusal.value.status, len(str(refusal.value)) < 1100, peak < 15 * len(data)) == (400, True, True)


@pytest.mark.parametrize(
    ("fields", "fits"),
    [
        ({"prompt": "word " * 500_000}, False),
        ({"messages": [{"role": "user", "content": "word " * 500_000}]}, False),
        ({"messages": [{"role": "user", "content": "word " * 500_000 + "end"}], "truncate_prompt_tokens": 50}, True),
    ],
)
def test_little_more_of_a_prompt_is_tokenised_than_could_fit(reader, monkeypatch, fields, fits):
    tokenised, tokenize = [], reader._chat.tokenize
    monkeypatch.setattr(
        reader._chat, "tokenize", lambda text, *a, **k: tokenised.append(text) or tokenize(text, *a, **k)
    )
    data, kind = json.dumps(fields).encode(), ChatBody if "messages" in fields else TextBody
    if fits:
        ending = reader._chat.render([{"role": "user", "content": "word " * 50 + "end"}])
        assert reader.read(data, kind).requests[0].prompt_ids == tokenize(ending)[-50:]
    else:
        with pytest.raises(ApiError, match="far longer"):
            reader.read(data, kind)
    assert sum(map(len, tokenised)) < 200_000


def test_the_options_are_checked_once_for_all_choices(reader, monkeypatch):
    checks, with_options = [], jobs.with_options
    monkeypatch.setattr(jobs, "with_options", lambda *arguments: checks.append(1) or with_options(*arguments))
    job = reader.read(json.dumps({"messages": HELLO, "n": 64}).encode(), ChatBody)
    assert (len(job.requests), len(checks)) == (64, 1)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"top p": 0.9}, 'no field "top p". Spell it top_p'),
        ({"Temperature": 0.7}, "Spell it temperature"),
        ({"extra_body": {"min-p": 0.1}}, "Spell it min_p"),
        ({"temperature": "0,7"}, "temperature is '0,7'. Use a number"),
        ({"temperature": "0.7"}, "temperature is '0.7'. Use a number"),
        ({"temperature": True}, "temperature is True"),
        ({"top_p": "N/A"}, "top-p is 'N/A'. Use a number above 0 and at most 1"),
        ({"options": {"repeat_penalty": "1,1"}}, "repetition-penalty is '1,1'"),
        ({"ignore_eos": "yes"}, "ignore_eos is 'yes'. Use true or false"),
        ({"stop_token_ids": "[9]"}, "Give a list of token ids"),
        ({"logit_bias": '{"5": -3}'}, "token ids to numbers"),
    ],
    ids=str,
)
def test_a_request_is_not_read_like_a_spreadsheet(reader, fields, message):
    with pytest.raises(ApiError, match=message) as error:
        reader.read(json.dumps({"messages": HELLO} | fields).encode(), ChatBody)
    assert error.value.status == 400


def test_nulls_aliases_and_the_engines_values_for_no_limit_are_accepted(reader):
    fields = {"temperature": 1, "top_p": None, "top_k": -1, "stop": "N/A", "logit_bias": {}, "repeat_penalty": 1.1}
    fields |= {"guided_json": '{"type": "object"}', "stop_token_ids": [], "user": "ada"}
    params = reader.read(json.dumps({"messages": HELLO} | fields).encode(), ChatBody).requests[0].params
    assert params.api_fields() == make_params(temperature=1, repetition_penalty=1.1).api_fields()
    assert (params.stop, params.stop_tokens, json.loads(params.schema)) == (("N/A",), None, {"type": "object"})
