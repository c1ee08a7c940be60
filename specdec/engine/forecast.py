"""How full the KV cache will get. The scheduler admits by this, so that it fills the cache and seldom preempts."""

import numpy as np

from specdec.ops.kv_cache import BLOCK_SIZE

MOMENTS = 32
"""How many future moments are looked at, evenly spaced up to the end of the longest answer."""
DECAY = 0.995
"""What is left of earlier experience each time that an answer ends."""


class UsageForecast:
    """Assumes that every token has the same chance of ending its answer, and learns that chance.

    Until answers are seen to stop, each is expected to reach its limit, and nothing is ever preempted.
    """

    def __init__(self) -> None:
        self._stops = self._tokens = 0.0

    def observe(self, tokens: int, stops: int) -> None:
        """Count the tokens of one step, and the answers that it ended before their limit."""
        kept = DECAY**stops
        self._stops, self._tokens = self._stops * kept + stops, self._tokens * kept + tokens

    def peak(self, held: np.ndarray, remaining: np.ndarray) -> float:
        """The most blocks that are expected in use, if each request has `held` slots and up to `remaining` to add."""
        # A single stop says little, and after few tokens would say much too much.
        chance = max(self._stops - 1, 0) / max(self._tokens, 1)
        moments = np.linspace(0, remaining.max(), MOMENTS + 1)[:, None]
        begin, end = moments[:-1], moments[1:]
        blocks = np.ceil((held + np.minimum(end, remaining)) / BLOCK_SIZE)
        return float((blocks * (remaining >= begin) * np.exp(-chance * begin)).sum(1).max())
