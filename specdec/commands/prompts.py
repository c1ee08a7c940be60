"""Show how a prompt source is read. Loads no weights."""

import logging
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from specdec.commands.options import SOURCES, require_writable
from specdec.errors import SpecdecError
from specdec.prompts.reading import FORMATS, Reading
from specdec.support import terminal
from specdec.support.terminal import counted

if TYPE_CHECKING:
    from specdec.prompts.rows import Prompt

SHOWN_CHARACTERS = 2000


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", metavar="P", nargs="+", help=f"{SOURCES}, or builtin")
    add("--limit", metavar="N", type=int, help="read only this many prompts")
    add("--json", metavar="FILE", help="write the conversations here")
    add("--target", metavar="T", help="also render them with this model's chat template, and count what it refuses")
    add("--weights", metavar="W", type=float, nargs="+", default=[], help="mix the sources in these proportions")
    add("--keep-answers", action="store_true", help="take each row's own answer, and skip rows without a finished one")
    add("--server-model", metavar="NAME", help="keep only the answers that the log gives to this model")
    add_reading(parser)


def add_reading(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("reading prompts").add_argument
    add(
        "--column",
        metavar="NAME",
        action="append",
        default=[],
        help="the prompt's column, its number, or a.b for b in a",
    )
    add("--format", choices=FORMATS, help="default: by each file's extension")
    add("--encoding", metavar="NAME", help="such as cp1252 (default: UTF-8, UTF-16 or UTF-32)")
    add("--no-quoting", dest="quoting", action="store_false", help="a table's quotation marks are text")
    add("--raw", action=BooleanOptionalAction, help="the text already holds the chat template's markers")
    add("--every-turn", action="store_true", help="a prompt for each assistant turn of a logged conversation")
    add("--image-folder", metavar="FOLDER", help="rows may name image files in here too, not only beside their file")
    add("--remote-images", action="store_true", help="fetch the images that rows name by a URL")


def reading(arguments: Namespace) -> Reading:
    given = {each.name: getattr(arguments, each.name) for each in fields(Reading) if each.name in arguments}
    given |= {name: tuple(value) for name, value in given.items() if isinstance(value, list)}
    return Reading(**given)


def run(arguments: Namespace) -> None:
    from specdec.prompts.listing import listing
    from specdec.prompts.sources import PromptStream

    require_writable(arguments.json)
    path = Path(arguments.json).expanduser() if arguments.json else None
    if path and any(path.resolve() == Path(source).expanduser().resolve() for source in arguments.sources):
        raise SpecdecError(f"--json would write over the source {path}. Give another file.")
    stream = PromptStream(arguments.sources, arguments.limit, unique=True, reading=reading(arguments))
    prompts: Iterator[Prompt] = iter(stream)
    chat = None
    if arguments.target:
        from specdec.prompts.chat import Chat
        from specdec.target.info import inspect_target

        info = inspect_target(arguments.target)
        chat = Chat(info)
        prompts = (each.prompt for each in chat.stream(stream, info.context - 1, "Give prompts that fit its context."))
    example: list[str] = []
    count = later = answered = seen = 0
    with listing(path, stream) as write, terminal.quietly(logging.WARNING):
        for prompt in prompts:
            write(prompt)
            count, later, answered = count + 1, later + len(prompt.follow_ups), answered + bool(prompt.answer)
            seen += bool(prompt.images)
            if count == 1:
                turns = [f"  {message['role']}: {message['content']}" for message in prompt.messages]
                example = [chat.text(prompt)] if chat else turns
        if not count:
            raise SpecdecError(
                f"{stream.name} has no usable prompt; skipped: {stream.skipped_text()}. {stream.remedy()}"
            )
    lines = [f"{stream.name}: {counted(count, 'prompt')}; skipped: {stream.skipped_text()}."]
    lines += [f"  The first skipped as '{reason}': {place}." for reason, place in stream.first_skipped.items()]
    lines += [f"Read as {'; '.join(stream.formats)}."]
    if seen:
        lines += [f"{seen} have images."]
    if later:
        lines += [f"They have {later} later turns, which `eval` asks after the target's own answers."]
    if answered:
        lines += [
            f"{answered} have an answer, " + ("which is kept." if arguments.keep_answers else "to be regenerated.")
        ]
    shown = [line if len(line) <= SHOWN_CHARACTERS else f"{line[:SHOWN_CHARACTERS]} ..." for line in example]
    terminal.show_lines([*lines, "The first:", *shown])
