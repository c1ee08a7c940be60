"""Start an engine on loopback, and end it."""

import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager

import httpx

VLLM_ENVIRONMENT = {
    **{"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"},
    **{"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
}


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
