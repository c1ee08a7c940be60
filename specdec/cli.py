"""The command line: find the command, and turn a user's mistake into a message."""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from specdec import __version__
from specdec.commands import COMMANDS, train
from specdec.errors import SpecdecError
from specdec.support import terminal
from specdec.support.interrupts import INTERRUPTED, interrupts_unmasked, leave_promptly_when_interrupted
from specdec.support.plugins import import_plugin

USER_ERROR, PIPE_CLOSED = 2, 141


def run(*first: str) -> NoReturn:
    """The process's entry point. `first` are arguments that go before the command line's own."""
    leave_promptly_when_interrupted()
    terminal.keep_library_bars_out_of_logs()
    sys.exit(main([*first, *sys.argv[1:]]))


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # As standard error is, for a locale that lacks a character.
    parser = _parser()
    argv, overrides = _split_overrides(list(sys.argv[1:] if argv is None else argv))
    arguments = parser.parse_args(argv)
    arguments.overrides = overrides
    try:
        with terminal.progress_messages():
            for module in getattr(arguments, "plugin", ()):
                import_plugin(module)
            with interrupts_unmasked():
                return arguments.run(arguments) or 0
    except BrokenPipeError:
        sys.stdout = None  # Otherwise the flush at exit fails again.
        return PIPE_CLOSED
    except (SpecdecError, OSError) as error:
        remedy = "" if isinstance(error, SpecdecError) else ". Check the path, its permissions and the free space."
        print(f"specdec: error: {terminal.printable(str(error))}{remedy}", file=sys.stderr)
        return USER_ERROR
    except KeyboardInterrupt:
        print("\nspecdec: interrupted.", file=sys.stderr)
        return INTERRUPTED


def _split_overrides(argv: list[str]) -> tuple[list[str], list[str]]:
    """Take the recipe keys out, with their values, so that they may stand before or after the recipe."""
    if argv[:1] not in (["train"], ["refresh"]):
        return argv, []
    own: list[str] = []
    overrides: list[str] = []
    takes_value = False
    for word in argv:
        flag = word.partition("=")[0]
        is_key = flag.startswith("--") and (flag not in (*train.FLAGS, "--help") if argv[0] == "train" else "." in flag)
        (overrides if is_key or takes_value else own).append(word)
        takes_value = is_key and "=" not in word
    return own, overrides


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="specdec", description="Train speculative-decoding draft heads, and measure them.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"specdec {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f"specdec.commands.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
        if name not in ("train", "prompts", "compare"):  # A recipe names its own plugins.
            text = "import this module, which defines the head's kind; repeatable"
            command.add_argument("--plugin", metavar="MODULE", action="append", default=[], help=text)
    return parser
