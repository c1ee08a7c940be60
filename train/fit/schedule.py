"""The training budget, and the learning rate schedule within it."""

import math
from dataclasses import dataclass

from specdec.train.recipe import TrainKeys

DEFAULT_EPOCHS = 3


@dataclass(frozen=True)
class Schedule:
    """A budget of steps and of seconds, either of which may be infinite, with a linear schedule."""

    steps: float
    seconds: float
    warmup: float
    """The fraction of the budget over which the learning rate rises."""

    @classmethod
    def of(cls, keys: TrainKeys, steps_per_epoch: int) -> "Schedule":
        """Build the schedule from a recipe's `max_steps`, `epochs` and `max_minutes`.

        With none of them, it is `DEFAULT_EPOCHS` epochs. `max_steps` turns the time limit off.
        """
        epochs = keys.epochs
        if not (epochs or keys.max_steps or keys.max_minutes):
            epochs = DEFAULT_EPOCHS
        steps = keys.max_steps or math.inf
        if epochs:
            steps = min(steps, math.ceil(epochs * steps_per_epoch))
        # A step count promises a repeatable run, which a time limit would spoil.
        seconds = 60 * keys.max_minutes if keys.max_minutes and not keys.max_steps else math.inf
        return cls(steps, seconds, keys.warmup)

    def spent(self, step: float, seconds: float) -> float:
        """Return the fraction used of the step budget or the time budget, whichever is larger."""
        return max(step / self.steps, seconds / self.seconds)

    def rate(self, step: int, seconds: float) -> float:
        """Return the next step's fraction of the peak learning rate: linear warm-up, then decay.

        `step` steps have taken `seconds` so far. It is taken at the step's middle, so is never 0.
        """
        seconds_per_step = seconds / step if step else 1.0
        spent = min(self.spent(step + 0.5, seconds + 0.5 * seconds_per_step), 0.999)
        if spent < self.warmup:
            return spent / self.warmup
        return (1 - spent) / (1 - self.warmup)
