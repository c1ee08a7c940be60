"""The part of `eval` that measures a running server."""

import json
import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specdec.commands.options import Values, decoding
from specdec.commands.prompts import reading
from specdec.errors import SpecdecError
from specdec.support import terminal
from specdec.support.images import images_of

if TYPE_CHECKING:
    from specdec.prompts.chat import EncodedPrompt
    from specdec.prompts.rows import Prompt
    from specdec.report.model import AcceptanceResult

log = logging.getLogger(__name__)

Served = list[dict[str, Any]]


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("measuring a deployment").add_argument
    add(
        "--server",
        metavar="URL",
        help="replay the prompts on this vLLM, SGLang, llama-server, Ollama or LM Studio",
    )
    add("--baseline-server", metavar="URL", help="the same engine and target without a head, for the speedup")
    listed: dict[str, Any] = {"nargs": "+", "action": Values}
    add("--concurrency", metavar="N", const=int, help="requests in flight at once (default 1); a list sweeps", **listed)
    add("--rate", metavar="X", const=float, help="send X requests a second, at random moments; a list sweeps", **listed)
    timestamps = "send each request when its row's timestamp says, SPEED times as fast (default 1)"
    add("--replay-timestamps", metavar="SPEED", type=float, nargs="?", const=1.0, help=timestamps)
    add("--server-model", metavar="NAME", help="the served model to ask (default: the first)")


def measure(arguments: Namespace, served: Served) -> None:
    """Add an entry to `served` for each prompt source, temperature and load, as soon as it is measured."""
    loads = [{"concurrency": each} for each in arguments.concurrency or ()]
    loads += [{"rate": each} for each in arguments.rate or ()]
    loads += [] if arguments.replay_timestamps is None else [{"replay_speed": arguments.replay_timestamps}]
    if arguments.server is None:
        if arguments.baseline_server or arguments.server_model or loads:
            raise SpecdecError("The options for measuring a deployment go with --server URL. Give that too.")
        if not arguments.drafter:
            raise SpecdecError("There is nothing to evaluate. Give --drafter, --server, or both.")
        return
    if not arguments.drafter and (getattr(arguments, "html", None) or arguments.save_outputs):
        raise SpecdecError("--html and --save-outputs report on a drafter. Give --drafter too, or use --json alone.")
    from specdec.clients.arrivals import Load
    from specdec.clients.local_runners import open_server
    from specdec.clients.replay import TrafficReplay
    from specdec.engine.options import SHAPING, make_params
    from specdec.evaluation.api import DEFAULT_MAX_NEW_TOKENS

    explicit = {name: value for name, value in decoding(arguments).items() if name in SHAPING}
    options = {"max_new_tokens": DEFAULT_MAX_NEW_TOKENS, "seed": arguments.seed or 0, **explicit}
    replays = [
        TrafficReplay(
            make_params(**options | {"temperature": each}), Load(**load), arguments.repeats, arguments.as_served
        )
        for each in arguments.temperature or [0.0]
        for load in loads or [{"concurrency": 1}]
    ]
    with ExitStack() as stack:
        server, baseline = (
            None if url is None else stack.enter_context(closing(open_server(url, arguments.server_model, plain)))
            for url, plain in ((arguments.server, False), (arguments.baseline_server, True))
        )
        assert server is not None
        as_ids = server.takes_ids and (baseline is None or baseline.takes_ids)
        work = list(product(_requests(arguments, explicit, as_ids).items(), replays))
        for (name, requests), replay in work:
            replay.due(name, requests)  # A row without a timestamp is refused before anything is sent.
        for (name, requests), replay in work:
            served.append(replay.compare(name, requests, server, baseline))


def _requests(arguments: Namespace, explicit: dict[str, Any], as_ids: bool) -> dict[str, list["ReplayRequest"]]:
    """With a known target the server gets the very tokens that our decoder does; otherwise it renders the chats."""
    from specdec.api import Setup
    from specdec.clients.replay import ReplayRequest
    from specdec.clients.timed import chat_request
    from specdec.evaluation.workload import Workload
    from specdec.prompts.served import OptionResolver
    from specdec.prompts.sources import SELF, PromptStream
    from specdec.target.info import describe_target

    names = list(dict.fromkeys(arguments.prompts or ["builtin"]))
    if SELF in names:
        raise SpecdecError("A server cannot write its own prompts here. Give a file, a data set or builtin.")
    options, limit, as_served = dict(arguments.chat_option), arguments.limit, arguments.as_served
    if as_ids and (arguments.target or arguments.drafter):
        setup = Setup.of(arguments.target, arguments.drafter or [], arguments.adapter, arguments.allow_pickle)
        serving = OptionResolver(setup.info, explicit, as_served)
        chat = setup.chat(setup.trained_chat_options | options, arguments.tools)

        def body(each: "EncodedPrompt") -> dict[str, Any]:
            if not (images := images_of(each.ids)):
                return {"prompt": each.ids}
            # Token ids alone would not show the server the images.
            return chat_request(each.prompt, chat.options) | {"mm_processor_kwargs": json.loads(images[0].options)}

        return {
            name: [ReplayRequest(body(each), each.options, each.prompt.time) for each in prompts]
            for name, prompts in Workload(setup.info, chat, names, limit, reading(arguments), serving).prompts.items()
        }
    info = describe_target(arguments.target, adapter=arguments.adapter) if arguments.target else None
    if info is None and as_served is not False:
        log.info("Without --target, the generation config is unknown, so only the rows' own settings are sent.")
    serving, requests = OptionResolver(info, explicit, as_served), {}
    tools = {} if arguments.tools is None else {"tools": arguments.tools}

    def request(prompt: "Prompt") -> ReplayRequest:
        own = serving.options(prompt.served, prompt.is_request)
        return ReplayRequest(chat_request(prompt, options) | tools, own, prompt.time)

    for name in names:
        requests[name] = list(PromptStream(name, limit, reading=reading(arguments)).converted(request))
        serving.warn_of_rows(name)
        if not requests[name]:
            raise SpecdecError(f"{name} has no usable prompt. Mend the settings of its rows, or pass --no-as-served.")
    return requests


def lines(served: Served, results: Sequence["AcceptanceResult"]) -> list[str]:
    from specdec.clients.text import served_lines, sweep_lines

    blocks = [*(served_lines(entry, results) for entry in served), sweep_lines(served)]
    return [line for block in blocks if block for line in ("", *block)]


def report_alone(arguments: Namespace, served: Served) -> None:
    """Without a drafter, nothing ran on this machine, so the report has no results of our own."""
    from specdec.report.model import FORMAT

    if not served:
        return
    if arguments.json:
        fields = {"target": served[0]["server"]["model"], "environment": {}, "results": [], "served": served}
        FORMAT.write(Path(arguments.json).expanduser(), fields)
    terminal.show_lines(lines(served, [])[1:])
