"""The flags that several commands share. Those of a request derive from `SamplingParams`."""

import argparse
import json
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Any

from specdec.drafters.names import require_plausible_drafter
from specdec.errors import SpecdecError, first_line
from specdec.support.terminal import did_you_mean

if TYPE_CHECKING:
    from specdec.sampling_params import OptionSpec

SOURCES_HELP = (
    "a file (JSON, CSV, Parquet, text and more), a folder, "
    "a Hub data set as OWNER/NAME[:CONFIG][@SPLIT]"
)
DRAFTER_HELP = (
    "a head's folder or Hub id, mtp, ngram, suffix, model:ID, skip, sparse:N or synthetic:RATE; "
    "A+B mixes two"
)
ENGINE_NAMES = ("vllm", "sglang", "trtllm", "gguf", "ollama", "lmstudio", "transformers")
"""The keys of the serving engines, known here so that a misspelt one is refused at once."""
SPECDEC_OUTPUT_MARKER = re.compile(
    rb'"format":\s*"specdec-(report|prompts)"|<title>Speculative decoding for '
)
"""Matches near the start of a JSON report, a listing of prompts or an HTML report."""


class ListAction(argparse.Action):
    """Collects a list whose values are separated by spaces or commas, or that repeats the flag.

    `const` is the function that parses one value.
    """

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, words: Any, flag: Any = None
    ) -> None:
        text = " ".join(words)
        items = text.replace(",", " ").split() or [""]
        try:
            values = [self.const(item) for item in items]
        except ValueError as error:
            message = f"'{text}' is not a list of {self.metavar}; see --help"
            raise argparse.ArgumentError(self, message) from error
        earlier_values = getattr(namespace, self.dest) or []
        setattr(namespace, self.dest, earlier_values + values)


def add_model_flags(parser: ArgumentParser, **drafter_keywords: Any) -> None:
    """Add the flags that say which target and drafter to load, and how.

    `drafter_keywords` go to `add_argument` for `--drafter`.
    """
    add = parser.add_argument
    add(
        "--target",
        metavar="T",
        help="a Hub id, a folder or a GGUF file (default: the head's own target)",
    )
    add("--drafter", metavar="D", help=DRAFTER_HELP, **drafter_keywords)
    add("--adapter", metavar="A", help="a LoRA for the target, as a folder or Hub id")
    add("--allow-pickle", action="store_true", help="load a head that has only a pytorch_model.bin")
    add(
        "--dtype",
        default="auto",
        choices=["auto", "float32", "bfloat16", "float16"],
        help="auto is the fastest type that the hardware supports natively",
    )
    add(
        "--device",
        default="auto",
        help="auto, cpu, cuda, cuda:N or mps; cuda:0,cuda:1 splits a large target across GPUs",
    )
    add(
        "--mode",
        default="tuned",
        choices=["tuned", "eager"],
        help="eager is the plain reference path",
    )


def add_decoding_flags(parser: ArgumentParser, max_new_tokens: int, draft_tokens: str) -> None:
    """Add a flag for every option of a request, and the flags that change how it is decoded.

    `max_new_tokens` is only shown as the default in the help. `draft_tokens` is the flag's default.
    """
    from specdec.sampling_params import OPTION_SPECS, OUTPUT_OPTIONS

    shown_defaults = {
        "max_new_tokens": str(max_new_tokens),
        "temperature": "the generation config's, or else 0",
        "seed": "a fresh one for generate, and 0 for eval",
    }
    for name in (*OUTPUT_OPTIONS, "seed"):
        if OPTION_SPECS[name].flag:
            _add_option_flag(parser, OPTION_SPECS[name], shown_defaults.get(name))
    add = parser.add_argument
    add(
        "--tools",
        metavar="JSON|FILE",
        type=_parse_json_or_file,
        help='as in OpenAI\'s chat API, such as [{"type": "function", ...}]',
    )
    add(
        "--as-served",
        action=argparse.BooleanOptionalAction,
        help="by default, what a row or the generation config states applies; --as-served also "
        "samples plain prompts at the API's temperature of 1, and --no-as-served ignores both",
    )
    add(
        "--draft-device",
        metavar="D",
        help="run a draft model here while the target verifies: cuda:N, cpu or cpu:CORES",
    )
    add(
        "--sparse-verify",
        metavar="N",
        type=int,
        help="verify against N tokens of the context; the text is not exact",
    )
    add_drafting_flags(parser, draft_tokens)


def add_drafting_flags(parser: ArgumentParser, draft_tokens: str) -> None:
    """Add the drafting flags and `--chat-option`, which a server fixes for all its requests.

    `draft_tokens` is the default of `--draft-tokens`.
    """
    from specdec.sampling_params import OPTION_SPECS, option_names

    for name in option_names("drafting"):
        default = draft_tokens if name == "draft_tokens" else None
        _add_option_flag(parser, OPTION_SPECS[name], shown_default=default, default=default)
    parser.add_argument(
        "--chat-option",
        metavar="KEY=VALUE",
        type=_parse_chat_option,
        action="append",
        default=[],
        help="for the chat template, such as enable_thinking=false "
        "(in eval, by default as the head was trained)",
    )


