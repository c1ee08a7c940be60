"""How long a new process takes until it can answer. The first start on a machine also builds kernels.

With `--null-gpu` it gives the processor time until a round has been captured, for a hollow target of Llama-3.1-8B's
shape and a random head, with empty compiler caches. That is the host's work alone.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.shapes import save_hollow
from tests.nullgpu import launch
from tests.tiny import ROOT

STARTS = 4
ANSWER = """
import os, sys, specdec
specdec.load(sys.argv[1], sys.argv[2] or None).generate("Hello", max_new_tokens=1)
os._exit(0)
"""
CAPTURE = """
import os, sys
os.environ.update(TRITON_CACHE_DIR=sys.argv[2], TORCHINDUCTOR_CACHE_DIR=sys.argv[2])
from specdec.drafters.load import drafter_for
from specdec.engine.engine import Engine
from specdec.engine.requests import Settings
from tests.tiny import open_target, random_head
target = open_target(sys.argv[1], dtype="bfloat16", device="cuda")
engine = Engine(target, drafter_for(random_head(target, draft_vocab=32000), target))
engine.generate([[5] * 100], Settings(2, 5))
assert engine.timing.captured
"""


def seconds(command: list[str]) -> tuple[float, float]:
    """The time on the clock, and the processor time of the command with its children."""
    start, before = time.perf_counter(), os.times()
    subprocess.run(command, cwd=ROOT, check=True)
    return time.perf_counter() - start, sum(os.times()[2:4]) - sum(before[2:4])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--drafter", default="")
    parser.add_argument("--null-gpu", action="store_true")
    given = parser.parse_args(argv)
    if not given.null_gpu:
        first, *later = (seconds([sys.executable, "-c", ANSWER, given.target, given.drafter])[0] for _ in range(STARTS))
        times = ", ".join(f"{each:.1f}" for each in later)
        print(f"The first token comes after {first:.1f} s, and in later starts after {times}")
        return
    if reason := launch.unavailable():
        parser.error(reason)
    with TemporaryDirectory() as folder:
        target, script = save_hollow("llama-3.1-8b", Path(folder, "target")), Path(folder, "capture.py")
        script.write_text(CAPTURE, encoding="utf-8")
        _, busy = seconds(launch.command(str(script), str(target), str(Path(folder, "cache"))))
    print(f"The first captured round takes {busy:.1f} s of processor time")


if __name__ == "__main__":
    main()
