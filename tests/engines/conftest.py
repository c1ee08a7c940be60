"""Real engines, on a CPU and on loopback. docs/publishing.md says how to run these tests."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache, partial

import httpx
import pytest

from tests.engines.subjects import DRAFTS, GIVEN, LENGTH, PROMPT_COUNT, Subject, save_learnable_target, train

RECIPES = {
    "eagle3": {},
    "peagle": {"head.kind": "peagle", "head.layers": 2, "train.depth_decay": 1, "train.keep_ratio": 1},
    "mtp": {"head.kind": "mtp"},
    "dflash": {"head.kind": "dflash", "head.draft_vocab": "null", "train.max_anchors": 24},
    "dspark": {"head.kind": "dspark", "train.max_anchors": 24},
    "plain": {"head.fc_norm": False, "head.norm_output": False, "head.taps": "[1,3,6]"},
}


@pytest.fixture(scope="session")
def subject(made_once):
    """A name in `RECIPES` to a tiny head trained by it, or `given` to the head in SPECDEC_HEAD."""

    @cache
    def build(name):
        if name == "given":
            return Subject(GIVEN)
        target = made_once("learnable", save_learnable_target)
        return Subject(made_once(f"learned-{name}", partial(train, target, RECIPES[name])) / "run" / "head")

    return build


def wait_for(condition, process, log):
    deadline = time.monotonic() + 1800
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
        time.sleep(0.2)


@contextmanager
def running(command, log, environment=None, **options):
    """The process and its children end with the block."""
    with log.open("w") as file:
        options |= {"stdout": file, "stderr": file, "env": os.environ | (environment or {}), "text": True}
        process = subprocess.Popen(list(map(str, command)), start_new_session=True, **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


@contextmanager
def serving(command, log, environment=None):
    """Yields the server's URL, once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"

    def healthy():
        try:
            return httpx.get(f"{url}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    with running([*command, "--host", "127.0.0.1", "--port", port], log, environment) as process:
        wait_for(healthy, process, log)
        yield url


def evaluate_server(cli, head, folder, *options):
    """`specdec eval` on the packaged prompts: the server's entry of the report, and ours."""
    setting = [f"--limit={PROMPT_COUNT}", f"--max-new-tokens={LENGTH}", f"--draft-tokens={DRAFTS}", "--dtype=float32"]
    status, output, error = cli("eval", "--drafter", head.head, *options, *setting, "--json", folder / "report.json")
    assert (status, "Warning" in error) == (0, False), error
    sys.__stdout__.write(output[output.index(" at http://") :])
    report = json.loads((folder / "report.json").read_text())
    return report["served"][0], report["results"][0]
