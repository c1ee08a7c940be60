"""Publish a head on the Hugging Face Hub, with a card of its recipe and measurements."""

from argparse import ArgumentParser, Namespace

from specdec.commands.export import add_head_arguments
from specdec.support import terminal

FORWARDED_ARGUMENTS = (
    "head",
    "repo",
    "out",
    "target",
    "draft_tokens",
    "allow_pickle",
    "base_model",
    "license",
    "data_credit",
)
"""The arguments that go to `push_head` unchanged, as keywords of the same names."""


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `specdec push`."""
    add_head_arguments(parser)
    add = parser.add_argument
    add("repo", metavar="REPO", help="OWNER/NAME; it is created if need be")
    add("--public", action="store_true", help="the default is a private repository")
    add("--dry-run", action="store_true", help="list what would be uploaded, and send nothing")
    add("--out", metavar="FOLDER", help="also write the uploaded files to this new folder")
    add(
        "--base-model", metavar="ID", help="the Hub id to name, for a target that is a local folder"
    )
    add("--license", metavar="ID", help="a Hub licence id (default: the target's)")
    add(
        "--data-credit", metavar="TEXT", help="a line on the card that credits the training prompts"
    )


def run(arguments: Namespace) -> None:
    """Push the head and print the repository's URL, or with `--dry-run` only list its files."""
    from specdec.publish.push import preview, push_head

    keywords = {name: getattr(arguments, name) for name in FORWARDED_ARGUMENTS}
    if not arguments.dry_run:
        terminal.show_lines([push_head(private=not arguments.public, **keywords)])
        return
    visibility = "public" if arguments.public else "private"
    lines = [f"Would push to the {visibility} repository {arguments.repo}, in one commit:"]
    lines += [f"  {name:<20} {size:>15,} bytes" for name, size in preview(**keywords).items()]
    terminal.show_lines(lines)
