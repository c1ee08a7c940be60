"""Test that a target is computed exactly, and that a head fits it."""

from argparse import ArgumentParser, Namespace

from specdec.commands.options import add_model
from specdec.support import terminal


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)


def run(arguments: Namespace) -> None:
    from specdec.api import Setup
    from specdec.engine.engine import Engine
    from specdec.report.model import describe_environment
    from specdec.report.text import environment_line
    from specdec.target.check import compare_with_hf
    from specdec.target.load import load_target
    from specdec.target.serving_files import warn_of_generation_settings

    setup = Setup.of(
        arguments.target, [arguments.drafter] if arguments.drafter else [], arguments.adapter, arguments.allow_pickle
    )
    warn_of_generation_settings(setup.info)
    target = load_target(setup.info, arguments.dtype, arguments.device, arguments.mode)
    info = setup.info
    lines = [
        f"{info.name} ({info.config.model_type}) is supported: {info.layers} layers, context {info.context}.",
        environment_line(describe_environment(Engine(target))),
        *(
            f"  {each.subject} match the stock forward (error {each.error:.1e}, limit {each.tolerance:.1e})"
            for each in compare_with_hf(target)
        ),
    ]
    for source in setup.drafters:
        source.build(target)
        lines.append(f"The drafter {source.name} is whole and fits this target.")
    terminal.show_lines(lines)
