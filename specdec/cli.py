"""The command line's arguments. Nothing heavy is imported here, so `--help` answers at once."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from specdec import __version__
from specdec.errors import SpecdecError

USER_ERROR, INTERRUPTED, PIPE_CLOSED = 2, 130, 141
SOURCES = "a JSONL file, a folder of them, a Hub data set as OWNER/NAME[:CONFIG][@SPLIT]"


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    argv, overrides = _split_overrides(list(sys.argv[1:] if argv is None else argv))
    arguments = parser.parse_args(argv)
    arguments.overrides = overrides
    from specdec import commands, terminal

    try:
        with terminal.progress_messages():
            getattr(commands, f"run_{arguments.command}")(arguments)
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
    return 0


def _split_overrides(argv: list[str]) -> tuple[list[str], list[str]]:
    """Take `train`'s recipe keys out, with their values, so that they may stand before or after the recipe."""
    if argv[:1] != ["train"]:
        return argv, []
    own: list[str] = []
    overrides: list[str] = []
    takes_value = False
    for word in argv:
        is_key = word.startswith("--") and word.partition("=")[0] not in ("--stage", "--help")
        (overrides if is_key or takes_value else own).append(word)
        takes_value = is_key and "=" not in word
    return own, overrides


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="specdec", description="Train speculative-decoding draft heads, and measure them.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"specdec {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, **more: Any) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False, **more)

    train = command(
        "train",
        "Write answers, train a head and measure it. A rerun resumes.",
        epilog="Override any recipe key as --section.key VALUE, such as --train.max_minutes 30 or --output runs/a.",
    )
    train.add_argument("recipe", metavar="RECIPE", help="a YAML file, or a packaged recipe such as quickstart")
    train.add_argument("--stage", choices=["sample", "collect", "fit", "eval"], help="run this stage alone")

    generate = command("generate", "Stream an answer, coloured by who proposed each token.")
    generate.add_argument("prompt", metavar="PROMPT", help="the user's message")
    _add_model(generate)
    _add_decoding(generate, max_new_tokens=256, draft_tokens="auto")

    evaluate = command("eval", "Measure accept length and speedup against plain decoding.")
    _add_model(evaluate, action="append", required=True)
    evaluate.add_argument(
        "--prompts", metavar="P", nargs="+", action="extend", help=f"{SOURCES}, self, or builtin (the default)"
    )
    _add_decoding(evaluate, max_new_tokens=128, draft_tokens="4")
    evaluate.add_argument("--limit", metavar="N", type=int, help="prompts of each source (default: all)")
    evaluate.add_argument("--batch-size", metavar="N", type=int, default=1, help="prompts decoded together (default 1)")
    evaluate.add_argument("--repeats", metavar="N", type=int, default=1, help="timings of each prompt (default 1)")
    evaluate.add_argument("--json", metavar="FILE", help="write the report here")
    evaluate.add_argument("--save-outputs", action="store_true", help="put every answer's token ids in that report")

    prompts = command("prompts", "Show how a prompt source is read. Loads no weights.")
    prompts.add_argument("source", metavar="P", help=f"{SOURCES}, or builtin")
    prompts.add_argument("--limit", metavar="N", type=int, help="read only this many prompts")
    prompts.add_argument("--json", metavar="FILE", help="write the conversations here")

    _add_model(command("check", "Test that a target is computed exactly, and that a head fits it."))

    export = command("export", "Write a fine-tuned native MTP head back into a copy of its target.")
    export.add_argument("head", metavar="HEAD", help="the head's folder or Hub id")
    export.add_argument("out", metavar="OUT", help="a new folder")
    export.add_argument("--format", required=True, choices=["native"], help="the target's own checkpoint")
    export.add_argument("--target", metavar="T", help="the checkpoint to copy (default: the head's own target)")
    return parser


def _add_model(parser: argparse.ArgumentParser, **drafter: Any) -> None:
    add = parser.add_argument
    add("--target", metavar="T", help="a Hub id or a folder (default: the head's own target)")
    add("--drafter", metavar="D", help="a head's folder or Hub id, or mtp for the target's own MTP weights", **drafter)
    add("--adapter", metavar="A", help="a LoRA for the target, as a folder or Hub id")
    add("--allow-pickle", action="store_true", help="load a head that has only a pytorch_model.bin")
    add("--dtype", default="auto", choices=["auto", "float32", "bfloat16", "float16"], help="auto: the fastest native")
    add("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps")
    add("--mode", default="tuned", choices=["tuned", "eager"], help="eager is the plain reference path")


def _add_decoding(parser: argparse.ArgumentParser, max_new_tokens: int, draft_tokens: str) -> None:
    add = parser.add_argument
    add("--max-new-tokens", metavar="N", type=int, default=max_new_tokens, help="default %(default)s")
    add(
        "--draft-tokens",
        metavar="N|auto",
        type=_draft_tokens,
        default=draft_tokens,
        help="the draft's length; auto is the depth that the head was trained to (default %(default)s)",
    )
    add("--temperature", metavar="X", type=float, default=0.0, help="default 0, which is greedy")
    add("--top-p", metavar="X", type=float, help="default: none")
    add("--top-k", metavar="N", type=int, help="default: none")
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
    import yaml

    key, joined, value = text.partition("=")
    if not key or not joined:
        raise argparse.ArgumentTypeError(f"'{text}' has no value; write KEY=VALUE")
    try:
        parsed = yaml.safe_load(value)
    except yaml.YAMLError:
        parsed = value
    return key, parsed if isinstance(parsed, bool | int | float) else value
