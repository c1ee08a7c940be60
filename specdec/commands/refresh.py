"""Continue a head on what is new in the logs, and promote it if it is better."""

import gc
import logging
import math
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from specdec.commands.prompts import add_reading, reading
from specdec.errors import MissingExtra, SpecdecError, first_line
from specdec.support import terminal
from specdec.support.formats import write_text
from specdec.support.urls import is_loopback

log = logging.getLogger(__name__)

RELOAD_SECONDS = 600
TOLD_FILE = "vllm-head.txt"
"""In the output folder: the head that vLLM last reloaded."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = (
        "Recipe keys of target, data and train may follow, such as --train.lr 5e-4 or --target.dtype float32."
    )
    add = parser.add_argument
    add("head", metavar="HEAD", help="the head to begin with. Once the folder has a current one, that is continued")
    add("--prompts", metavar="P", nargs="+", action="extend", help="logs of requests: files, or folders of them")
    add("--output", metavar="FOLDER", required=True, help="FOLDER/current is the head to serve")
    add("--minutes", metavar="N", type=float, default=10, help="for each refresh (default %(default)s)")
    add("--watch", metavar="MINUTES", type=float, nargs="?", const=60, help="refresh again after each pause (60)")
    add("--keep", metavar="N", type=int, default=10, help="promoted heads that stay for a rollback (default 10)")
    add("--rollback", action="store_true", help="only make the head before the current one current again")
    add("--vllm", metavar="URL", help="have the vLLM at this local address reload its head after a change")
    add("--target", metavar="T", help="default: the head's own")
    add("--server-model", metavar="NAME", help="the target's name in the logs, if it is not its own")
    add_reading(parser)


def run(arguments: Namespace) -> None:
    if not all(0 < each < math.inf for each in (arguments.minutes, arguments.keep, _given(arguments.watch))):
        raise SpecdecError("--minutes, --watch and --keep take numbers above 0.")
    if not (arguments.prompts or arguments.rollback):
        raise SpecdecError("There is nothing to learn from. Name the logs with --prompts.")
    if arguments.vllm and not is_loopback(urlsplit(arguments.vllm).hostname):
        raise SpecdecError("A vLLM that reloads heads obeys anyone who reaches it. Keep it at http://127.0.0.1:PORT.")
    from specdec.api import Setup
    from specdec.heads.io import find_head
    from specdec.support.hardware import keep_freed_memory
    from specdec.train.guards import sole_use
    from specdec.train.recipe_io import parse_overrides
    from specdec.train.refresh.folder import RefreshFolder
    from specdec.train.refresh.job import Refresh, WrongFolder

    output, overrides = Path(arguments.output).expanduser().absolute(), parse_overrides(arguments.overrides)
    if arguments.rollback:
        with sole_use(output):
            terminal.show_lines([f"{output / 'current'} is {RefreshFolder(output).roll_back()} again."])
        return tell_vllm(arguments.vllm, output)
    find_head(arguments.head)
    keep_freed_memory()
    setup = Setup.of(arguments.target, [arguments.head], overrides.get("target.adapter"))
    job = Refresh(arguments.head, setup, arguments.prompts, reading(arguments), output, overrides)

    def refresh() -> None:
        try:
            terminal.show_lines(_lines(job.run(arguments.minutes, arguments.keep), output))
        finally:  # A head may have been promoted before a later step failed.
            tell_vllm(arguments.vllm, output)

    if arguments.watch is None:
        return refresh()
    while True:
        try:
            refresh()
        except (WrongFolder, MissingExtra):
            raise
        except Exception as error:
            log.warning("Waiting %g minutes, to try again: %s.", arguments.watch, first_line(error))
        gc.collect()  # A refresh's states must not stay in memory through the pause.
        time.sleep(60 * arguments.watch)


def _given(pause: float | None) -> float:
    return 1 if pause is None else pause


def _lines(result: dict[str, Any], output: Path) -> list[str]:
    lines = [result["reason"]]
    if interval := result["accept_length_gain_interval"]:
        lines.append(
            f"At {result['draft_tokens']} drafts: {result['accept_length']:.2f} before, and "
            f"{result['candidate_accept_length']:.2f} for the candidate. The gain's 95% interval is {interval[0]:+.2f} "
            f"to {interval[1]:+.2f}, over {result['paired_prompts']} conversations."
        )
    outcome = "Promoted" if result["promoted"] else "Nothing was promoted"
    return [*lines, f"{outcome}: {output / 'current'} is head {result['head']}."]


def tell_vllm(url: str | None, output: Path) -> None:
    """Have vLLM reload its head, unless it has confirmed the current one. So a call that fails is made again."""
    current, told = output / "current", output / TOLD_FILE
    if url is None or not current.is_symlink():
        return
    head = current.resolve().name
    is_news = head != told.read_text().strip() if told.exists() else len(list(output.glob("heads/[0-9]*"))) > 1
    if is_news and reload_vllm(url):
        write_text(told, f"{head}\n")


def reload_vllm(url: str) -> bool:
    import httpx

    try:
        address = f"{url.rstrip('/').removesuffix('/v1')}/collective_rpc"
        httpx.post(address, json={"method": "reload_head"}, timeout=RELOAD_SECONDS, trust_env=False).raise_for_status()
    except httpx.HTTPError as error:
        log.warning("vLLM did not reload its head, and is asked again after the next refresh: %s", first_line(error))
        return False
    log.info("vLLM has reloaded its head.")
    return True
