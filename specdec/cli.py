"""The command line's entry point: run a command, and turn a user's mistake into a message."""

import io
import sys
from argparse import Namespace
from collections.abc import Collection, Sequence
from importlib import import_module
from typing import NoReturn

from specdec import __version__
from specdec.commands import COMMANDS
from specdec.commands.options import require_plausible_drafters
from specdec.commands.parser import Parser
from specdec.errors import SpecdecError
from specdec.support import terminal
from specdec.support.interrupts import (
    INTERRUPTED,
    install_sigint_handler,
    unmask_interrupts,
)
from specdec.support.plugins import import_plugin

EXIT_USER_ERROR = 2
EXIT_PIPE_CLOSED = 141
COMMANDS_WITHOUT_PLUGIN_FLAG = ("train", "prompts", "compare")
"""A recipe names its own plugins, and the other two load no head."""
COMMANDS_WITH_OVERRIDES = ("train", "refresh")
"""The commands that take recipe keys as flags, such as `--train.lr 1e-4`."""


def run(*leading_arguments: str) -> NoReturn:
    """Run the process's command line, after `leading_arguments`, and exit with its status."""
    install_sigint_handler()
    terminal.keep_library_bars_out_of_logs()
    sys.exit(main([*leading_arguments, *sys.argv[1:]]))


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, or in `sys.argv`, and return its exit status.

    A user's mistake, a file error or an interrupt prints one message and no traceback.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Escape what the locale cannot encode, as standard error does.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
        require_plausible_drafters(arguments)
        with terminal.progress_messages(arguments.verbose):
            for module in getattr(arguments, "plugin", ()):
                import_plugin(module)
            with unmask_interrupts():
                return arguments.run(arguments) or 0
    except BrokenPipeError:
        sys.stdout = None  # Otherwise the flush at exit fails again.
        return EXIT_PIPE_CLOSED
    except (SpecdecError, OSError) as error:
        message = terminal.printable(str(error))
        if not isinstance(error, SpecdecError):
            message += ". Check the path, its permissions and the free space."
        print(f"specdec: error: {message}", file=sys.stderr)
        return EXIT_USER_ERROR
    except KeyboardInterrupt:
        print("\nspecdec: interrupted.", file=sys.stderr)
        return INTERRUPTED


def parse_arguments(argv: Sequence[str]) -> Namespace:
    """Parse a command line. The words of any recipe overrides become the result's `overrides`.

    An unknown command, flag or recipe key raises with a suggestion, before torch is imported.
    """
    command = next((word for word in argv if not word.startswith("-")), "")
    parser, subparsers = _build_parsers([command])
    if command not in subparsers or argv[0] in ("-h", "--help", "--version"):
        parser.require_known_flags(argv[:1])
        return parser.parse_args(argv)
    subparser = subparsers[command]
    position = argv.index(command)
    # What belongs to a command may stand before its name too, as in `specdec -v train`.
    words = [*argv[:position], *argv[position + 1 :]]
    overrides: list[str] = []
    if command in COMMANDS_WITH_OVERRIDES:
        words, overrides = _split_overrides(words, subparser, command)
    subparser.require_known_flags(words)
    arguments, unknown = subparser.parse_known_args(words)
    if unknown and unknown[0].startswith("-"):
        subparser.refuse_flag(unknown[0].partition("=")[0])
    if unknown:
        subparser.error(f"The argument '{unknown[0]}' is one too many. Quote text that has spaces.")
    arguments.overrides = overrides
    return arguments


def _split_overrides(words: list[str], parser: Parser, command: str) -> tuple[list[str], list[str]]:
    """Split `words` into those for `parser`, and the recipe overrides with their values.

    Overrides may stand before or after the recipe. An unknown key raises a `SpecdecError`.
    """
    parser_words: list[str] = []
    overrides: list[str] = []
    expects_value = False
    for word in words:
        is_key = _is_recipe_key(word.partition("=")[0], parser, command)
        if is_key or expects_value:
            overrides.append(word)
        else:
            parser_words.append(word)
        expects_value = is_key and "=" not in word
    return parser_words, overrides


def _is_recipe_key(flag: str, parser: Parser, command: str) -> bool:
    """Return whether `flag` overrides a recipe key, and raise if it is a misspelt one.

    Any dotted flag is meant as a key. In `train`, so is any other that is unlike the parser's own.
    """
    if not flag.startswith("--") or flag == "--" or parser.has_flag(flag):
        return False
    if "." not in flag and command != "train":
        return False
    from specdec.train.recipe_io import override_problem  # Importing pydantic takes a moment.

    problem = override_problem(flag)
    if problem and ("." in flag or not parser.similar_flags(flag)):
        raise SpecdecError(problem)
    return not problem


def _build_parsers(commands_with_arguments: Collection[str]) -> tuple[Parser, dict[str, Parser]]:
    """Build the parser and each command's own. Only `commands_with_arguments` get their flags.

    The sampling flags come from a pydantic model, whose import would slow down `specdec --help`.
    """
    parser = Parser(
        prog="specdec", description="Train speculative-decoding draft heads, and measure them."
    )
    parser.add_argument("--version", action="version", version=f"specdec {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    subparsers = {}
    for name in COMMANDS:
        module = import_module(f"specdec.commands.{name}")
        subparser = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        subparser.set_defaults(run=module.run, command=name)
        subparsers[name] = subparser
        if name not in commands_with_arguments:
            continue
        subparser.add_argument("-v", "--verbose", action="store_true", help="print the details too")
        module.add_arguments(subparser)
        if name not in COMMANDS_WITHOUT_PLUGIN_FLAG:
            subparser.add_argument(
                "--plugin",
                metavar="MODULE",
                action="append",
                default=[],
                help="import this module, which defines the head's kind; repeatable",
            )
    return parser, subparsers
