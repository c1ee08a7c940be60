"""Convert a head for llama.cpp, measure what it loses, and refuse it if that is much."""

import logging
import math
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from specdec.errors import SpecdecError
from specdec.heads.base import Head
from specdec.heads.eagle3 import Eagle3Head
from specdec.limits import MAX_TRAINING_DEPTH
from specdec.publish.source import ExportSource
from specdec.support import terminal
from specdec.target.model import Target
from specdec.train.convert.completions import Completion, collect_completions
from specdec.train.convert.distill import distill
from specdec.train.convert.fold import fold_norms
from specdec.train.data.packing import Pack, make_pack, whole_chunk
from specdec.train.fit.validation import count_accepted, replay_rounds
from specdec.train.objectives.base import Objective
from specdec.train.objectives.unrolled import UnrolledObjective
from specdec.train.recipe import Recipe, TargetKeys, TrainKeys

log = logging.getLogger(__name__)

DEFAULT_MINUTES = 2.0
COLLECTING_SHARE = 0.5
"""The most of the time that goes to getting completions. Training has what is left."""
MIN_KEPT = 0.9
"""A conversion that keeps less of the accept length is refused."""
MAX_FOLDING_TOKENS = 16384
COMPLETIONS_PER_STEP = 1


def convert_for_llama_cpp(source: ExportSource, minutes: float | None = None) -> Head:
    """Return an EAGLE-3 head's closest equivalent without `fc_norm` and `norm_output`, on the CPU.

    It takes about `minutes` once the target has loaded, and prints the accept length before and
    after on held-out completions. Raises a `SpecdecError` if too much of it is lost.
    """
    minutes = DEFAULT_MINUTES if minutes is None else minutes
    if not 0 < minutes < math.inf:
        raise SpecdecError(f"convert-minutes is {minutes}. Use a number above 0.")
    saved, _ = source.load()
    log.info("llama.cpp lacks the norms of EAGLE 3.1. Converting for up to %g min.", minutes)
    target, calibration, held_out, spent = collect_completions(
        source, 60 * minutes * COLLECTING_SHARE
    )
    start = time.perf_counter()
    original = Eagle3Head(saved.config, target).to(target.device)
    original.from_files(saved.to_files())
    teacher = _objective(original, target)
    depth = teacher.keys.depth
    held_out_packs = [_pack([completion], target, depth) for completion in held_out]
    before = _accept_length(teacher, held_out_packs)
    # Measuring the converted head will take as long again.
    deadline = start + 60 * minutes - spent - (time.perf_counter() - start)

    converted = fold_norms(original, target, _completion_features(calibration, target))
    student = _objective(converted, target)
    packs = [_pack([completion], target, depth) for completion in calibration]
    distill(student, teacher, packs, held_out_packs, deadline)
    after = _accept_length(student, held_out_packs)

    summary = (
        f"{before:.2f} before and {after:.2f} after conversion, at {depth} draft tokens on "
        f"{terminal.format_count(len(held_out), 'held-out completion')}"
    )
    if not after >= MIN_KEPT * before:
        raise SpecdecError(
            f"This head would lose too much in llama.cpp: its accept length is {summary}. "
            f"Give it longer, as with --convert-minutes {5 * minutes:g}."
        )
    # As a comment, the line leaves the output of `specdec export` fit for a shell to run.
    terminal.show_lines([f"# Accept length: {summary}."])
    converted.embedding = saved.embedding
    return converted.cpu()


def _objective(head: Eagle3Head, target: Target) -> Objective:
    """Return the objective that runs `head` on a pack as it drafts, at its trained depth."""
    keys = TrainKeys(depth=min(head.config.specdec.depth, MAX_TRAINING_DEPTH), compile=False)
    recipe = Recipe(output=Path(), target=TargetKeys(model=target.info.name), train=keys)
    return UnrolledObjective(head, head.target_ids(), target, recipe)


def _pack(completions: Sequence[Completion], target: Target, depth: int) -> Pack:
    """Pack completions for one forward pass, with every position that can be drafted from."""
    samples, states = zip(*completions, strict=True)
    chunks = [whole_chunk(number, sample, depth) for number, sample in enumerate(samples)]
    return make_pack(chunks, samples, states, target.info.hidden_size, target.device)


def _completion_features(completions: Sequence[Completion], target: Target) -> torch.Tensor:
    """Return the auxiliary hidden states at the completions' tokens, as [tokens, size]."""
    features = [
        states[sample.loss_mask[1:], : -target.info.hidden_size] for sample, states in completions
    ]
    return torch.cat(features)[:MAX_FOLDING_TOKENS].to(target.device)


@torch.no_grad()
def _accept_length(objective: Objective, packs: Sequence[Pack]) -> float:
    """Return the accept length of simulated greedy decoding on `packs`."""
    results = [
        replay_rounds(count_accepted(objective.score(pack)), pack.anchors.tolist())
        for pack in packs
    ]
    rounds, accepted = map(sum, zip(*results, strict=True))
    return 1 + accepted / rounds
