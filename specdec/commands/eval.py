"""Measure accept length and speedup against plain decoding, and say what to serve."""

import math
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from specdec.commands import eval_server
from specdec.commands.options import SOURCES, Values, add_decoding, add_model, decoding, require_writable
from specdec.commands.prompts import add_reading, reading
from specdec.errors import SpecdecError
from specdec.support import terminal
from specdec.support.interrupts import saving, sigterm_as_interrupt

if TYPE_CHECKING:
    from specdec.report.model import Report
    from specdec.report.stored import StoredReport

MINIMUM_MISSED = 1
DRAFT_TOKENS = 4


def _length(text: str) -> int | None:
    return None if text == "auto" else int(text)


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser, action="append")
    add = parser.add_argument
    add("--prompts", metavar="P", nargs="+", action="extend", help=f"{SOURCES}, self, or builtin (the default)")
    add_decoding(parser, max_new_tokens=128, draft_tokens=str(DRAFT_TOKENS))
    add("--limit", metavar="N", type=int, help="prompts of each source (default: all)")
    add("--repeats", metavar="N", type=int, default=1, help="timings of each prompt (default 1)")
    add("--acceptance-only", action="store_true", help="a quick answer: large batches, no baseline and no timings")
    sweep = parser.add_argument_group("sweeps", "Every combination is measured.", conflict_handler="resolve")
    for flag, metavar, read, default, meaning in (
        ("--batch-size", "N", int, 1, "prompts decoded together"),
        ("--draft-tokens", "N|auto", _length, DRAFT_TOKENS, "the draft's length; auto chooses it for each round"),
        ("--temperature", "X", float, 0.0, "0 is greedy"),
    ):
        sweep.add_argument(
            flag, metavar=metavar, nargs="+", action=Values, const=read, help=f"{meaning} (default {default:g})"
        )
    sweep.add_argument("--oracle", action="store_true", help="bound the gain of the best drafter and length each round")
    add = parser.add_argument_group("the report").add_argument
    engines = "the verdict's: vllm, sglang, trtllm, llama.cpp, ollama, lmstudio, specdec, or vllm==0.33 (default: any)"
    add("--engine", metavar="E", nargs="+", action="extend", default=[], help=engines)
    add("--json", metavar="FILE", help="write the report here")
    add("--save-outputs", action="store_true", help="put every answer's token ids in that report")
    add("--html", metavar="FILE", help="write it as one self-contained page")
    add("--samples", metavar="N", type=int, help="quote N prompts of each source there (default: 3, of builtin only)")
    add("--compare", metavar="OLD.json", help="show the drift since an earlier report")
    add("--min-accept-length", metavar="X", type=float, help="exit with status 1 if any result is below this")
    add("--min-speedup", metavar="X", type=float, help="the same, for the speedup with the prefill, as in the verdict")
    add_reading(parser)
    eval_server.add_arguments(parser)


def run(arguments: Namespace) -> int:
    _check(arguments)
    from specdec.evaluation.api import evaluate
    from specdec.report.stored import read_old_report

    old = read_old_report(arguments.compare) if arguments.compare else None
    names = ("adapter", "allow_pickle", "limit", "repeats", "dtype", "device", "mode", "engine", "oracle", "samples")
    keys = {name: getattr(arguments, name) for name in (*names, "as_served", "acceptance_only", "tools")}
    keys |= {"draft_device": arguments.draft_device, "sparse_verify": arguments.sparse_verify}
    keys |= {"chat_options": dict(arguments.chat_option), "reading": reading(arguments), **decoding(arguments)}
    served: eval_server.Served = []
    try:
        with sigterm_as_interrupt():
            eval_server.measure(arguments, served)
            report = None
            if arguments.drafter:
                report = evaluate(arguments.target, arguments.drafter, arguments.prompts or "builtin", **keys)
    except BaseException as error:
        with saving():
            _hand_out(arguments, getattr(error, "report", None), old, served)
        raise
    return _hand_out(arguments, report, old, served)


def _hand_out(
    arguments: Namespace, report: "Report | None", old: "StoredReport | None", served: eval_server.Served
) -> int:
    """Save and print whatever was measured. Returns the exit status."""
    from specdec.report.drift import drift, missed_minimums
    from specdec.report.stored import StoredReport
    from specdec.report.text import report_lines

    if report is None:
        eval_server.report_alone(arguments, served)
        return 0
    report.drift = drift(StoredReport.model_validate(report.fields()), old) if old else None
    report.served = served or None
    if arguments.json:
        report.save(arguments.json, arguments.save_outputs)
    if arguments.html:
        report.save_page(arguments.html)
    lengths = arguments.draft_tokens or [DRAFT_TOKENS]
    missed = missed_minimums(report, arguments.min_accept_length, arguments.min_speedup, lengths)
    compared = eval_server.lines(served, [*report.results, *report.acceptance])
    terminal.show_lines([*report_lines(report), *compared, *([""] if missed else []), *missed])
    return MINIMUM_MISSED if missed else 0


def _check(arguments: Namespace) -> None:
    if arguments.save_outputs and not arguments.json:
        raise SpecdecError("--save-outputs adds to the JSON report. Give --json FILE too.")
    minimums = [least for least in (arguments.min_accept_length, arguments.min_speedup) if least is not None]
    if not arguments.drafter and (minimums or arguments.compare or arguments.oracle or arguments.sparse_verify):
        raise SpecdecError(
            "--compare, --oracle, --sparse-verify and the minimums apply to specdec's own decoder. Give --drafter too."
        )
    if arguments.acceptance_only and (arguments.html or arguments.min_speedup is not None):
        raise SpecdecError("--html and --min-speedup need timings. Leave them out, or --acceptance-only.")
    if not all(map(math.isfinite, minimums)):
        raise SpecdecError("A minimum is not a finite number. Give one such as 1.5.")
    taken = {Path(name).expanduser().resolve() for name in arguments.prompts or ()}
    for name in filter(None, (arguments.json, arguments.html)):
        if (path := Path(name).expanduser().resolve()) in taken:
            raise SpecdecError(f"{name} is a prompt source or the other report, and would be lost. Give another file.")
        taken.add(path)
        require_writable(name)
