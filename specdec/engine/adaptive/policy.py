"""The draft-length policy: who drafts each round, and how far.

Gains are accepted tokens a row, and costs are in plain steps. Every choice rests on what was known before the token
that it concerns was drawn, so none biases the output.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from specdec.drafters.interface import DraftParams
from specdec.drafters.lookup import Guess
from specdec.engine.adaptive.acceptance import AcceptanceStats
from specdec.engine.adaptive.costs import Costs

MARGIN = 1.03
"""Costs are measured, so a draft must promise a little more than breaking even."""
BATCH_MARGIN = 1.15
"""Rows gain unevenly, and a batch ends with its slowest, so the mean gain promises more than a batch gets."""
TRIAL_SHARE = 0.01
"""This share of the time in plain steps goes into finding out whether a drafter has become useful."""
FIRST_EXPLORATION_BUDGET = 1.0


class DraftChoice(NamedTuple):
    speedup: float
    part: int
    size: int
    trial: bool = False


PLAIN = DraftChoice(0.0, 0, 0)


def margin(rows: int) -> float:
    return MARGIN if rows == 1 else BATCH_MARGIN


class DraftPolicy:
    """`lengths` are those that each part may draft, ascending, and `params` the largest of those on the device."""

    def __init__(self, lengths: Sequence[Sequence[int]], params: Mapping[int, DraftParams]) -> None:
        self.lengths, self.params = lengths, params
        self.stats = [AcceptanceStats() for _ in lengths]
        self._exploration_budget, self._trials = FIRST_EXPLORATION_BUDGET, 0

    def choose(self, guesses: Mapping[int, Sequence[Guess]], costs: Costs | None, rows: int) -> DraftChoice:
        """Choose the part and the length that promise the most speedup.

        `guesses` are the lookups', for each row. Without costs the lengths are fixed, and the gain alone decides.
        """
        choices = [PLAIN._replace(speedup=margin(rows)) if costs else PLAIN]
        for part, lengths in enumerate(self.lengths):
            gains = self._gains(part, guesses.get(part))
            for size in lengths if len(gains) > 1 else ():
                cost = self.cost(part, size, costs) if costs else 1
                choices.append(DraftChoice((1 + gains[min(size, len(gains) - 1)]) / cost, part, size))
                if size >= len(gains) - 1:
                    break
        best = max(choices, key=lambda choice: choice.speedup)
        return self._trial(costs, rows) if costs and not best.size else best

    def _gains(self, part: int, guesses: Sequence[Guess] | None) -> list[float]:
        """The tokens that a row is expected to accept, for each draft length from 0 on."""
        stats, longest = self.stats[part], self.lengths[part][-1]
        if guesses is None:
            return [0.0, *accumulate(accumulate(stats.expected_acceptance(longest), mul))]
        reach = [0.0] * max(len(guess.tokens) for guess in guesses)
        for guess in guesses:
            for depth, chance in enumerate(accumulate(map(stats.chance, guess.confidence), mul)):
                reach[depth] += chance / len(guesses)
        return [0.0, *accumulate(reach)]

    def verifying(self, part: int, size: int, costs: Costs) -> float:
        nodes = self.params[part].nodes if part in self.params else None
        return costs.verify[nodes if size and nodes else size]

    def cost(self, part: int, size: int, costs: Costs) -> float:
        return self.verifying(part, size, costs) + (costs.draft[part][size] if part in self.params else 0)

    def _trial(self, costs: Costs, rows: int) -> DraftChoice:
        """Try a drafter that does not seem to pay, if the budget allows. Lookups are judged without a trial."""
        self._exploration_budget += TRIAL_SHARE
        hopeful = [
            part
            for part in self.params
            if any(1 + n > margin(rows) * self.cost(part, n, costs) for n in self.lengths[part])
        ]
        if not hopeful or self._exploration_budget <= 0:
            return PLAIN
        self._trials += 1
        part = hopeful[self._trials % len(hopeful)]
        return DraftChoice(1.0, part, self.lengths[part][0], trial=True)

    def charge(self, trial: DraftChoice, seconds: float, accepted: Sequence[int], costs: Costs) -> None:
        """Take a trial's cost, catching up included, from the exploration budget, and add its gain."""
        # It counts as no less than usual, or a machine that has sped up would make every trial look like a gain.
        cost = max(seconds / costs.step, self.cost(trial.part, trial.size, costs))
        # One trial of a batch teaches as much as many of one row, and only its slowest row's gain is sure to count.
        self._exploration_budget = (
            min(self._exploration_budget, FIRST_EXPLORATION_BUDGET / len(accepted)) + 1 + min(accepted) - MARGIN * cost
        )


class EarlyStop:
    """Follows one draft's confidence, depth by depth, and ends it once more of it would not pay."""

    def __init__(self, policy: DraftPolicy, choice: DraftChoice, size: int, costs: Costs | None) -> None:
        self.policy, self.choice, self.length = policy, choice, size
        self._lengths = [n for n in (0, *policy.lengths[choice.part]) if n <= size]
        self._costs = None if choice.trial else costs
        self._stats = policy.stats[choice.part]
        self._expected = self._stats.expected_acceptance(size)
        self.seen: list[Sequence[float]] = []
        self._reach: list[float] = []
        self._gains = [0.0]

    @property
    def open(self) -> bool:
        return self.length > len(self.seen)

    def see(self, confidences: Sequence[float]) -> bool:
        """Take the next depth's confidence in each row. Returns whether to go on."""
        before, part, costs = self._reach or [1.0] * len(confidences), self.choice.part, self._costs
        self._reach = list(map(mul, before, map(self._stats.chance, confidences)))
        reach, depth = sum(self._reach) / len(before), len(self.seen) + 1
        self._stats.note_depth(depth - 1, sum(self._reach), sum(before))
        self.seen.append(confidences)
        self._gains.append(self._gains[-1] + reach)
        if costs is not None:
            further = accumulate(self._expected[depth:], mul, initial=reach)
            gains, drafting = [*self._gains[:-2], *accumulate(further, initial=self._gains[-2])], costs.draft[part]

            def worth(size: int) -> float:
                cost = self.policy.verifying(part, size, costs) + drafting[max(size, depth)]
                return gains[size] - self.choice.speedup * cost

            # Earlier tokens stay: this confidence depends on them, so dropping one by it would bias the output.
            self.length = max((size for size in self._lengths if size >= depth - 1), key=worth)
        return self.open
