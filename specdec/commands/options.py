"""Arguments that several commands share."""

import argparse
import json
import re
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from specdec.errors import SpecdecError, first_line

SOURCES = "a file (JSON, CSV, Parquet, text and more), a folder, a Hub data set as OWNER/NAME[:CONFIG][@SPLIT]"
DRAFTERS = "a head's folder or Hub id, mtp, ngram, suffix, model:ID, skip, sparse:N or synthetic:RATE; A+B mixes two"
OUR_OUTPUT = re.compile(rb'"format":\s*"specdec-(report|prompts)"|<title>Speculative decoding for ')
"""Near the start of a JSON report, a listing of prompts or a report's page."""


class Values(argparse.Action):
    """A list, written with spaces, commas or the flag again. `const` reads one value."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Namespace, words: Any, flag: Any = None) -> None:
        try:
            values = [self.const(value) for value in " ".join(words).replace(",", " ").split() or [""]]
        except ValueError as error:
            fault = f"'{' '.join(words)}' is not a list of {self.metavar}; see --help"
            raise argparse.ArgumentError(self, fault) from error
        setattr(namespace, self.dest, (getattr(namespace, self.dest) or []) + values)


def add_model(parser: argparse.ArgumentParser, **drafter: Any) -> None:
    add = parser.add_argument
    add("--target", metavar="T", help="a Hub id, a folder or a GGUF file (default: the head's own target)")
    add("--drafter", metavar="D", help=DRAFTERS, **drafter)
    add("--adapter", metavar="A", help="a LoRA for the target, as a folder or Hub id")
    add("--allow-pickle", action="store_true", help="load a head that has only a pytorch_model.bin")
    add("--dtype", default="auto", choices=["auto", "float32", "bfloat16", "float16"], help="auto: the fastest native")
    add("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps; cuda:0,cuda:1 spreads a large target")
    add("--mode", default="tuned", choices=["tuned", "eager"], help="eager is the plain reference path")


def add_decoding(parser: argparse.ArgumentParser, max_new_tokens: int, draft_tokens: str) -> None:
    add = parser.add_argument
    add("--max-new-tokens", metavar="N", type=int, help=f"default {max_new_tokens}")
    add("--temperature", metavar="X", type=float, help="0 is greedy (default: the generation config's, or else 0)")
    add("--top-p", metavar="X", type=float, help="default: the generation config's")
    add("--top-k", metavar="N", type=int, help="default: the generation config's")
    add("--min-p", metavar="X", type=float, help="leave out tokens below this share of the likeliest one's chance")
    add("--repetition-penalty", metavar="X", type=float, help="as in vLLM; 1 is none")
    add("--presence-penalty", metavar="X", type=float, help="from -2 to 2; 0 is none")
    add("--frequency-penalty", metavar="X", type=float, help="from -2 to 2; 0 is none")
    add("--stop", metavar="TEXT", action="append", help="end the answer before this string; repeatable")
    for flag, example in (
        ("--logit-bias", '{"42": -5}'),
        ("--response-format", '{"type": "json_object"}'),
        ("--tools", '[{"type": "function", ...}]'),
    ):
        add(flag, metavar="JSON|FILE", type=_json, help=f"as in OpenAI's chat API, such as {example}")
    add("--seed", metavar="N", type=int, help="default: a fresh one for generate, and 0 for eval")
    add(
        "--as-served",
        action=argparse.BooleanOptionalAction,
        help="by default, what a row or the generation config states applies; --as-served also samples plain prompts "
        "at the API's temperature of 1, and --no-as-served ignores both",
    )
    add(
        "--draft-device", metavar="D", help="run a draft model here while the target verifies: cuda:N, cpu or cpu:CORES"
    )
    add("--sparse-verify", metavar="N", type=int, help="verify against N tokens of the context; the text is not exact")
    add_drafting(parser, draft_tokens)


def add_drafting(parser: argparse.ArgumentParser, draft_tokens: str) -> None:
    """The options that a server fixes for all its requests."""
    add = parser.add_argument
    add(
        "--draft-tokens",
        metavar="N|auto",
        type=_draft_tokens,
        default=draft_tokens,
        help="the draft's length; auto chooses it for each round (default %(default)s)",
    )
    add(
        "--draft-rule",
        choices=["sample", "block", "best"],
        help="when sampling, drafts are drawn and verified one by one (a fixed chain's default) or as a block, "
        "or are the drafter's best; all are exact",
    )
    add("--draft-p-min", metavar="X", type=float, help="end a head's or a model's draft at a token less likely than X")
    add("--draft-n-min", metavar="N", type=int, help="drop such a draft if it then has fewer than N tokens")
    add("--tree-nodes", metavar="N", type=int, help="draft a tree of N tokens, as deep as --draft-tokens")
    add(
        "--chat-option",
        metavar="KEY=VALUE",
        type=_chat_option,
        action="append",
        default=[],
        help="for the chat template, such as enable_thinking=false (in eval, by default as the head was trained)",
    )


def _draft_tokens(text: str) -> int | str:
    if text != "auto" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"'{text}' is not a length; use a whole number or auto")
    return text if text == "auto" else int(text)


def _json(text: str) -> Any:
    try:
        return json.loads(text if text.lstrip().startswith(("{", "[")) else Path(text).expanduser().read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"{first_line(error)}; give JSON, or a file that holds it") from error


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
    """The options of a request that were given, or have a default on the command line."""
    from specdec.engine.options import OPTIONS

    return {name: value for name in OPTIONS if (value := getattr(arguments, name, None)) is not None}


def require_writable(name: str | None) -> None:
    """Refuse, before the work, an output file that cannot be written or that holds something else of the user's."""
    if name is None:
        return
    path = Path(name).expanduser()
    if path.exists() and not path.is_file():
        raise SpecdecError(f"{name} is a folder or a device. Give the name of a file to write.")
    if path.exists():
        with path.open("rb") as file:
            start = file.read(1024)
        if start and not OUR_OUTPUT.search(start):
            raise SpecdecError(f"{name} exists and is not a report of specdec's, so it is kept. Give another file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    TemporaryFile(dir=path.parent).close()
