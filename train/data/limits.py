"""How large a pack may be. Training keeps to it, so the trial and `--dry-run` know the worst pack in advance."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from specdec.train.recipe import Recipe

HEADROOM = 1.5
"""A step takes a number of samples, not of tokens. Up to this many times its usual size, it is still one pack."""


class PromptStats(NamedTuple):
    prompts: int
    tokens: int
    longest: int

    @classmethod
    def of(cls, lengths: Iterable[int], after: "PromptStats | None" = None) -> "PromptStats":
        stats = after or cls(0, 0, 0)
        for length in lengths:
            stats = cls(stats.prompts + 1, stats.tokens + length, max(stats.longest, length))
        return stats


class Limits(NamedTuple):
    slots: int
    """The tokens of a pack's samples, each counted whole."""
    rows: int
    """What the head computes for its anchors, over all depths."""
    block: int | None = None
    """The rows of every anchor, for a head that runs a whole block however far the anchor reaches."""


def longest_sample(recipe: Recipe, stats: PromptStats, context: int) -> int:
    """The most tokens that a sample can have. `stats` already counts any answers that are kept."""
    return min(stats.longest + (0 if recipe.data.keep_answers else recipe.data.max_new_tokens), context)


def pack_limits(recipe: Recipe, stats: PromptStats, context: int, block: int | None, processes: int) -> Limits:
    """`train.pack_rows` of each, or less where a process's share of a step could not fill that."""
    keys, data, longest = recipe.train, recipe.data, longest_sample(recipe, stats, context)
    share = math.ceil(HEADROOM * keys.batch_tokens / processes)
    slots = max(longest, min(keys.pack_rows, share, stats.tokens + stats.prompts * data.max_new_tokens))
    samples = min(stats.prompts, math.ceil(share * stats.prompts / stats.tokens))
    answer = min(data.max_new_tokens, keys.max_anchors or longest)
    each = block or keys.depth
    return Limits(slots, max(each, min(keys.pack_rows, each * min(slots, samples * answer))), block)
