"""Size limits for a packed micro-batch.

Training keeps to them, so the memory probe and `--dry-run` know the worst case in advance.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from specdec.train.recipe import Recipe

HEADROOM = 1.5
"""A step takes a number of samples, so its tokens vary. Up to this many times its usual size, it
is still one micro-batch."""


class PromptStats(NamedTuple):
    """The number of prompts, their total tokens, and the tokens of the longest one."""

    prompts: int
    tokens: int
    longest: int

    @classmethod
    def of(cls, lengths: Iterable[int], after: "PromptStats | None" = None) -> "PromptStats":
        """Return the statistics of prompts with these lengths, added to those in `after`."""
        num_prompts, num_tokens, longest = after or (0, 0, 0)
        for length in lengths:
            num_prompts += 1
            num_tokens += length
            longest = max(longest, length)
        return cls(num_prompts, num_tokens, longest)


class PackLimits(NamedTuple):
    """The most that one packed micro-batch may hold."""

    slots: int
    """The tokens of its samples, each of which is counted whole."""
    rows: int
    """The draft positions that the head computes for its anchors, over all depths."""
    block: int | None = None
    """The rows of every anchor, for a head that always computes a whole block."""


def longest_sample(recipe: Recipe, stats: PromptStats, max_model_len: int) -> int:
    """Return the most tokens that a prompt and its completion can have together.

    With `data.keep_answers`, `stats` already includes the completions.
    """
    generated = 0 if recipe.data.keep_answers else recipe.data.max_new_tokens
    return min(stats.longest + generated, max_model_len)


def pack_limits(
    recipe: Recipe, stats: PromptStats, max_model_len: int, block: int | None, processes: int
) -> PackLimits:
    """Return the limits on a packed micro-batch's tokens and on its draft positions.

    Both are `train.pack_rows`, or less if one process's share of a step could not fill that. The
    longest sample and one anchor always fit. `block` is the block size of a head that has one.
    """
    train = recipe.train
    data = recipe.data
    longest = longest_sample(recipe, stats, max_model_len)
    process_tokens = math.ceil(HEADROOM * train.batch_tokens / processes)
    dataset_tokens = stats.tokens + stats.prompts * data.max_new_tokens
    slots = max(longest, min(train.pack_rows, process_tokens, dataset_tokens))

    max_samples = min(stats.prompts, math.ceil(process_tokens * stats.prompts / stats.tokens))
    anchors_per_sample = min(data.max_new_tokens, train.max_anchors or longest)
    max_anchors = min(slots, max_samples * anchors_per_sample)
    rows_per_anchor = block or train.depth
    rows = max(rows_per_anchor, min(train.pack_rows, rows_per_anchor * max_anchors))
    return PackLimits(slots, rows, block)
