"""Measure accept length and speedup against plain decoding."""

from argparse import ArgumentParser, Namespace

from specdec import terminal
from specdec.commands.options import SOURCES, add_decoding, add_model, decoding, require_writable
from specdec.errors import SpecdecError


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser, action="append", required=True)
    parser.add_argument(
        "--prompts", metavar="P", nargs="+", action="extend", help=f"{SOURCES}, self, or builtin (the default)"
    )
    add_decoding(parser, max_new_tokens=128, draft_tokens="4")
    parser.add_argument("--limit", metavar="N", type=int, help="prompts of each source (default: all)")
    parser.add_argument("--batch-size", metavar="N", type=int, default=1, help="prompts decoded together (default 1)")
    parser.add_argument("--repeats", metavar="N", type=int, default=1, help="timings of each prompt (default 1)")
    parser.add_argument("--json", metavar="FILE", help="write the report here")
    parser.add_argument("--save-outputs", action="store_true", help="put every answer's token ids in that report")


def run(arguments: Namespace) -> None:
    if arguments.save_outputs and not arguments.json:
        raise SpecdecError("--save-outputs adds to the JSON report. Give --json FILE too.")
    require_writable(arguments.json)
    from specdec.evaluation.run import evaluate
    from specdec.report.text import report_lines

    report = evaluate(
        arguments.target,
        arguments.drafter,
        arguments.prompts or "builtin",
        adapter=arguments.adapter,
        allow_pickle=arguments.allow_pickle,
        chat_options=dict(arguments.chat_option),
        **{name: getattr(arguments, name) for name in ("limit", "repeats", "batch_size", "dtype", "device", "mode")},
        **decoding(arguments),
    )
    if arguments.json:
        report.save(arguments.json, arguments.save_outputs)
    terminal.show_lines(report_lines(report))
