"""The GPU recipes on the null GPU, at their real shapes: memory, launches and compilations. Nothing here is a time.

Each recipe makes its trial, three steps, a validation and a save, alone and as one of 8 processes.
"""

import argparse
import logging
import subprocess
import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.shapes import SHAPES, save_hollow
from specdec.train.checks.machine import Machine
from specdec.train.pipeline import STAGES, Run
from specdec.train.recipe import DEFAULT_MAX_PROMPT_TOKENS
from specdec.train.recipe_io import load_recipe
from specdec.train.run_estimate import count_prompts, run_sizes
from tests.nullgpu import launch
from tests.nullgpu.cards import CARDS, DEFAULT_CARD
from tests.nullgpu.counters import Counts
from tests.nullgpu.peers import pretend_peers
from tests.nullgpu.stages import counted_run, write_traffic
from tests.tiny import ROOT

MAIN = "llama-3.1-8b/eagle3"
RECIPES = [f"{shape}/{path.stem}" for shape in SHAPES for path in sorted((ROOT / "recipes" / shape).glob("*.yaml"))]
TEAMS = ("alone", "fsdp2", "ddp")
PROCESSES, STEPS, SHARDS = 8, 3, 3
MOST_LAUNCHES, MOST_COMPILATIONS, ESTIMATE_ERROR = 12_000, 3, 0.15
USABLE_SHARE, MOST_RESERVED_BYTES = 0.875, 72e9


def card_for(recipe: str) -> str:
    """Return the card that a recipe is written for, which the end of its name gives."""
    return {"t4": "T4", "24gb": "RTX4090"}.get(recipe.rpartition("-")[2], DEFAULT_CARD)


def most_reserved_bytes() -> float:
    """Return the most that a recipe may reserve of this GPU, which leaves room for CUDA's context."""
    total_bytes = torch.cuda.get_device_properties(0).total_memory
    return min(USABLE_SHARE * total_bytes, MOST_RESERVED_BYTES)


def prepared(name: str, folder: Path, every_stage: bool) -> Run:
    """The recipe as it ships, on made-up prompts. Unless it writes its answers, it takes ones of mixed lengths."""
    data = load_recipe(name).data
    every_stage &= data.features != "server"  # There the other stages use no GPU of the trainer's.
    rows = SHARDS * data.shard_size if every_stage else data.shard_size
    changes = {
        "output": folder / "run",
        "target.model": save_hollow(name.partition("/")[0], folder / "target"),
        "data.prompts": write_traffic(
            folder / "prompts.jsonl", rows, data.max_length or DEFAULT_MAX_PROMPT_TOKENS, data.max_new_tokens
        ),
        "data.keep_answers": not every_stage,
        "data.limit": rows,
        "data.validation": 0.05,
        "train.max_steps": STEPS,
        "eval.limit": 2,
    }
    return Run(load_recipe(name, changes), STAGES if every_stage else ("sample", "fit"))


def misses(name: str, parts: dict[str, list[Counts]], estimate: float) -> list[str]:
    (trial,), steps = parts["trial"], parts["step"]
    goals = {
        "reserved memory": max(each.reserved_bytes for part in parts.values() for each in part)
        <= most_reserved_bytes(),
        "the trial is the worst": trial.peak_bytes >= max(each.peak_bytes for each in steps + parts["validation"]),
        "--dry-run": abs(estimate / trial.peak_bytes - 1) <= ESTIMATE_ERROR,
        "launches": name != MAIN or max(step.launches for step in steps) <= MOST_LAUNCHES,
        "compilations": parts["answers"][0].compiles <= MOST_COMPILATIONS,
    }
    return [goal for goal, met in goals.items() if not met]


def measure(name: str, launch_as: str, every_stage: bool) -> bool:
    if launch_as != "alone":
        pretend_peers(PROCESSES, sharded=launch_as == "fsdp2")
    with TemporaryDirectory() as folder:
        dry = prepared(name, Path(folder), every_stage)
        estimate = (
            run_sizes(dry, count_prompts(dry)).footprint(Machine.here(dry.dist, dry.recipe.target.gpus)).training_peak
        )
        parts = counted_run(Run(dry.recipe, dry.stages))
    print(f"{name}, {launch_as}, {torch.cuda.get_device_name()}: --dry-run gives {estimate / 1e9:.1f} GB")
    print(f"  {'':<11}{'tensors GB':>11}{'reserved GB':>12}{'launches':>10}{'syncs':>8}{'compiles':>9}{'captures':>9}")
    for part, calls in parts.items():
        for each in calls:
            memory = f"{each.peak_bytes / 1e9:>11.1f}{each.reserved_bytes / 1e9:>12.1f}"
            print(f"  {part:<11}{memory}{each.launches:>10}{each.syncs:>8}{each.compiles:>9}{each.captures:>9}")
    missed = misses(name, parts, estimate)
    print(f"  Missed: {', '.join(missed)}." if missed else "  Every goal is met.", flush=True)
    return not missed


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=RECIPES, metavar="RECIPE", help=f"of {', '.join(RECIPES)}")
    parser.add_argument("--teams", nargs="+", choices=TEAMS, default=TEAMS[:2])
    parser.add_argument("--cards", nargs="+", choices=CARDS, help="in place of each recipe's own")
    parser.add_argument("--every-stage", action="store_true", help=f"also write {SHARDS} shards, and evaluate")
    given = parser.parse_args(argv)
    if unknown := set(given.recipes) - set(RECIPES):
        parser.error(f"{min(unknown)} is not a GPU recipe; use {', '.join(RECIPES)}")
    if reason := launch.unavailable():
        parser.error(reason)
    if launch.is_active():
        logging.basicConfig(level=logging.WARNING)
        return 0 if measure(given.recipes[0], given.teams[0], given.every_stage) else 1
    statuses = []
    for name in given.recipes:
        for card, launch_as in product(given.cards or [card_for(name)], given.teams):
            # A process each, so that none inherits another's memory or compilations.
            arguments = ["-m", "benchmarks.null", name, f"--teams={launch_as}", *["--every-stage"] * given.every_stage]
            command = launch.command(*arguments, gpus=load_recipe(name).target.gpus, card=card)
            statuses.append(subprocess.run(command, cwd=ROOT, check=False).returncode)
    return 1 if any(statuses) else 0


if __name__ == "__main__":
    sys.exit(main())
