"""Measure accept length and speedup against plain decoding, and say what to serve."""

import math
from argparse import Action, ArgumentError, ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from specdec.commands import eval_server
from specdec.commands.options import SOURCES, add_decoding, add_model, decoding, require_writable
from specdec.commands.prompts import add_reading, reading
from specdec.errors import SpecdecError
from specdec.support import terminal

MINIMUM_MISSED = 1


class _Values(Action):
    """A list, written with spaces, commas or the flag again. `const` reads one value."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, words: Any, flag: str | None = None) -> None:
        earlier = getattr(namespace, self.dest)
        try:
            values = [self.const(value) for value in " ".join(words).replace(",", " ").split() or [""]]
        except ValueError as error:
            raise ArgumentError(self, f"'{' '.join(words)}' is not a list of {self.metavar}; see --help") from error
        setattr(namespace, self.dest, values if earlier is self.default else earlier + values)


def _length(text: str) -> int | None:
    return None if text == "auto" else int(text)


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser, action="append")
    add = parser.add_argument
    add("--prompts", metavar="P", nargs="+", action="extend", help=f"{SOURCES}, self, or builtin (the default)")
    add_decoding(parser, max_new_tokens=128, draft_tokens="4")
    add("--limit", metavar="N", type=int, help="prompts of each source (default: all)")
    add("--repeats", metavar="N", type=int, default=1, help="timings of each prompt (default 1)")
    sweep = parser.add_argument_group("sweeps", "Every combination is measured.", conflict_handler="resolve")
    for flag, metavar, read, default, meaning in (
        ("--batch-size", "N", int, 1, "prompts decoded together"),
        ("--draft-tokens", "N|auto", _length, 4, "the draft's length; auto chooses it for each round"),
        ("--temperature", "X", float, 0.0, "0 is greedy"),
    ):
        meaning += f" (default {default:g})"
        sweep.add_argument(
            flag, metavar=metavar, nargs="+", action=_Values, const=read, default=[default], help=meaning
        )
    sweep.add_argument("--oracle", action="store_true", help="bound the gain of the best drafter and length each round")
    add = parser.add_argument_group("the report").add_argument
    engines = "the verdict is for vllm, sglang, trtllm, llama.cpp or specdec (default: any of the first four)"
    add("--engine", metavar="E", nargs="+", action="extend", default=[], help=engines)
    add("--json", metavar="FILE", help="write the report here")
    add("--save-outputs", action="store_true", help="put every answer's token ids in that report")
    add("--html", metavar="FILE", help="write it as one self-contained page")
    add("--samples", metavar="N", type=int, default=3, help="prompts and answers shown on that page (default 3)")
    add("--compare", metavar="OLD.json", help="show the drift since an earlier report")
    add("--min-accept-length", metavar="X", type=float, help="exit with status 1 if any result is below this")
    add("--min-speedup", metavar="X", type=float, help="the same, for the speedup in decoding")
    add_reading(parser)
    eval_server.add_arguments(parser)


def run(arguments: Namespace) -> int:
    _check(arguments)
    from specdec.evaluation.run import evaluate
    from specdec.report.drift import drift, missed_minimums
    from specdec.report.stored import read_old_report
    from specdec.report.text import report_lines

    old = read_old_report(arguments.compare) if arguments.compare else None
    served = eval_server.measure(arguments)
    if not arguments.drafter:
        eval_server.report_alone(arguments, served)
        return 0
    names = ("adapter", "allow_pickle", "limit", "repeats", "batch_size", "dtype", "device", "mode", "engine")
    report = evaluate(
        arguments.target,
        arguments.drafter,
        arguments.prompts or "builtin",
        chat_options=dict(arguments.chat_option),
        reading=reading(arguments),
        **{name: getattr(arguments, name) for name in (*names, "oracle", "samples")},
        **decoding(arguments),
    )
    report.drift, report.served = drift(report, old) if old else None, served or None
    if arguments.json:
        report.save(arguments.json, arguments.save_outputs)
    if arguments.html:
        report.save_page(arguments.html)
    missed = missed_minimums(report, arguments.min_accept_length, arguments.min_speedup)
    terminal.show_lines(
        [*report_lines(report), *eval_server.lines(served, report.results), *([""] if missed else []), *missed]
    )
    return MINIMUM_MISSED if missed else 0


def _check(arguments: Namespace) -> None:
    if arguments.save_outputs and not arguments.json:
        raise SpecdecError("--save-outputs adds to the JSON report. Give --json FILE too.")
    minimums = [least for least in (arguments.min_accept_length, arguments.min_speedup) if least is not None]
    if not arguments.drafter and (minimums or arguments.compare or arguments.oracle):
        raise SpecdecError("--compare, --oracle and the minimums apply to specdec's own decoder. Give --drafter too.")
    if not all(map(math.isfinite, minimums)):
        raise SpecdecError("A minimum is not a finite number. Give one such as 1.5.")
    taken = {Path(name).expanduser().resolve() for name in arguments.prompts or ()}
    for name in filter(None, (arguments.json, arguments.html)):
        if (path := Path(name).expanduser().resolve()) in taken:
            raise SpecdecError(f"{name} is a prompt source or the other report, and would be lost. Give another file.")
        taken.add(path)
        require_writable(name)
