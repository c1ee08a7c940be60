"""`--dry-run`: the tokens, time, disk and memory that a recipe needs, from the prompts and configs alone."""

import math

import torch

from specdec.heads.config import HeadConfig
from specdec.target.info import TargetInfo
from specdec.train.checks.footprint import Footprint
from specdec.train.data.generate import time_budget
from specdec.train.data.limits import PromptStats
from specdec.train.data.sampler import steps_per_epoch
from specdec.train.data.store import own_layout
from specdec.train.fit.schedule import Schedule
from specdec.train.recipe import Recipe

SELF_PROMPT_TOKENS = 64
FEW_STEPS = 100
TOO_FEW = (
    f" That is too few: a head learns little in under {FEW_STEPS}. Give more prompts, raise train.epochs or "
    "train.max_steps, or lower train.batch_tokens."
)


def estimate_lines(
    recipe: Recipe, info: TargetInfo, head: HeadConfig, stats: PromptStats, dtype: torch.dtype, memory: Footprint
) -> list[str]:
    data, keys = recipe.data, recipe.train
    answers = stats.prompts * data.max_new_tokens
    tokens = stats.tokens + answers
    schedule = Schedule.of(keys, steps_per_epoch(tokens * (1 - data.validation), stats.prompts, keys.batch_tokens))
    steps = schedule.steps
    states = tokens * own_layout(recipe, info, head.taps).row_bytes
    disk = {
        "samples": 0 if data.samples else 5 * (tokens + stats.tokens),
        "hidden states": states if data.stores else 0,
        "training state (twice while it is replaced)": 2 * (4 * memory.head.total + memory.head.moment_bytes),
        "head": dtype.itemsize * memory.head.total,
    }
    return [
        f"Tokens: {stats.prompts:,} prompts with {stats.tokens:,} tokens, the longest {stats.longest:,}; "
        f"up to {answers:,} answer tokens.",
        f"Steps: up to {steps:,.0f}.{TOO_FEW * (steps < FEW_STEPS)}"
        if steps < float("inf")
        else f"Steps: as many as fit in {keys.max_minutes:g} minutes.",
        _time_limits(recipe, schedule),
        f"Disk: up to {_size(sum(disk.values()))} in {recipe.output}: "
        + ", ".join(f"{name} {_size(size)}" for name, size in disk.items() if size)
        + ".",
        f"Memory for each process, estimated: {_size(memory.target)} for the target"
        + (f" on the first of its {recipe.target.gpus} GPUs" if recipe.target.gpus > 1 else "")
        + (" if it were not quantised" if info.quantization and data.features != "server" else "")
        + (" without its layers" if data.features == "server" else "")
        + f", plus {_size(memory.answering)} to write answers (data.batch_tokens) or {_size(memory.training)} to train "
        f"(train.pack_rows). Training peaks at {_size(memory.training_peak)}"
        + (" on the fullest GPU." if memory.further else "."),
    ]


def _time_limits(recipe: Recipe, schedule: Schedule) -> str:
    """No weights are loaded, so no speed is known, and only the recipe's own clocks say how long it takes."""
    limits = {} if recipe.data.samples else {"the answers": time_budget(recipe)}
    limits["training"] = schedule.seconds / 60 if math.isfinite(schedule.seconds) else None
    parts = [f"{minutes:g} minutes for {name}" if minutes else f"none for {name}" for name, minutes in limits.items()]
    advice = " `specdec train MODEL --minutes N` times this machine, and plans a run that ends on time."
    return f"Time limits: {', and '.join(parts)}.{advice * (not all(limits.values()))}"


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{count / 1e6:.1f} MB"
