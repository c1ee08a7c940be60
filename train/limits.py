"""How large a pack may be. Training keeps to it, so the trial and `--dry-run` know the worst pack in advance."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from .recipe import Recipe

HEADROOM = 1.5
"""A step takes a number of samples, not of tokens. Up to this many times its usual size, it is still one pack."""


class Census(NamedTuple):
    prompts: int
    tokens: int
    longest: int

    @classmethod
    def of(cls, lengths: Iterable[int]) -> "Census":
        census = cls(0, 0, 0)
        for length in lengths:
            census = cls(census.prompts + 1, census.tokens + length, max(census.longest, length))
        return census


class Limits(NamedTuple):
    slots: int
    """The tokens of a pack's samples, each counted whole."""
    rows: int
    """What the head computes for its anchors, over all depths."""
    block: int | None = None
    """The rows of every anchor, for a head that runs a whole block however far the anchor reaches."""


def longest_sample(recipe: Recipe, census: Census, context: int) -> int:
    """A census counts kept answers with their prompts."""
    return min(census.longest + (0 if recipe.data.keep_answers else recipe.data.max_new_tokens), context)


def pack_limits(recipe: Recipe, census: Census, context: int, block: int | None, processes: int) -> Limits:
    """`train.pack_rows` of each, or less where a process's share of a step could not fill that."""
    keys, data, longest = recipe.train, recipe.data, longest_sample(recipe, census, context)
    share = math.ceil(HEADROOM * keys.batch_tokens / processes)
    slots = max(longest, min(keys.pack_rows, share, census.tokens + census.prompts * data.max_new_tokens))
    samples = min(census.prompts, math.ceil(share * census.prompts / census.tokens))
    answer = min(data.max_new_tokens, keys.max_anchors or longest)
    each = block or keys.depth
    return Limits(slots, max(each, min(keys.pack_rows, each * min(slots, samples * answer))), block)
