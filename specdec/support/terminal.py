"""What the commands print: results to standard output, progress to standard error. Users' text stays text."""

import io
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

LOGGED_SECONDS = 30
LOGGED_LINE = "{desc}: {percentage:.0f}% [{elapsed}<{remaining}{postfix}]"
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


class _LoggedProgress(tqdm):
    """Writes a plain line for each update, where a bar would fill a log file with carriage returns."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None and self.format_dict["elapsed"] >= LOGGED_SECONDS:
            print(str(self), file=sys.stderr, flush=True)


def progress_bar(iterable: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """Show a bar on a terminal. A log file gets a line every `LOGGED_SECONDS` instead."""
    if sys.stderr.isatty():
        return tqdm(iterable, **options)
    options |= {"bar_format": LOGGED_LINE, "mininterval": LOGGED_SECONDS, "maxinterval": LOGGED_SECONDS}
    return _LoggedProgress(iterable, file=io.StringIO(), **options)  # tqdm's own control characters go nowhere.


def keep_library_bars_out_of_logs() -> None:
    """Turn off the bars of transformers, datasets and the Hub, which read these variables when they are imported."""
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")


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
