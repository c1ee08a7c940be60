"""Answer OpenAI's API on this machine, with a drafter."""

import gc
import os
import signal
import socket
from argparse import ArgumentParser, Namespace
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from specdec.commands.options import add_drafting, add_model, decoding
from specdec.errors import MissingExtra, SpecdecError
from specdec.limits import LONGEST_SHUTDOWN, MOST_CONCURRENT_REQUESTS
from specdec.support.urls import is_loopback

KEY_VARIABLE = "SPECDEC_API_KEY"


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_drafting(parser, "auto")
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="another address needs an API key, or --no-auth (default %(default)s)")
    add("--port", metavar="N", type=int, default=8000, help="0 takes a free one (default %(default)s)")
    add(
        "--api-key",
        metavar="KEY",
        help=f"that clients must send (default: {KEY_VARIABLE}, which other users cannot see)",
    )
    add("--no-auth", action="store_true", help="answer anyone who can reach the address")
    add("--log", metavar="FILE", help="add each request and its answer to this file, for `train` and `refresh`")
    add("--served-model-name", metavar="NAME", help="default: the target's")
    add("--max-running", metavar="N", type=int, default=64, help="answers written at once (default %(default)s)")
    add("--max-waiting", metavar="N", type=int, default=256, help="more requests are refused (default %(default)s)")
    add("--cache-tokens", metavar="N", type=int, help="the size of the KV cache (default: it grows as needed)")
    add(
        "--shutdown-timeout",
        metavar="SECONDS",
        type=float,
        default=20,
        help="for the open requests to finish, after SIGTERM (default %(default)s)",
    )


def run(arguments: Namespace) -> None:
    key, local = arguments.api_key or os.environ.get(KEY_VARIABLE), is_loopback(arguments.host)
    if not (local or key or arguments.no_auth):
        raise SpecdecError(f"Others could reach this address. Set {KEY_VARIABLE} or --api-key, or pass --no-auth.")
    most = MOST_CONCURRENT_REQUESTS
    if not (1 <= arguments.max_running <= most and 0 <= arguments.max_waiting <= most):
        raise SpecdecError(f"Give --max-running from 1, and --max-waiting from 0, each up to {most}.")
    if arguments.cache_tokens is not None and arguments.cache_tokens < 2:
        raise SpecdecError("--cache-tokens must hold a prompt and its answer. Give 2 or more, or leave it out.")
    if not 0 <= arguments.shutdown_timeout <= LONGEST_SHUTDOWN:
        raise SpecdecError(f"Give --shutdown-timeout in seconds, from 0 to {LONGEST_SHUTDOWN}.")
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise MissingExtra("Serving needs two more packages. Run `pip install starlette uvicorn`.")
    with _bound(arguments.host, arguments.port) as listener:
        _serve(arguments, listener, key, local and not key and not arguments.no_auth)


def _bound(host: str, port: int) -> socket.socket:
    """Bound before the weights load, so that a taken port shows at once. It listens only when they have."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise SpecdecError(f"Cannot listen on {host}, port {port}: {error}. Give another --host or --port.") from error
    return listener


def _serve(arguments: Namespace, listener: socket.socket, key: str | None, local_only: bool) -> None:
    from specdec.api import Setup
    from specdec.engine.options import make_params
    from specdec.server.app import Api, Policy
    from specdec.server.http_server import HttpServer
    from specdec.server.jobs import JobReader
    from specdec.server.records import RequestLog
    from specdec.server.worker import HeadWatch, Worker

    drafting, names = make_params(2, **decoding(arguments)), [arguments.drafter] if arguments.drafter else []
    setup = Setup.of(arguments.target, names, arguments.adapter, arguments.allow_pickle)
    if not all(drafter.exact for drafter in setup.drafters):
        raise SpecdecError("This drafter's text is not the target's, so it is not served. Use a head or a lookup.")
    info, watch = setup.info, HeadWatch(next(iter(setup.drafters), None))
    author = info.adapter.name if info.adapter else info.name
    requests = RequestLog(Path(arguments.log).expanduser(), author) if arguments.log else None
    chat = setup.chat(dict(arguments.chat_option))
    model = setup.model(chat, arguments.dtype, arguments.device, arguments.mode, arguments.cache_tokens)
    model.engine.generate([[0]], drafting)  # So that a setting that cannot draft fails now, and not in each request.
    worker, reader = Worker(model.engine, watch), JobReader(model, drafting, arguments.served_model_name or author)
    api = Api(model, reader, worker, Policy(arguments.max_running, arguments.max_waiting, key, local_only), requests)
    server = HttpServer(api.app(), arguments.shutdown_timeout)
    # uvicorn's handlers let the open requests finish. Afterwards it raises the signal again, and SIGTERM is no failure.
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    gc.freeze()  # Or each full collection stops every answer for a quarter of a second, to walk the libraries' objects.
    try:
        with server.capture_signals(), ThreadPoolExecutor(1, "http") as http:
            listener.listen()
            host, port = listener.getsockname()[:2]
            print(f"Serving {reader.name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1", flush=True)
            answering = http.submit(server.run, [listener])
            answering.add_done_callback(lambda _: worker.stop())
            try:
                worker.run()
            except BaseException:
                server.should_exit = server.force_exit = True
                raise
            answering.result()
            model.engine.save_lookups()
            if requests:
                requests.close()
    finally:
        server.disarm()
        gc.unfreeze()
        signal.signal(signal.SIGTERM, before)
