"""The part of `eval` that measures a running server."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specdec.commands.prompts import reading
from specdec.errors import SpecdecError
from specdec.support import terminal

if TYPE_CHECKING:
    from specdec.report.model import Result

Served = list[dict[str, Any]]


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("measuring a deployment").add_argument
    add("--server", metavar="URL", help="replay the prompts against this vLLM or llama-server; --drafter is optional")
    add("--baseline-server", metavar="URL", help="the same engine and target without a head, for the speedup")
    add("--concurrency", metavar="N", type=int, help="requests in flight at once (default 1)")
    add("--server-model", metavar="NAME", help="the served model to ask (default: the first)")


def measure(arguments: Namespace) -> Served:
    """An entry for each prompt source and temperature; none without a server."""
    if arguments.server is None:
        if arguments.baseline_server or arguments.server_model or arguments.concurrency is not None:
            raise SpecdecError(
                "--baseline-server, --concurrency and --server-model go with --server URL. Give that too."
            )
        if not arguments.drafter:
            raise SpecdecError("There is nothing to evaluate. Give --drafter, --server, or both.")
        return []
    if not arguments.drafter and (getattr(arguments, "html", None) or arguments.save_outputs):
        raise SpecdecError("--html and --save-outputs report on a drafter. Give --drafter too, or use --json alone.")
    from specdec.api import make_settings
    from specdec.clients.replay import Replay
    from specdec.clients.timed import Server

    keys = {name: getattr(arguments, name) for name in ("max_new_tokens", "top_k", "top_p", "seed")}
    concurrency = 1 if arguments.concurrency is None else arguments.concurrency
    temperatures = arguments.temperature if isinstance(arguments.temperature, list) else [arguments.temperature]
    replays = [Replay(make_settings(temperature=each, **keys), concurrency, arguments.repeats) for each in temperatures]
    with ExitStack() as stack:
        server, baseline = (
            None if url is None else stack.enter_context(closing(Server(url, arguments.server_model)))
            for url in (arguments.server, arguments.baseline_server)
        )
        assert server is not None
        sources = _requests(arguments)
        return [
            replay.compare(name, requests, server, baseline) for name, requests in sources.items() for replay in replays
        ]


def _requests(arguments: Namespace) -> dict[str, list[dict[str, Any]]]:
    """With a known target the server gets the very tokens that our decoder does; otherwise it renders the chats."""
    from specdec.api import Setup
    from specdec.clients.timed import chat_request
    from specdec.prompts.sources import SELF, PromptStream

    names = dict.fromkeys(arguments.prompts or ["builtin"])
    if SELF in names:
        raise SpecdecError("A server cannot write its own prompts here. Give a file, a data set or builtin.")
    streams = {name: PromptStream(name, arguments.limit, reading=reading(arguments)) for name in names}
    options = dict(arguments.chat_option)
    if arguments.target or arguments.drafter:
        setup = Setup.of(arguments.target, arguments.drafter or [], arguments.adapter, arguments.allow_pickle)
        chat, room, remedy = setup.chat(options), setup.info.context - 2, "Give prompts that fit the target's context."
        return {
            name: [{"prompt": each.ids} for each in chat.encode_all(stream, room, remedy)]
            for name, stream in streams.items()
        }
    return {name: [chat_request(prompt, options) for prompt in stream] for name, stream in streams.items()}


def lines(served: Served, results: Sequence["Result"]) -> list[str]:
    from specdec.clients.text import served_lines

    return [line for entry in served for line in ("", *served_lines(entry, results))]


def report_alone(arguments: Namespace, served: Served) -> None:
    """Without a drafter, nothing ran on this machine, so the report has no results of our own."""
    from specdec.report.model import FORMAT

    if arguments.json:
        fields = {"target": served[0]["server"]["model"], "environment": {}, "results": [], "served": served}
        FORMAT.write(Path(arguments.json).expanduser(), fields)
    terminal.show_lines(lines(served, [])[1:])
