"""Arguments that several commands share."""

import argparse
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from specdec.errors import SpecdecError

SOURCES = "a file (JSON, CSV, Parquet, text and more), a folder, a Hub data set as OWNER/NAME[:CONFIG][@SPLIT]"
DRAFTERS = "a head's folder or Hub id, mtp, ngram, suffix, model:ID, skip or synthetic:RATE; A+B mixes two"


def add_model(parser: argparse.ArgumentParser, **drafter: Any) -> None:
    add = parser.add_argument
    add("--target", metavar="T", help="a Hub id or a folder (default: the head's own target)")
    add("--drafter", metavar="D", help=DRAFTERS, **drafter)
    add("--adapter", metavar="A", help="a LoRA for the target, as a folder or Hub id")
    add("--allow-pickle", action="store_true", help="load a head that has only a pytorch_model.bin")
    add("--dtype", default="auto", choices=["auto", "float32", "bfloat16", "float16"], help="auto: the fastest native")
    add("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps; cuda:0,cuda:1 spreads a large target")
    add("--mode", default="tuned", choices=["tuned", "eager"], help="eager is the plain reference path")


def add_decoding(parser: argparse.ArgumentParser, max_new_tokens: int, draft_tokens: str) -> None:
    add = parser.add_argument
    add("--max-new-tokens", metavar="N", type=int, default=max_new_tokens, help="default %(default)s")
    add(
        "--draft-tokens",
        metavar="N|auto",
        type=_draft_tokens,
        default=draft_tokens,
        help="the draft's length; auto chooses it for each round (default %(default)s)",
    )
    add("--temperature", metavar="X", type=float, default=0.0, help="default 0, which is greedy")
    add("--top-p", metavar="X", type=float, help="default: none")
    add("--top-k", metavar="N", type=int, help="default: none")
    add(
        "--draft-rule",
        choices=["sample", "best"],
        help="when sampling, a draft token is drawn (a fixed chain's default) or is the drafter's best; both are exact",
    )
    add("--tree-nodes", metavar="N", type=int, help="draft a tree of N tokens, as deep as --draft-tokens")
    add("--seed", metavar="N", type=int, default=0, help="default 0")
    add(
        "--chat-option",
        metavar="KEY=VALUE",
        type=_chat_option,
        action="append",
        default=[],
        help="for the chat template, such as enable_thinking=false (default: as the head was trained)",
    )


def _draft_tokens(text: str) -> int | None:
    if text != "auto" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"'{text}' is not a length; use a whole number or auto")
    return None if text == "auto" else int(text)


def _chat_option(text: str) -> tuple[str, Any]:
    from specdec.support.yaml_text import parse_yaml

    key, joined, value = text.partition("=")
    if not key or not joined:
        raise argparse.ArgumentTypeError(f"'{text}' has no value; write KEY=VALUE")
    try:
        parsed = parse_yaml(value, key, typed=lambda keys: True)
    except SpecdecError:
        parsed = value
    return key, parsed if isinstance(parsed, bool | int | float) else value


def decoding(arguments: Namespace) -> dict[str, Any]:
    names = ("max_new_tokens", "draft_tokens", "temperature", "top_k", "top_p", "seed", "draft_rule", "tree_nodes")
    return {name: getattr(arguments, name) for name in names}


def require_writable(name: str | None) -> None:
    """Find out now, and not after the work, that its result cannot be saved."""
    if name is not None:
        path = Path(name).expanduser()
        if path.is_dir():
            raise SpecdecError(f"{name} is a folder. Give the name of a file to write.")
        path.parent.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=path.parent).close()
