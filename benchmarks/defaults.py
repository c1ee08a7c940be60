"""Which settings train the best head in equal time: variants of one recipe, on one run's answers.

Each trains for the same processor time with each seed, and is judged by its accept length at 4 drafts on the held-out
answers. Its gain over the first variant is paired answer by answer, so the interval leaves out the seeds' own spread.
Results are kept in `--output`, so a rerun does only the variants that are missing.
"""

import argparse
import json
import shutil
import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from specdec.report.pairing import paired_gain
from specdec.support.hardware import keep_freed_memory
from specdec.train.fit import loop
from specdec.train.fit.validation import replay_completions
from specdec.train.pipeline import Run
from specdec.train.recipe_io import load_recipe, parse_overrides

DRAFTS = 4
BASE = {
    **{"data.limit": None, "head.draft_vocab": 8192, "head.taps": [2, 15, 27], "train.validation_steps": 10**6},
    **{"train.batch_tokens": 1536, "train.lr": 4e-3, "train.muon_steps": 3, "train.depth": 3},
    **{"train.depth_decay": 0.8, "train.keep_ratio": 1.0, "train.greedy_weight": 0.5},
}
VARIANTS: dict[str, dict[str, Any]] = {
    "base": {},
    "taps 10, 20, 29": {"head.taps": [10, 20, 29]},
    "hard labels": {"train.greedy_weight": 1.0},
    "soft labels": {"train.greedy_weight": 0.0},
    "depth 2": {"train.depth": 2},
    "depth 4, keeping half": {"train.depth": 4, "train.keep_ratio": 0.5},
    "depth weights 0.5": {"train.depth_decay": 0.5},
    "rate 8e-3": {"train.lr": 8e-3},
    "rate 2e-3": {"train.lr": 2e-3},
    "batch 3072": {"train.batch_tokens": 3072},
    "trained output layer": {"head.train_output": True},
    "vocabulary 4096": {"head.draft_vocab": 4096},
    "AdamW": {"train.optimizer": "adamw", "train.lr": 2e-3},
    "loss over 2048": {"train.loss_vocab": 2048},
}


def on_processor_time() -> AbstractContextManager[object]:
    """Make training's budget count this process's own time, so that other work on the machine does not."""
    return mock.patch.object(loop, "perf_counter", lambda: time.process_time() / torch.get_num_threads())


def train(keys: dict[str, Any]) -> dict[str, Any]:
    run = Run(load_recipe("quickstart", keys), ("fit",))
    if run.store:
        keys["output"].mkdir(parents=True, exist_ok=True)
        run.store.reserve(run.shards())
        run.store.collect(run.shards(), lambda: run.reader, run.dist)
    trainer = run.trainer()
    train_step, packer = trainer.train_step, trainer.packer
    held_out, packer.held_out = packer.held_out, packer.held_out[:0]
    with on_processor_time():
        progress = trainer.run()
    packer.keys = train_step.objective.keys = packer.keys.model_copy(update={"depth": DRAFTS})
    with train_step.autocast():
        answers = list(replay_completions(train_step.objective, packer, held_out.tolist(), train_step.target).values())
    return {"tokens": progress.tokens, "steps": progress.step, "answers": answers}


def summary(results: list[dict[str, Any]], first: list[dict[str, Any]]) -> str:
    """Each list has a result for each seed."""
    lengths = [1 + accepted / rounds for rounds, accepted in (np.sum(each["answers"], 0) for each in results)]
    pooled = (np.sum([each["answers"] for each in runs], 0).tolist() for runs in (results, first))
    gain = paired_gain(*({str(number): counts for number, counts in enumerate(answers)} for answers in pooled))
    interval = " to ".join(f"{bound:+.3f}" for bound in gain.accept_length_gain_interval or ()) or "unknown"
    tokens = np.mean([each["tokens"] for each in results])
    return f"accept length {', '.join(f'{each:.3f}' for each in lengths)} after {tokens:,.0f} tokens; gain {interval}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags override the base.", allow_abbrev=False)
    parser.add_argument("samples", help="a run folder with answers of SmolLM2-135M-Instruct")
    parser.add_argument("--output", type=Path, default=Path("checkpoints/defaults"))
    parser.add_argument("--minutes", type=float, default=2.5)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    arguments, overrides = parser.parse_known_args(argv)
    keep_freed_memory()
    base = BASE | {"data.samples": arguments.samples, "train.max_minutes": arguments.minutes}
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in arguments.variants}
    for name, own in results.items():
        for seed in arguments.seeds:
            path, scratch = arguments.output / f"{name} {seed}.json", arguments.output / f"{name} {seed}"
            if not path.exists():
                shutil.rmtree(scratch, ignore_errors=True)
                keys = base | parse_overrides(overrides) | VARIANTS[name] | {"output": scratch, "train.seed": seed}
                path.write_text(json.dumps(train(keys)), encoding="utf-8")
                shutil.rmtree(scratch)
            own.append(json.loads(path.read_bytes()))
        print(f"{name:<28} {summary(own, results[arguments.variants[0]])}", flush=True)


if __name__ == "__main__":
    main()
