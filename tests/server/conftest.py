import threading
from contextlib import ExitStack, contextmanager

import openai
import pytest

from specdec.api import Setup
from specdec.commands.serve import _bind_socket
from specdec.engine.options import make_params
from specdec.server.app import Api, Policy
from specdec.server.http_server import HttpServer
from specdec.server.jobs import JobReader
from specdec.server.records import RequestLog
from specdec.server.worker import HeadWatch, Worker


@contextmanager
def running(target, drafter=None, log=None, rows=64, waiting=256, key=None, name="tiny"):
    """The server in this process. Yields its client, with the `url` and the `model` behind it."""
    setup = Setup.of(target, [drafter] if drafter else [])
    model = setup.model(setup.chat(None), "float32", "cpu", "tuned")
    worker = Worker(model.engine, HeadWatch(next(iter(setup.drafters), None)))
    reader, policy = JobReader(model, make_params(draft_tokens=3), name), Policy(rows, waiting, key, not key)
    api = Api(model, reader, worker, policy, log and RequestLog(log, setup.info.name))
    server = HttpServer(api.app(), 5)
    with _bind_socket("127.0.0.1", 0) as listener:
        listener.listen()
        url, thread = (
            f"http://127.0.0.1:{listener.getsockname()[1]}",
            threading.Thread(target=server.run, args=[[listener]]),
        )
        (stepping := threading.Thread(target=worker.run)).start()
        thread.start()
        try:
            with openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0, timeout=60) as client:
                client.url, client.model = url, model
                yield client
        finally:
            server.should_exit = True
            thread.join()
            worker.stop()
            stepping.join()


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(running(*arguments, **options))
