"""Everything that needs a GPU, in one offline command: the GPU tests, a whole training run, and the costs.

It downloads nothing: the trained target is a small random Llama with a byte tokenizer, built here.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from specdec.errors import SpecdecError
from specdec.hardware import pick_device
from tests.tiny import ROOT, save_target, write_jsonl

SMALL_COSTS = ["--shape=tiny", "--device=cpu", "--new-tokens=4", "--samples=1"]


def run(title: str, arguments: list[str]) -> bool:
    start = time.perf_counter()
    finished = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=ROOT,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    outcome = "failed" if finished.returncode else "done"
    print(f"== {title}: {outcome} in {time.perf_counter() - start:.0f} s\n{finished.stdout}", flush=True)
    return not finished.returncode


def training_arguments(folder: Path, rehearse: bool) -> list[str]:
    prompts = [{"prompt": f"Tell me about the number {number}."} for number in range(520)]
    keys = {
        "output": folder / "run",
        "target.model": save_target("llama", folder / "target"),
        "target.device": "cpu" if rehearse else "auto",
        "data.prompts": write_jsonl(folder / "train.jsonl", prompts[8:]),
        "data.limit": 16 if rehearse else 512,
        "data.max_new_tokens": 48,
        "data.temperature": 0,
        "train.max_steps": 2 if rehearse else 300,
        "eval.prompts": write_jsonl(folder / "eval.jsonl", prompts[:8]),
    }
    return ["specdec.train", "quickstart", *(f"--{key}={value}" for key, value in keys.items())]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="test this command on a CPU, at a tiny size")
    rehearse = parser.parse_args(argv).rehearse
    try:
        pick_device("cpu" if rehearse else "cuda")
    except SpecdecError:
        parser.error("this machine has no CUDA device; --rehearse tries the command on a CPU")
    with TemporaryDirectory() as folder, ThreadPoolExecutor(1 if rehearse else 2) as pool:
        # These two mostly wait for the compiler, so they share the time. The costs are then measured alone.
        jobs = {
            "GPU tests": ["pytest", "-q", f"--numprocesses={0 if rehearse else 4}", "tests/test_gpu.py"],
            "Training end to end, beside the tests, so its speedup is only rough": training_arguments(
                Path(folder), rehearse
            ),
        }
        passed = list(pool.map(run, jobs, jobs.values()))
    passed.append(run("Costs", ["benchmarks.costs", *(SMALL_COSTS if rehearse else [])]))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
