"""Workloads in turn: a head that was trained on the first and then left alone, beside one that is refreshed.

Each workload is a file of prompts. Its first are held out, and both heads are measured on those after each shift.
"""

import argparse
from pathlib import Path

import specdec
from specdec import cli
from specdec.prompts.sources import read_prompts
from tests.tiny import write_jsonl

LENGTH = 96


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the first head's training.")
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--output", type=Path, default=Path("checkpoints/drift"))
    parser.add_argument("--requests", type=int, default=300, help="of each workload")
    parser.add_argument("--unseen", type=int, default=24)
    parser.add_argument("--minutes", default="5", help="of each refresh")
    arguments, overrides = parser.parse_known_args(argv)
    output, fixed = arguments.output, arguments.output / "fixed" / "head"
    output.mkdir(parents=True)
    for number, workload in enumerate(arguments.workloads):
        prompts = read_prompts(workload, arguments.unseen + arguments.requests).prompts
        rows = [{"messages": each.messages, "temperature": 0, "max_tokens": LENGTH} for each in prompts]
        log, unseen = write_jsonl(output / f"{number}.jsonl", rows[arguments.unseen :]), rows[: arguments.unseen]
        if not number:
            keys = [
                f"--data.prompts={log}",
                f"--data.max_new_tokens={LENGTH}",
                "--data.temperature=0",
                "--train.depth=4",
            ]
            for stage in ("sample", "fit"):
                cli.main(["train", "quickstart", f"--stage={stage}", f"--output={fixed.parent}", *keys, *overrides])
            continue
        places = [f"--prompts={log}", f"--output={output / 'fresh'}"]
        cli.main(["refresh", str(fixed), *places, f"--minutes={arguments.minutes}"])
        heads, source = [fixed, output / "fresh" / "current"], write_jsonl(output / "unseen.jsonl", unseen)
        report = specdec.evaluate(drafter=heads, prompts=source, max_new_tokens=LENGTH, acceptance_only=True)
        old, new = (each.accept_length for each in report.acceptance if each.draft_tokens == 4)
        interval = report.comparisons[0].accept_length_gain_interval
        print(
            f"{workload}: fixed {old:.2f}, refreshed {new:.2f}, {new / old:.2f}x; the gain is in {interval}", flush=True
        )


if __name__ == "__main__":
    main()
