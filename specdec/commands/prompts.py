"""Show how a prompt source is read. Loads no weights."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from specdec import terminal
from specdec.commands.options import SOURCES, require_writable
from specdec.formats import Format

if TYPE_CHECKING:
    from specdec.prompts.sources import PromptSet

PROMPTS_FORMAT = Format("specdec-prompts", 1)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="P", help=f"{SOURCES}, or builtin")
    parser.add_argument("--limit", metavar="N", type=int, help="read only this many prompts")
    parser.add_argument("--json", metavar="FILE", help="write the conversations here")


def run(arguments: Namespace) -> None:
    from specdec.prompts.sources import read_prompts

    require_writable(arguments.json)
    found = read_prompts(arguments.source, arguments.limit, unique=True)
    if arguments.json:
        fields = {
            "conversations": [prompt.messages for prompt in found.prompts],
            "options": [{"tools": prompt.tools} if prompt.tools else {} for prompt in found.prompts],
            "skipped": dict(found.skipped),
        }
        PROMPTS_FORMAT.write(Path(arguments.json).expanduser(), fields)
    _show(found)


def _show(found: "PromptSet") -> None:
    example = [f"  {message['role']}: {message['content']}" for message in found.prompts[0].messages]
    terminal.show_lines(
        [f"{found.name}: {len(found.prompts)} prompts; skipped: {found.skipped_text()}.", "The first:", *example]
    )
