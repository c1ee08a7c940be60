"""The memory keys under which a run fits its devices, by the estimate that `--dry-run` prints."""

from collections.abc import Callable
from typing import Any

from specdec.train.checks.footprint import Footprint

Estimate = Callable[[dict[str, Any]], Footprint]
"""Recipe keys to the memory that the run needs with them."""
CACHE_TOKENS = [2**power for power in range(19, 10, -1)]
PACKS = [
    *({"train.pack_rows": rows} for rows in (32768, 16384, 8192)),
    *({"train.pack_rows": rows, "train.checkpoint_activations": True} for rows in (8192, 4096, 2048, 1024)),
]
"""From the fastest on."""
SPREAD_FROM = 0.85
"""A target whose weights take more than this share of a GPU is spread, if there are GPUs for it."""
SPREAD_TO = 0.6


def gpus_for(weights: int, memory: float, available: int) -> int:
    return 1 if weights <= SPREAD_FROM * memory else min(available, int(weights / (SPREAD_TO * memory)) + 1)


def memory_keys(estimate: Estimate, memory: float, most_cache: int, narrowest: int | None) -> dict[str, Any]:
    """The largest of each that fits, or else the smallest, whose failure the run's own trial then explains.

    The last resort is an MLP of the `narrowest` width, for a head that may have one.
    """
    caches = [{"data.batch_tokens": tokens} for tokens in CACHE_TOKENS if tokens <= most_cache]
    packs = [*PACKS, PACKS[-1] | {"head.intermediate_size": narrowest}] if narrowest else PACKS

    def answers(keys: dict[str, Any]) -> bool:
        return (needed := estimate(keys)).target + needed.answering <= memory

    pack = next((keys for keys in packs if estimate(keys).training_peak <= memory), packs[-1])
    return next(filter(answers, caches), caches[-1]) | pack
