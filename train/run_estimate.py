"""Measure the size of a `Run` without executing it, for `--dry-run`."""

from collections.abc import Iterable
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

from specdec.support.images import PlacedImage, largest_image
from specdec.train.checks.dry_run import dry_run_lines
from specdec.train.checks.footprint import Shapes
from specdec.train.checks.machine import Machine
from specdec.train.checks.run_sizes import MEAN_SELF_PROMPT_TOKENS, Deadline, RunSizes
from specdec.train.data.limits import PromptStats
from specdec.train.data.shards import Sample, read_samples
from specdec.train.pipeline import Run


class PromptCount(NamedTuple):
    """What the estimates need to know of a run's prompts."""

    stats: PromptStats
    unwritten: int = 0
    """How many of them are `self` prompts that the target has yet to write."""
    image: PlacedImage | None = None
    """The largest image of those that are not stored yet."""


def estimate_lines(
    run: Run, json_file: Path | None = None, deadline: Deadline | None = None
) -> list[str]:
    """Return the lines of `--dry-run` for this machine, and write them to any `json_file`.

    It raises whatever `run.execute` would raise before its long work, and changes no other file.
    `deadline` is that of a run that was planned for `--minutes`.
    """
    run.check_prerequisites()
    run.check_stored_files(dry_run=True)
    stored = run.stored_stats()
    count = count_prompts(run)
    stats = count.stats
    if stats != stored or run.has_pending_prompts():
        run.source.connect(dry=True)
    if run.store and run.stages != ("eval",):
        completion_tokens = (stats.prompts - stored.prompts) * run.recipe.data.max_new_tokens
        new_tokens = stats.tokens - stored.tokens + completion_tokens
        new_bytes = new_tokens * run.store.own.row_bytes
        run.store.require_room(run.store.bytes_needed(run.shards()) + new_bytes)
    machine = Machine.here(run.dist, run.recipe.target.gpus)
    return [
        *dry_run_lines(run_sizes(run, count)._replace(deadline=deadline), machine, json_file),
        *run.source.instructions(stats.longest),
    ]


def count_prompts(run: Run) -> PromptCount:
    """Count a run's prompts and their tokens, including prompts that are not stored yet.

    This consumes the stream of new prompts, so the run cannot be executed afterwards.
    """
    if run.prompts is None:
        return PromptCount(run.stored_stats())
    image = None
    stats = run.stored_stats()
    for entry in run.prompts.entries:
        stats = PromptStats.of([len(entry.sample.tokens)], after=stats)
        image = largest_image_of([entry.sample], image)
    unwritten = max(0, run.prompts.wanted - stats.prompts) if run.prompts.written else 0
    length = _template_tokens(run) + MEAN_SELF_PROMPT_TOKENS if unwritten else 0
    return PromptCount(PromptStats.of(repeat(length, unwritten), after=stats), unwritten, image)


def run_sizes(run: Run, count: PromptCount) -> RunSizes:
    """Return what the estimates of a run with these prompts are made from."""
    stats, unwritten, image = count
    if any(corpus.has_images for corpus in run.corpora()):
        for shard in run.shards():
            image = largest_image_of(read_samples(shard.prompts_path), image)
    return RunSizes(
        run.recipe,
        Shapes.of(run.info, run.head_plan, run.dtype, image),
        stats,
        tuple(run.stages),
        eval_prompts=sum(map(len, run.final_eval.workload.prompts.values())),
        self_prompts=unwritten,
        prefix_length=_template_tokens(run) if unwritten == stats.prompts else 0,
    )


def largest_image_of(
    samples: Iterable[Sample], earlier: PlacedImage | None = None
) -> PlacedImage | None:
    """Return the largest of the samples' images and an `earlier` one, or None if there is none."""
    images = [image for sample in samples for image in sample.images]
    return largest_image([earlier, *images] if earlier else images)


def _template_tokens(run: Run) -> int:
    """Return the tokens that the chat template and any tools add to a `self` prompt."""
    return run.chat.with_tools(run.recipe.data.tools).template_tokens()
