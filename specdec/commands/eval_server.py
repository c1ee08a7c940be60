"""The part of `specdec eval` that measures a running server."""

import json
import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specdec.commands.options import ListAction, request_options
from specdec.commands.prompts import reading_options
from specdec.errors import SpecdecError
from specdec.support import terminal
from specdec.support.images import images_of

if TYPE_CHECKING:
    from specdec.clients.replay import ReplayRequest
    from specdec.prompts.chat import EncodedPrompt
    from specdec.prompts.rows import Prompt
    from specdec.report.results import AcceptanceResult

log = logging.getLogger(__name__)

ServerResults = list[dict[str, Any]]
"""The entries of a report's `served` key: one for each prompt source, temperature and load."""


def add_arguments(parser: ArgumentParser) -> None:
    """Add the flags of `specdec eval` that measure a running server."""
    add = parser.add_argument_group("measuring a deployment").add_argument
    add(
        "--server",
        metavar="URL",
        help="replay the prompts on this vLLM, SGLang, llama-server, Ollama or LM Studio",
    )
    add(
        "--baseline-server",
        metavar="URL",
        help="the same engine and target without a head, for the speedup",
    )
    add(
        "--concurrency",
        metavar="N",
        nargs="+",
        action=ListAction,
        const=int,
        help="requests in flight at once (default 1); a list sweeps",
    )
    add(
        "--rate",
        metavar="X",
        nargs="+",
        action=ListAction,
        const=float,
        help="send X requests a second, at random moments; a list sweeps",
    )
    add(
        "--replay-timestamps",
        metavar="SPEED",
        type=float,
        nargs="?",
        const=1.0,
        help="send each request when its row's timestamp says, SPEED times as fast (default 1)",
    )
    add("--server-model", metavar="NAME", help="the served model to ask (default: the first)")


def measure(arguments: Namespace, results: ServerResults) -> None:
    """Replay the prompts on `--server`, for each prompt source, temperature and load.

    Each result is appended to `results` as soon as it is measured, so that an interrupt keeps it.
    Without `--server`, this only checks the flags.
    """
    loads = _requested_loads(arguments)
    _check_arguments(arguments, has_loads=bool(loads))
    if arguments.server is None:
        return
    from specdec.clients.arrivals import Load
    from specdec.clients.replay import TrafficReplay
    from specdec.clients.timed import TimedClient
    from specdec.engine.options import make_params
    from specdec.evaluation.api import DEFAULT_MAX_NEW_TOKENS
    from specdec.sampling_params import OUTPUT_OPTIONS

    explicit = {
        name: value for name, value in request_options(arguments).items() if name in OUTPUT_OPTIONS
    }
    options = {"max_new_tokens": DEFAULT_MAX_NEW_TOKENS, "seed": arguments.seed or 0, **explicit}
    replays = []
    for temperature in arguments.temperature or [0.0]:
        params = make_params(**options | {"temperature": temperature})
        for load in loads or [{"concurrency": 1}]:
            replays.append(
                TrafficReplay(params, Load(**load), arguments.repeats, arguments.as_served)
            )

    with ExitStack() as stack:
        server = TimedClient(arguments.server, arguments.server_model)
        stack.enter_context(closing(server))
        baseline = None
        if arguments.baseline_server is not None:
            baseline = TimedClient(
                arguments.baseline_server, arguments.server_model, drafting=False
            )
            stack.enter_context(closing(baseline))
        accepts_ids = server.takes_ids and (baseline is None or baseline.takes_ids)
        requests_by_source = _build_requests(arguments, explicit, accepts_ids)
        measurements = list(product(requests_by_source.items(), replays))
        # A row without a timestamp is reported before anything is sent.
        for (source, requests), replay in measurements:
            replay.due(source, requests)
        for (source, requests), replay in measurements:
            results.append(replay.compare(source, requests, server, baseline))


def _requested_loads(arguments: Namespace) -> list[dict[str, Any]]:
    """Return the keywords of a `Load` for each concurrency, rate and replay speed in the flags."""
    loads = [{"concurrency": concurrency} for concurrency in arguments.concurrency or ()]
    loads += [{"rate": rate} for rate in arguments.rate or ()]
    if arguments.replay_timestamps is not None:
        loads.append({"replay_speed": arguments.replay_timestamps})
    return loads


def _check_arguments(arguments: Namespace, has_loads: bool) -> None:
    """Raise a `SpecdecError` if a flag needs `--server` or `--drafter`, or if both are missing."""
    if arguments.server is None:
        if arguments.baseline_server or arguments.server_model or has_loads:
            raise SpecdecError(
                "The options for measuring a deployment go with --server URL. Give that too."
            )
        if not arguments.drafter:
            raise SpecdecError("There is nothing to evaluate. Give --drafter, --server, or both.")
    elif not arguments.drafter and (arguments.html or arguments.save_outputs):
        raise SpecdecError(
            "--html and --save-outputs report on a drafter. "
            "Give --drafter too, or use --json alone."
        )


