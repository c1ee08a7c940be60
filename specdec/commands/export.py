"""Write a fine-tuned native MTP head back into a copy of its target."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from specdec import terminal
from specdec.errors import SpecdecError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("head", metavar="HEAD", help="the head's folder or Hub id")
    parser.add_argument("out", metavar="OUT", help="a new folder")
    parser.add_argument("--format", required=True, choices=["native"], help="the target's own checkpoint")
    parser.add_argument("--target", metavar="T", help="the checkpoint to copy (default: the head's own target)")


def run(arguments: Namespace) -> None:
    from specdec.heads.io import find_head
    from specdec.heads.native import write_back
    from specdec.target.info import inspect_target

    head = find_head(arguments.head)
    origin = head.config.specdec
    if origin.native is None:
        raise SpecdecError(
            f"{arguments.head} was not trained from a target's own MTP weights, so it has no place in a checkpoint. "
            "Its folder is already in the layout that engines read."
        )
    info = inspect_target(arguments.target or str(origin.target))
    write_back(info, origin.native, head.fitted(info).read(), Path(arguments.out).expanduser())
    terminal.show_lines([f"{arguments.out} is {info.name} with the MTP weights of {arguments.head}."])
