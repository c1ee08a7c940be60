"""Print results to standard output, and progress to standard error.

Control characters are escaped, so that text from a user or a model cannot drive the terminal.
"""

import io
import logging
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

SCREEN_LINES = 24
SCREEN_COLUMNS = 100
"""The size of the screen that a command's closing lines are written to fit."""
LOGGED_SECONDS = 30
"""The fewest seconds between two progress lines, when standard error is not a terminal."""
LOGGED_FRACTION = 0.2
"""The fraction of the work that must be done between two such lines."""
MAX_SILENT_SECONDS = 600
"""After this long a progress line is due, however little was done."""
LOGGED_BAR_FORMAT = "{desc}: {percentage:.0f}% [{elapsed}<{remaining}{postfix}]"
UNEVEN_BAR_FORMAT = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]"
LOGGED_UNEVEN_BAR_FORMAT = "{desc}: {percentage:.0f}% [{elapsed}{postfix}]"
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
"""Matches lone surrogates, and control characters other than tab and newline."""
ANSI_GREEN = "\x1b[32m"
ANSI_RESET = "\x1b[0m"


def printable(text: str) -> str:
    """Replace control characters with backslash escapes, so that `text` cannot drive a terminal.

    Tabs and newlines are kept.
    """
    return CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def table_lines(rows: list[list[str]], left_columns: int = 1) -> list[str]:
    """Format rows of cells as lines, with the first `left_columns` aligned left and the rest right.

    No line is wrapped, however long.
    """
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [
            cell.ljust(width) if column < left_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        lines.append("  ".join(cells))
    return lines


def format_count(count: int | str, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless it is 1: `1 prompt`, `3 prompts`."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def did_you_mean(guesses: Iterable[str]) -> str:
    """Return a question that offers `guesses`, to append to a sentence. It is empty without any."""
    listed = " or ".join(f"`{guess}`" for guess in guesses)
    return f" Did you mean {listed}?" if listed else ""


def wrap(text: str, indent: str = "") -> list[str]:
    """Break prose at its spaces into lines that fit the terminal, and at most `SCREEN_COLUMNS`.

    Every line begins with `indent`. A long word, such as a path, is never broken.
    """
    columns = shutil.get_terminal_size().columns if sys.stdout.isatty() else SCREEN_COLUMNS
    return textwrap.wrap(
        printable(text),
        min(columns, SCREEN_COLUMNS),
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


class _TqdmLogHandler(logging.Handler):
    """A logging handler that writes to standard error without breaking progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print the message above any progress bar, with a prefix if it is a warning or worse."""
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + printable(record.getMessage()), file=sys.stderr)


@contextmanager
def progress_messages(verbose: bool = False) -> Iterator[None]:
    """Print the `specdec` logger's messages to standard error within the block.

    Details are logged at the level DEBUG, which is printed only if `verbose` is set.
    """
    logger = logging.getLogger("specdec")
    handler = _TqdmLogHandler()
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        if verbose:
            logger.setLevel(logging.INFO)


def is_verbose() -> bool:
    """Return whether to print details: with `--verbose`, or if a program has enabled DEBUG logs."""
    return logging.getLogger("specdec").isEnabledFor(logging.DEBUG)


@contextmanager
def suppress_logs(level: int = logging.ERROR) -> Iterator[None]:
    """Hide the `specdec` logger's messages below `level` within the block.

    It is for work that would otherwise log everything a second time.
    """
    logger = logging.getLogger("specdec")
    previous_level = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(previous_level)


class _LoggedProgress(tqdm):
    """A progress bar for log files, which prints plain lines and no carriage returns."""

    _printed: tuple[float, float] | None = None
    """The elapsed seconds and the fraction that was done, at the latest line."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        """Print the progress as a new line, if it says enough that the previous line did not."""
        seconds = self.format_dict["elapsed"]
        fraction = round(self.n / self.total, 2) if self.total else 0
        if msg is None and self._is_due(seconds, fraction):
            self._printed = (seconds, fraction)
            print(str(self), file=sys.stderr, flush=True)

    def _is_due(self, seconds: float, fraction: float) -> bool:
        """Return whether to print a line after `seconds`, with `fraction` of the work done."""
        if self._printed is None:
            return seconds >= LOGGED_SECONDS
        printed_seconds, printed_fraction = self._printed
        if fraction >= 1:
            return printed_fraction < 1
        silence = seconds - printed_seconds
        has_advanced = fraction - printed_fraction >= LOGGED_FRACTION
        return silence >= (LOGGED_SECONDS if has_advanced else MAX_SILENT_SECONDS)


def progress_bar(
    iterable: Iterable[Any] | None = None, uneven: bool = False, **options: Any
) -> tqdm:
    """Return a tqdm progress bar, made with `options`.

    It leaves the screen when its work is done. If standard error is not a terminal, it prints a few
    plain lines instead. `uneven` work finishes in bursts, so no remaining time is guessed for it.
    """
    if sys.stderr.isatty():
        if uneven:
            options["bar_format"] = UNEVEN_BAR_FORMAT
        return tqdm(iterable, **options | {"leave": False})
    options |= {
        "bar_format": LOGGED_UNEVEN_BAR_FORMAT if uneven else LOGGED_BAR_FORMAT,
        "mininterval": LOGGED_SECONDS,
        "maxinterval": LOGGED_SECONDS,
    }
    # The buffer swallows the control characters that tqdm itself writes.
    return _LoggedProgress(iterable, file=io.StringIO(), **options)


def keep_library_bars_out_of_logs() -> None:
    """Disable the progress bars of Hugging Face's libraries, if standard error is not a terminal.

    Call it before importing transformers, datasets or the Hub's client, which read these
    environment variables on import.
    """
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")


def show_lines(lines: Iterable[str]) -> None:
    """Print `lines` to standard output, with their control characters escaped."""
    print("\n".join(printable(line) for line in lines))


def show_pieces(pieces: Iterable[tuple[str, bool]], last: bool) -> None:
    """Print streamed `(text, from_draft)` pieces, and end the line if they are the `last`.

    On a terminal, text from accepted draft tokens is green.
    """
    use_colour = _stdout_takes_colour()
    for text, from_draft in pieces:
        escaped = printable(text)
        if use_colour and from_draft and escaped:
            escaped = f"{ANSI_GREEN}{escaped}{ANSI_RESET}"
        print(escaped, end="", flush=True)
    if last:
        print(flush=True)


def _stdout_takes_colour() -> bool:
    """Return whether to colour standard output: on a terminal, or with `FORCE_COLOR` set.

    `NO_COLOR` and a dumb terminal turn colour off in either case.
    """
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") in ("dumb", "unknown"):
        return False
    return bool(os.environ.get("FORCE_COLOR")) or sys.stdout.isatty()