def _add_option_flag(
    parser: ArgumentParser,
    spec: "OptionSpec",
    shown_default: str | None,
    default: str | None = None,
) -> None:
    """Add the flag for one field of `SamplingParams`. `shown_default` only goes into its help."""
    help_text = spec.flag_help
    keywords: dict[str, Any]
    if spec.number_type is not None:
        keywords = {"type": spec.number_type, "metavar": "N" if spec.number_type is int else "X"}
    elif spec.choices:
        keywords = {"choices": spec.choices}
    elif spec.metavar == "TEXT":
        keywords = {"action": "append", "metavar": spec.metavar}
        help_text += "; repeatable"
    elif spec.metavar == "N|auto":
        keywords = {"type": _parse_draft_tokens, "metavar": spec.metavar}
    else:
        keywords = {"type": _parse_json_or_file, "metavar": spec.metavar}
        help_text += f". {spec.remedy.removesuffix('.')}"
    if shown_default is None and spec.in_generation_config:
        shown_default = "the generation config's"
    if shown_default is not None:
        help_text += f" (default: {shown_default})"
    parser.add_argument(
        f"--{spec.dashed_name}", default=default, help=help_text.replace("%", "%%"), **keywords
    )


def _parse_draft_tokens(text: str) -> int | str:
    """Parse a draft length: a whole number, or the word `auto`, which is returned as it is."""
    if text == "auto":
        return text
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"'{text}' is not a length; use a whole number or auto")
    return int(text)


def engine_name_type(*other_names: str) -> Callable[[str], str]:
    """Return an argparse type that refuses a near miss of an engine's name, or of `other_names`.

    It passes all else to the full check, which has to wait for torch.
    """

    def check(text: str) -> str:
        if message := misspelt_engine_message(text, *other_names):
            raise argparse.ArgumentTypeError(message)
        return text

    return check


def misspelt_engine_message(text: str, *other_names: str) -> str | None:
    """Return an error message if `text` is a near miss of an engine's name or of `other_names`."""
    names = [*ENGINE_NAMES, *other_names]
    name = re.sub("[ _-]", "", text.partition("==")[0].lower())
    guesses = get_close_matches(name, names, n=1, cutoff=0.75)
    if guesses and name not in names:
        return f"There is no engine '{text}'.{did_you_mean(guesses)}"
    return None


def _parse_json_or_file(text: str) -> Any:
    """Parse `text` as JSON if it starts with a bracket or brace, or else read that JSON file."""
    try:
        if text.lstrip().startswith(("{", "[")):
            return json.loads(text)
        return json.loads(Path(text).expanduser().read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        message = f"{first_line(error)}; give JSON, or a file that holds it"
        raise argparse.ArgumentTypeError(message) from error


def _parse_chat_option(text: str) -> tuple[str, Any]:
    """Split `KEY=VALUE`. A YAML boolean or number is parsed, and any other value stays text."""
    from specdec.support.yaml_text import parse_yaml

    key, equals_sign, value = text.partition("=")
    if not key or not equals_sign:
        raise argparse.ArgumentTypeError(f"'{text}' has no value; write KEY=VALUE")
    try:
        parsed = parse_yaml(value, key, typed=lambda keys: True)
    except SpecdecError:
        return key, value
    return key, parsed if isinstance(parsed, bool | int | float) else value


def request_options(arguments: Namespace) -> dict[str, Any]:
    """Return the `SamplingParams` options that the flags set, including those with a default."""
    from specdec.sampling_params import KEYWORD_OPTIONS

    values = {name: getattr(arguments, name, None) for name in KEYWORD_OPTIONS}
    return {name: value for name, value in values.items() if value is not None}


def require_plausible_drafters(arguments: Namespace) -> None:
    """Raise if the command has a `--drafter` that is plainly mistyped."""
    given = getattr(arguments, "drafter", None) or []
    for name in given if isinstance(given, list) else [given]:
        require_plausible_drafter(name)


def drafter_names(arguments: Namespace) -> list[str]:
    """Return the one `--drafter` as a list, which is empty if the flag was not given."""
    return [arguments.drafter] if arguments.drafter else []


def require_writable(name: str | None) -> None:
    """Check, before the work begins, that the output file `name` can be written. None passes.

    Creates its folder. Raises a `SpecdecError` if it is no regular file, or holds anything but an
    earlier output of specdec's, and an `OSError` if the folder cannot be written.
    """
    if name is None:
        return
    path = Path(name).expanduser()
    if path.exists():
        if not path.is_file():
            raise SpecdecError(f"{name} is a folder or a device. Give the name of a file to write.")
        with path.open("rb") as file:
            start = file.read(1024)
        if start and not SPECDEC_OUTPUT_MARKER.search(start):
            raise SpecdecError(
                f"{name} exists and is not a report of specdec's, so it is kept. Give another file."
            )
    path.parent.mkdir(parents=True, exist_ok=True)
    TemporaryFile(dir=path.parent).close()
