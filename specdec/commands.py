"""What each command does. Imports sit in the functions, so that a command loads only what it needs."""

import logging
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from specdec import terminal
from specdec.errors import SpecdecError
from specdec.formats import Format

log = logging.getLogger(__name__)

PROMPTS_FORMAT = Format("specdec-prompts", 1)


def run_train(arguments: Namespace) -> None:
    from specdec.train.recipe_io import load_recipe, parse_overrides

    overrides = parse_overrides(arguments.overrides)
    load_recipe(arguments.recipe, overrides)  # A misspelt key should not wait for torch to load.
    from specdec.hardware import keep_freed_memory
    from specdec.train.pipeline import run_recipe

    keep_freed_memory()
    report = run_recipe(arguments.recipe, overrides, arguments.stage)
    if report is not None:
        terminal.show_report(report)


def run_generate(arguments: Namespace) -> None:
    from specdec.api import Setup, encode_conversation, make_settings

    settings = make_settings(**_decoding(arguments))
    setup = Setup.of(
        arguments.target, [arguments.drafter] if arguments.drafter else [], arguments.adapter, arguments.allow_pickle
    )
    chat = setup.chat(dict(arguments.chat_option))
    ids = encode_conversation(chat, arguments.prompt, setup.info.context)
    model = setup.model(chat, arguments.dtype, arguments.device, arguments.mode)
    for answer, pieces in model.stream_ids(ids, settings):
        terminal.show_pieces(pieces, last=answer.finish is not None)
    timing, count = model.decoder.timing, len(answer.token_ids)
    notes = [f"{count} tokens" + (", cut at the length limit" if answer.finish == "length" else "")]
    if answer.rounds and not timing.captured:
        notes.append(f"{(count - 1) / timing.decode_seconds:.1f} tokens/s")
    if setup.drafters:
        notes.append(f"accept length {model.completion(answer).accept_length:.2f}")
    log.info("%s.", "; ".join(notes))


def run_eval(arguments: Namespace) -> None:
    if arguments.save_outputs and not arguments.json:
        raise SpecdecError("--save-outputs adds to the JSON report. Give --json FILE too.")
    _require_writable(arguments.json)
    from specdec.api import evaluate

    report = evaluate(
        arguments.target,
        arguments.drafter,
        arguments.prompts or "builtin",
        adapter=arguments.adapter,
        allow_pickle=arguments.allow_pickle,
        chat_options=dict(arguments.chat_option),
        **{name: getattr(arguments, name) for name in ("limit", "repeats", "batch_size", "dtype", "device", "mode")},
        **_decoding(arguments),
    )
    if arguments.json:
        report.save(arguments.json, arguments.save_outputs)
    terminal.show_report(report)


def run_prompts(arguments: Namespace) -> None:
    from specdec.prompts.sources import read_prompts

    _require_writable(arguments.json)
    found = read_prompts(arguments.source, arguments.limit, unique=True)
    if arguments.json:
        fields = {
            "conversations": [prompt.messages for prompt in found.prompts],
            "options": [{"tools": prompt.tools} if prompt.tools else {} for prompt in found.prompts],
            "skipped": dict(found.skipped),
        }
        PROMPTS_FORMAT.write(Path(arguments.json).expanduser(), fields)
    terminal.show_prompts(found)


def run_check(arguments: Namespace) -> None:
    from specdec.api import Setup
    from specdec.decoder.loop import Decoder
    from specdec.report import describe_environment
    from specdec.target.check import compare_with_stock
    from specdec.target.load import load_target

    setup = Setup.of(
        arguments.target, [arguments.drafter] if arguments.drafter else [], arguments.adapter, arguments.allow_pickle
    )
    target = load_target(setup.info, arguments.dtype, arguments.device, arguments.mode)
    info = setup.info
    lines = [
        f"{info.name} ({info.config.model_type}) is supported: {info.layers} layers, context {info.context}.",
        terminal.environment_line(describe_environment(Decoder(target))),
        *(
            f"  {each.call} calls match the stock forward (error {each.error:.1e}, limit {each.tolerance:.1e})"
            for each in compare_with_stock(target)
        ),
    ]
    for source in setup.drafters:
        source.load(target)
        lines.append(f"The head {source.name} is whole and fits this target.")
    terminal.show_lines(lines)


def run_export(arguments: Namespace) -> None:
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


def _decoding(arguments: Namespace) -> dict[str, Any]:
    names = ("max_new_tokens", "draft_tokens", "temperature", "top_k", "top_p", "seed")
    return {name: getattr(arguments, name) for name in names}


def _require_writable(name: str | None) -> None:
    """Find out now, and not after the work, that its result cannot be saved."""
    if name is not None:
        path = Path(name).expanduser()
        if path.is_dir():
            raise SpecdecError(f"{name} is a folder. Give the name of a file to write.")
        path.parent.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=path.parent).close()
