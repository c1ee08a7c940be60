"""When training ends, and the learning rate on the way there."""

import math
from dataclasses import dataclass

from specdec.train.recipe import TrainKeys

DEFAULT_EPOCHS = 3


@dataclass(frozen=True)
class Schedule:
    steps: float
    seconds: float
    warmup: float

    @classmethod
    def of(cls, keys: TrainKeys, steps_per_epoch: int) -> "Schedule":
        epochs = keys.epochs or (None if keys.max_steps or keys.max_minutes else DEFAULT_EPOCHS)
        steps = min(keys.max_steps or math.inf, math.ceil(epochs * steps_per_epoch) if epochs else math.inf)
        # A step count promises a repeatable run, which a clock would spoil.
        return cls(steps, 60 * keys.max_minutes if keys.max_minutes and not keys.max_steps else math.inf, keys.warmup)

    def spent(self, step: float, seconds: float) -> float:
        """The share used of whichever budget runs out first."""
        return max(step / self.steps, seconds / self.seconds)

    def rate(self, step: int, seconds: float) -> float:
        """The share of the peak learning rate for the step after `step`. Taken at its middle, so never 0."""
        spent = min(self.spent(step + 0.5, seconds + 0.5 * (seconds / step if step else 1.0)), 0.999)
        return spent / self.warmup if spent < self.warmup else (1 - spent) / (1 - self.warmup)
