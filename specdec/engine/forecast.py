"""Forecast KV cache usage, so that the scheduler can fill the cache and still seldom preempt."""

import numpy as np

from specdec.ops.kv_cache import BLOCK_SIZE

NUM_INTERVALS = 32
"""The forecast divides the time until the longest output ends into this many equal intervals."""
DECAY = 0.995
"""The weight that earlier observations keep each time an output stops."""


class UsageForecast:
    """Predicts peak block usage by learning one probability that any token ends its output.

    Until outputs are seen to stop, each is expected to reach its limit, and nothing is preempted.
    """

    def __init__(self) -> None:
        self._stops = 0.0
        self._tokens = 0.0

    def observe(self, num_tokens: int, num_stops: int) -> None:
        """Record the tokens of one step, and how many outputs it ended before their limit."""
        weight = DECAY**num_stops
        self._stops = self._stops * weight + num_stops
        self._tokens = self._tokens * weight + num_tokens

    def peak_blocks(self, held_slots: np.ndarray, remaining_tokens: np.ndarray) -> float:
        """Return the peak of the expected number of blocks in use, until all requests finish.

        Each request holds `held_slots` now, and may generate up to `remaining_tokens` more.
        """
        # The first stop is ignored: after only a few tokens it would give much too high a rate.
        stop_rate = max(self._stops - 1, 0) / max(self._tokens, 1)
        edges = np.linspace(0, remaining_tokens.max(), NUM_INTERVALS + 1)[:, None]
        starts = edges[:-1]
        ends = edges[1:]
        blocks = np.ceil((held_slots + np.minimum(ends, remaining_tokens)) / BLOCK_SIZE)
        expected = blocks * (remaining_tokens >= starts) * np.exp(-stop_rate * starts)
        return float(expected.sum(1).max())
