"""Plot the accept length of planned runs against their minutes, by what they started from.

Each RUN is the folder of a `specdec train MODEL --minutes N` for the same target. All heads are replayed along the same
greedy completions.
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

import specdec
from specdec.heads.io import find_head

DRAFT_TOKENS = 4
LABELS = {True: "mapped from the reference head", False: "from random weights"}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--prompts", default="builtin:chat+math+code")
    parser.add_argument("--plot", type=Path, default=Path("starts.png"))
    arguments = parser.parse_args(argv)
    heads = [run / "head" for run in arguments.runs]
    report = specdec.evaluate(
        drafter=heads, prompts=arguments.prompts, draft_tokens=DRAFT_TOKENS, batch_size=32, acceptance_only=True
    )
    results = [result for result in report.acceptance if result.draft_tokens == DRAFT_TOKENS]
    points: dict[bool, list[tuple[float, float, float]]] = {True: [], False: []}
    for run, result in zip(arguments.runs, results, strict=True):
        minutes = json.loads((run / "run.json").read_bytes())["minutes"]
        is_mapped = bool(find_head(run / "head").config.specdec.started_from)
        low, high = result.accept_length_interval or (result.accept_length,) * 2
        print(f"{minutes:g} minutes, {LABELS[is_mapped]}: {result.accept_length:.2f} ({low:.2f} to {high:.2f})")
        points[is_mapped].append((minutes, result.accept_length, (high - low) / 2))

    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for is_mapped, series in points.items():
        if series:
            x, y, margins = zip(*sorted(series), strict=True)
            axes.errorbar(x, y, margins, marker="o", capsize=3, label=LABELS[is_mapped])
    ticks = sorted({minutes for series in points.values() for minutes, *_ in series})
    axes.set(xscale="log", xlabel="minutes for the whole run", ylabel=f"accept length at {DRAFT_TOKENS} drafts")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.set_ylim(bottom=1)
    axes.set_title(report.target.rpartition("/")[2])
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(arguments.plot, dpi=110)


if __name__ == "__main__":
    main()
