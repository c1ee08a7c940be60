"""What the commands print: results to standard output, progress to standard error. Users' text stays text."""

import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

LOGGED_SECONDS = 30
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that text cannot drive the terminal."""
    return CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def table_lines(rows: list[list[str]]) -> list[str]:
    """Align the first column to the left, and the others to the right. No line is wrapped, however long."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


def counted(count: int | str, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + printable(record.getMessage()), file=sys.stderr)


@contextmanager
def progress_messages() -> Iterator[None]:
    logger, handler = logging.getLogger("specdec"), _AboveBars()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def progress_bar(iterable: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """A log file keeps every update, so it gets few."""
    seconds = {} if sys.stderr.isatty() else {"mininterval": LOGGED_SECONDS, "maxinterval": LOGGED_SECONDS}
    return tqdm(iterable, **seconds, **options)


def keep_library_bars_out_of_logs() -> None:
    """Those of transformers and the Hub write every update. They read this variable when they are first imported."""
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def show_lines(lines: Iterable[str]) -> None:
    print("\n".join(printable(line) for line in lines))


def show_pieces(pieces: Iterable[tuple[str, bool]], last: bool) -> None:
    """Accepted draft tokens are green, on a terminal."""
    from rich.console import Console  # Slow to import, and `--help` does not need it.

    console = Console()
    for text, from_draft in pieces:
        console.out(printable(text), style="green" if from_draft else None, highlight=False, end="")
    if last:
        console.out()


@contextmanager
def quietly(least: int = logging.ERROR) -> Iterator[None]:
    """Show only messages from the level `least` up, around work that would otherwise say everything twice."""
    logger = logging.getLogger("specdec")
    level = logger.level
    logger.setLevel(least)
    try:
        yield
    finally:
        logger.setLevel(level)