def _build_requests(
    arguments: Namespace, explicit: dict[str, Any], accepts_ids: bool
) -> dict[str, list["ReplayRequest"]]:
    """Return the requests to replay, by prompt source. `explicit` options override the rows'.

    If the target is known and the server `accepts_ids`, it gets the very token ids that our decoder
    does. Otherwise it gets messages, and applies its own chat template.
    """
    from specdec.prompts.sources import SELF

    sources = list(dict.fromkeys(arguments.prompts or ["builtin"]))
    if SELF in sources:
        raise SpecdecError(
            "A server cannot write its own prompts here. Give a file, a data set or builtin."
        )
    if accepts_ids and (arguments.target or arguments.drafter):
        return _token_id_requests(arguments, sources, explicit)
    return _chat_requests(arguments, sources, explicit)


def _token_id_requests(
    arguments: Namespace, sources: list[str], explicit: dict[str, Any]
) -> dict[str, list["ReplayRequest"]]:
    """Tokenise each source's prompts for the target, and return requests that send the token ids.

    A prompt with images is sent as messages instead, since ids would not carry the images.
    """
    from specdec.api import Setup
    from specdec.clients.replay import ReplayRequest
    from specdec.clients.timed import chat_request
    from specdec.evaluation.workload import Workload
    from specdec.prompts.served import OptionResolver

    setup = Setup.of(
        arguments.target, arguments.drafter or [], arguments.adapter, arguments.allow_pickle
    )
    resolver = OptionResolver(setup.info, explicit, arguments.as_served)
    chat = setup.chat(setup.trained_chat_options | dict(arguments.chat_option), arguments.tools)

    def to_request(encoded: "EncodedPrompt") -> ReplayRequest:
        body: dict[str, Any] = {"prompt": encoded.ids}
        images = images_of(encoded.ids)
        if images:
            processor_options = {"mm_processor_kwargs": json.loads(images[0].options)}
            body = chat_request(encoded.prompt, chat.options) | processor_options
        return ReplayRequest(body, encoded.options, encoded.prompt.time)

    reading = reading_options(arguments)
    workload = Workload(setup.info, chat, sources, arguments.limit, reading, resolver)
    return {source: list(map(to_request, prompts)) for source, prompts in workload.prompts.items()}


def _chat_requests(
    arguments: Namespace, sources: list[str], explicit: dict[str, Any]
) -> dict[str, list["ReplayRequest"]]:
    """Read each source's prompts, and return requests that leave the templating to the server."""
    from specdec.clients.replay import ReplayRequest
    from specdec.clients.timed import chat_request
    from specdec.prompts.served import OptionResolver
    from specdec.prompts.sources import PromptStream
    from specdec.target.describe import describe_target

    info = None
    if arguments.target:
        info = describe_target(arguments.target, adapter=arguments.adapter)
    elif arguments.as_served is not False:
        log.info(
            "Without --target, the generation config is unknown, so only the rows' own settings "
            "are sent."
        )
    resolver = OptionResolver(info, explicit, arguments.as_served)
    chat_options = dict(arguments.chat_option)
    tools = {} if arguments.tools is None else {"tools": arguments.tools}

    def to_request(prompt: "Prompt") -> ReplayRequest:
        row_options = resolver.options(prompt.served, prompt.is_request)
        return ReplayRequest(chat_request(prompt, chat_options) | tools, row_options, prompt.time)

    requests_by_source = {}
    for source in sources:
        stream = PromptStream(source, arguments.limit, reading=reading_options(arguments))
        requests_by_source[source] = list(stream.converted(to_request))
        resolver.warn_about_rows(source)
        if not requests_by_source[source]:
            raise SpecdecError(
                f"{source} has no usable prompt. Mend the settings of its rows, "
                "or pass --no-as-served."
            )
    return requests_by_source


def result_lines(results: ServerResults, own_results: Sequence["AcceptanceResult"]) -> list[str]:
    """Format the server's results beside our own decoder's.

    A sweep is one table, which `--verbose` precedes with a block for each of its rows.
    """
    from specdec.clients.text import served_lines, sweep_lines
    from specdec.report.text import join_blocks

    is_sweep = len(results) > 1
    blocks = []
    if terminal.is_verbose() or not is_sweep:
        blocks += [served_lines(entry, own_results) for entry in results]
    if is_sweep:
        blocks.append(sweep_lines(results, own_results))
    return join_blocks(blocks)


def save_and_print_alone(arguments: Namespace, results: ServerResults) -> None:
    """Print the server's results, and save them to `--json`, when our own decoder has no report."""
    from specdec.report.model import FORMAT

    if not results:
        return
    if arguments.json:
        fields = {
            "target": results[0]["server"]["model"],
            "environment": {},
            "results": [],
            "served": results,
        }
        FORMAT.write(Path(arguments.json).expanduser(), fields)
    terminal.show_lines(result_lines(results, []))
