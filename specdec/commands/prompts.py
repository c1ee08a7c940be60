"""Show how a prompt source is read. Loads no weights."""

import logging
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specdec.commands.options import SOURCES_HELP, require_writable
from specdec.errors import SpecdecError
from specdec.prompts.reading import FORMATS, Reading
from specdec.support import terminal
from specdec.support.terminal import format_count

if TYPE_CHECKING:
    from specdec.prompts.chat import Chat
    from specdec.prompts.rows import Prompt
    from specdec.prompts.sources import PromptStream

MAX_SHOWN_CHARACTERS = 2000
"""Each message of the example prompt is cut to this length."""


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `specdec prompts`."""
    add = parser.add_argument
    add("sources", metavar="P", nargs="+", help=f"{SOURCES_HELP}, or builtin")
    add("--limit", metavar="N", type=int, help="read only this many prompts")
    add("--json", metavar="FILE", help="write the conversations here")
    add(
        "--target",
        metavar="T",
        help="also render them with this model's chat template, and count what it rejects",
    )
    add(
        "--weights",
        metavar="W",
        type=float,
        nargs="+",
        default=[],
        help="mix the sources in these proportions",
    )
    add(
        "--keep-answers",
        action="store_true",
        help="take each row's own completion, and skip rows without a finished one",
    )
    add(
        "--server-model",
        metavar="NAME",
        help="keep only the completions that the log attributes to this model",
    )
    add_reading_flags(parser)


def add_reading_flags(parser: ArgumentParser) -> None:
    """Add the flags that say how prompt files are read. `reading_options` collects them."""
    add = parser.add_argument_group("reading prompts").add_argument
    add(
        "--column",
        metavar="NAME",
        action="append",
        default=[],
        help="the prompt's column, its number, or a.b for b in a",
    )
    add("--format", choices=FORMATS, help="the files' format (default: by each one's extension)")
    add(
        "--encoding",
        metavar="NAME",
        help="the text encoding, such as cp1252 (default: UTF-8, UTF-16 or UTF-32)",
    )
    add(
        "--no-quoting",
        dest="quoting",
        action="store_false",
        help="a table's quotation marks are text",
    )
    add(
        "--raw",
        action=BooleanOptionalAction,
        help="the text already holds the chat template's markers",
    )
    add(
        "--every-turn",
        action="store_true",
        help="a prompt for each assistant turn of a logged conversation",
    )
    add(
        "--image-folder",
        metavar="FOLDER",
        help="rows may name image files in here too, not only beside their file",
    )
    add("--remote-images", action="store_true", help="fetch the images that rows name by a URL")


def reading_options(arguments: Namespace) -> Reading:
    """Build a `Reading` from whichever of its fields the command has flags for."""
    values: dict[str, Any] = {}
    for field in fields(Reading):
        if field.name in arguments:
            value = getattr(arguments, field.name)
            values[field.name] = tuple(value) if isinstance(value, list) else value
    return Reading(**values)


@dataclass
class _PromptCounts:
    """Running totals over the prompts that have been read."""

    prompts: int = 0
    with_images: int = 0
    with_completion: int = 0
    later_turns: int = 0

    def add(self, prompt: "Prompt") -> None:
        """Count one more prompt."""
        self.prompts += 1
        self.with_images += bool(prompt.images)
        self.with_completion += bool(prompt.answer)
        self.later_turns += len(prompt.follow_ups)


def run(arguments: Namespace) -> None:
    """Read the sources, print what was found and skipped with an example, and write `--json`."""
    from specdec.prompts.listing import listing
    from specdec.prompts.sources import PromptStream

    require_writable(arguments.json)
    json_path = Path(arguments.json).expanduser() if arguments.json else None
    source_paths = (Path(source).expanduser().resolve() for source in arguments.sources)
    if json_path and json_path.resolve() in source_paths:
        raise SpecdecError(f"--json would write over the source {json_path}. Give another file.")
    reading = reading_options(arguments)
    stream = PromptStream(arguments.sources, arguments.limit, unique=True, reading=reading)
    prompts: Iterator[Prompt] = iter(stream)
    chat = None
    if arguments.target:
        from specdec.prompts.chat import Chat
        from specdec.target.describe import inspect_target

        info = inspect_target(arguments.target)
        chat = Chat(info)
        rendered = chat.stream(stream, info.max_model_len - 1, "Give prompts that fit its context.")
        prompts = (encoded.prompt for encoded in rendered)

    counts = _PromptCounts()
    example: list[str] = []
    with listing(json_path, stream) as write, terminal.suppress_logs(logging.WARNING):
        for prompt in prompts:
            write(prompt)
            counts.add(prompt)
            if counts.prompts == 1:
                example = _example_lines(prompt, chat)
        if not counts.prompts:
            raise SpecdecError(
                f"{stream.name} has no usable prompt; skipped: {stream.skipped_text()}. "
                f"{stream.remedy()}"
            )
    summary = _summary_lines(stream, counts, arguments.keep_answers)
    terminal.show_lines([*summary, "The first:", *example])


def _example_lines(prompt: "Prompt", chat: "Chat | None") -> list[str]:
    """Format a prompt for display, shortened: rendered by `chat`, or else a message to a line."""
    if chat:
        lines = [chat.text(prompt)]
    else:
        lines = [f"  {message['role']}: {message['content']}" for message in prompt.messages]
    return [
        line if len(line) <= MAX_SHOWN_CHARACTERS else f"{line[:MAX_SHOWN_CHARACTERS]} ..."
        for line in lines
    ]


def _summary_lines(stream: "PromptStream", counts: _PromptCounts, keep_answers: bool) -> list[str]:
    """Describe a stream that has been read: its prompts, its skipped rows and its file formats."""
    lines = [
        f"{stream.name}: {format_count(counts.prompts, 'prompt')}; "
        f"skipped: {stream.skipped_text()}."
    ]
    for reason, place in stream.first_skipped.items():
        lines.append(f"  The first skipped as '{reason}': {place}.")
    lines.append(f"Read as {'; '.join(stream.formats)}.")
    if counts.with_images:
        lines.append(f"{counts.with_images} have images.")
    if counts.later_turns:
        lines.append(
            f"They have {counts.later_turns} later turns, which `eval` sends after the target's "
            "own completions."
        )
    if counts.with_completion:
        outcome = "which is kept" if keep_answers else "to be regenerated"
        lines.append(f"{counts.with_completion} have a completion, {outcome}.")
    return lines
