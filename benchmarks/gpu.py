"""Everything that needs a GPU, in parts that each end within 8 minutes. It downloads nothing.

Output is shown and saved as it comes, so a run that is cut short still yields figures.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from threading import Timer
from typing import NamedTuple

from benchmarks.figures import FILE_VARIABLE, append
from specdec.errors import SpecdecError
from specdec.support.hardware import pick_device
from tests.nullgpu import launch
from tests.tiny import ROOT

RESULTS, LOG = "results.jsonl", "log.txt"


class Part(NamedTuple):
    module: str
    """With its arguments."""
    rehearsal: str = "--shape=tiny --device=cpu --tokens=2048 --new-tokens=4 --contexts 40 200"
    """The further arguments that make it quick on a CPU."""


PARTS = {
    "end-to-end": Part("benchmarks.end_to_end", "--tiny"),
    "decoding": Part("benchmarks.costs decoding"),
    "kernels": Part("benchmarks.kernels", "--tiny"),
    "training": Part("benchmarks.costs training"),
    "tests": Part(
        "pytest --verbose --maxprocesses=8 -m gpu tests/test_gpu.py tests/ops tests/target",
        "--numprocesses=0",
    ),
    "answers": Part("benchmarks.costs answers"),
    "drafting": Part("benchmarks.costs drafting"),
}
"""The most valuable come first."""


def run(arguments: list[str], folder: Path, minutes: float) -> str:
    """Run `python -m ARGUMENTS`, and stop it and its children when the time is up. Returns how it ended."""
    python = launch.command() if launch.is_active() else [sys.executable]
    settings = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", FILE_VARIABLE: str(folder / RESULTS)}
    process = subprocess.Popen(
        [*python, "-m", *arguments],
        cwd=ROOT,
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    )

    def stop() -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    timer, start = Timer(60 * minutes, stop), time.monotonic()
    timer.start()
    with process, (folder / LOG).open("a", encoding="utf-8") as log:
        try:
            for line in process.stdout or ():
                for stream in (sys.stdout, log):
                    print(line, end="", file=stream, flush=True)
            process.wait()
        finally:
            timer.cancel()
            stop()
    if not process.returncode:
        return "done"
    return "out of time" if time.monotonic() - start >= 60 * minutes else "failed"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--output", type=Path, default=ROOT / "checkpoints" / "gpu", help=f"for {RESULTS} and {LOG}")
    parser.add_argument("--minutes", type=float, default=8, help="after which a part is stopped")
    parser.add_argument("--rehearse", action="store_true", help="test this command on a CPU, at a tiny size")
    given = parser.parse_args(argv)
    if unknown := set(given.parts) - PARTS.keys():
        parser.error(f"there is no part '{min(unknown)}'; use {', '.join(PARTS)}")
    try:
        pick_device("cpu" if given.rehearse else "cuda")
    except SpecdecError:
        parser.error("this machine has no CUDA device; --rehearse tries the command on a CPU")
    folder, outcomes = given.output.resolve(), []
    folder.mkdir(parents=True, exist_ok=True)
    for name in given.parts:
        part, start = PARTS[name], time.monotonic()
        print(f"== {name}", flush=True)
        append(folder / RESULTS, {"part": name, "began": time.strftime("%F %T"), "rehearsal": given.rehearse})
        outcomes.append(run(f"{part.module} {part.rehearsal * given.rehearse}".split(), folder, given.minutes))
        seconds = round(time.monotonic() - start)
        append(folder / RESULTS, {"part": name, "outcome": outcomes[-1], "seconds": seconds})
        print(f"== {name}: {outcomes[-1]} after {seconds} s", flush=True)
    print(f"The figures are in {folder / RESULTS}.")
    return 0 if set(outcomes) == {"done"} else 1


if __name__ == "__main__":
    sys.exit(main())
