"""Test that a target is computed exactly, and that a head fits it."""

import logging
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from specdec.commands.options import add_model
from specdec.errors import SpecdecError
from specdec.support import terminal

if TYPE_CHECKING:
    from specdec.target.image_check import ImageReference
    from specdec.target.info import TargetInfo

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)


def run(arguments: Namespace) -> None:
    from specdec.api import Setup
    from specdec.engine.engine import Engine
    from specdec.prompts.served import OptionResolver
    from specdec.report.model import describe_environment
    from specdec.report.text import environment_line
    from specdec.target.check import compare_with_hf
    from specdec.target.image_check import compare_image
    from specdec.target.load import load_target

    setup = Setup.of(
        arguments.target, [arguments.drafter] if arguments.drafter else [], arguments.adapter, arguments.allow_pickle
    )
    OptionResolver(setup.info, {}).warn_of_config()
    info, pictured = setup.info, _image_reference(setup.info, arguments)
    target = load_target(info, arguments.dtype, arguments.device, arguments.mode)
    checks = compare_with_hf(target) + ([compare_image(target, pictured)] if pictured else [])
    if not checks[-1].passed:
        raise info.refusal(f"our logits after an image differ from the stock model's by {checks[-1].error:.2g}")
    lines = [
        f"{info.name} ({info.config.model_type}) is supported: {info.layers} layers, context {info.context}.",
        environment_line(describe_environment(Engine(target))),
        *(
            f"  {each.subject} match the stock forward (error {each.error:.1e}, limit {each.tolerance:.1e})"
            for each in checks
        ),
    ]
    for source in setup.drafters:
        source.build(target)
        lines.append(f"The drafter {source.name} is whole and fits this target.")
    terminal.show_lines(lines)


def _image_reference(info: "TargetInfo", arguments: Namespace) -> "ImageReference | None":
    from specdec.support.hardware import pick_device, pick_dtype
    from specdec.target.image_check import record_image_reference

    if not info.sees_images:
        return None
    if info.adapter or "," in arguments.device:
        log.warning("Images are not checked with an adapter, or on several GPUs.")
        return None
    device = pick_device(arguments.device)
    try:
        return record_image_reference(info, pick_dtype(arguments.dtype, device), device)
    except SpecdecError as error:
        log.warning("Only text will work. %s", error)
        return None
