"""The draft-length policy: which proposer drafts each round, and how many tokens.

Gains are accepted tokens per row, and costs are in plain decode steps. Every choice rests only on
what was known before the token that it concerns was sampled, so none biases the output.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from specdec.drafters.interface import DraftParams
from specdec.drafters.lookup import LookupDraft
from specdec.engine.adaptive.acceptance import AcceptanceStats
from specdec.engine.adaptive.costs import Costs

MIN_SPEEDUP = 1.03
"""Costs are measured with noise, so a draft must promise a little more than breaking even."""
MIN_BATCH_SPEEDUP = 1.15
"""Rows gain unevenly, and a batch ends with its slowest, so the mean gain overstates a batch's."""
TRIAL_SHARE = 0.01
"""The share of plain decoding time that goes into testing whether a drafter has become useful."""
INITIAL_TRIAL_BUDGET = 1.0


class DraftChoice(NamedTuple):
    """The policy's decision for one round."""

    speedup: float
    """The expected speedup over a plain decode step."""
    proposer: int
    """The index of the proposer that drafts."""
    size: int
    """The draft length, or 0 for a plain decode step."""
    trial: bool = False
    """Whether the round only tests a drafter that does not seem to pay."""


PLAIN = DraftChoice(0.0, 0, 0)


def min_speedup(batch_size: int) -> float:
    """Return the expected speedup that a draft must exceed to be chosen at this batch size."""
    return MIN_SPEEDUP if batch_size == 1 else MIN_BATCH_SPEEDUP


class DraftPolicy:
    """Chooses each round's proposer and draft length, from acceptance statistics and costs.

    `lengths` has, for each proposer, the lengths that it may draft, in ascending order. `params`
    has the largest draft of each drafter on the device, by proposer index.
    """

    def __init__(self, lengths: Sequence[Sequence[int]], params: Mapping[int, DraftParams]) -> None:
        self.lengths = lengths
        self.params = params
        self.stats = [AcceptanceStats() for _ in lengths]
        self._trial_budget = INITIAL_TRIAL_BUDGET
        self._num_trials = 0

    def choose(
        self,
        lookup_drafts: Mapping[int, Sequence[LookupDraft]],
        costs: Costs | None,
        batch_size: int,
    ) -> DraftChoice:
        """Return the proposer and the draft length with the highest expected speedup.

        `lookup_drafts` has each lookup's draft for each row. Without `costs` the lengths are fixed,
        and the gain alone decides. If no draft pays, the choice is a plain step or a trial.
        """
        choices = [PLAIN._replace(speedup=min_speedup(batch_size)) if costs else PLAIN]
        for proposer, lengths in enumerate(self.lengths):
            gains = self._expected_gains(proposer, lookup_drafts.get(proposer))
            max_useful = len(gains) - 1
            if not max_useful:
                continue
            for length in lengths:
                cost = self.round_cost(proposer, length, costs) if costs else 1
                speedup = (1 + gains[min(length, max_useful)]) / cost
                choices.append(DraftChoice(speedup, proposer, length))
                if length >= max_useful:
                    break
        best = max(choices, key=lambda choice: choice.speedup)
        return self._trial_or_plain(costs, batch_size) if costs and not best.size else best

    def _expected_gains(
        self, proposer: int, lookup_drafts: Sequence[LookupDraft] | None
    ) -> list[float]:
        """Return the expected number of accepted tokens per row, for each draft length from 0 on.

        A lookup is judged by its actual `lookup_drafts`, and a drafter on the device by its past.
        """
        stats = self.stats[proposer]
        if lookup_drafts is None:
            accept_probs = stats.expected_acceptance(self.lengths[proposer][-1])
            return [0.0, *accumulate(accumulate(accept_probs, mul))]
        mean_survival = [0.0] * max(len(draft.tokens) for draft in lookup_drafts)
        for draft in lookup_drafts:
            survival = accumulate(map(stats.accept_prob, draft.confidence), mul)
            for depth, prob in enumerate(survival):
                mean_survival[depth] += prob / len(lookup_drafts)
        return [0.0, *accumulate(mean_survival)]

    def verify_cost(self, proposer: int, length: int, costs: Costs) -> float:
        """Return the cost of verifying a draft of this length, or all its nodes if it is a tree."""
        nodes = self.params[proposer].nodes if proposer in self.params else None
        return costs.verify[nodes if length and nodes else length]

    def round_cost(self, proposer: int, length: int, costs: Costs) -> float:
        """Return the cost of drafting and verifying `length` tokens. A lookup drafts for free."""
        draft_cost = costs.draft[proposer][length] if proposer in self.params else 0
        return self.verify_cost(proposer, length, costs) + draft_cost

    def _trial_or_plain(self, costs: Costs, batch_size: int) -> DraftChoice:
        """Return a short trial of a drafter that seems not to pay, if in budget, or a plain step.

        Only drafters that would pay at full acceptance are tried. Lookups need no trial.
        """
        self._trial_budget += TRIAL_SHARE
        threshold = min_speedup(batch_size)
        candidates = [
            proposer
            for proposer in self.params
            if any(
                1 + length > threshold * self.round_cost(proposer, length, costs)
                for length in self.lengths[proposer]
            )
        ]
        if not candidates or self._trial_budget <= 0:
            return PLAIN
        self._num_trials += 1
        proposer = candidates[self._num_trials % len(candidates)]
        return DraftChoice(1.0, proposer, self.lengths[proposer][0], trial=True)

    def charge_trial(
        self, trial: DraftChoice, seconds: float, accepted: Sequence[int], costs: Costs
    ) -> None:
        """Take a trial's cost, catching up included, from the trial budget, and add its gain."""
        # Charge at least the usual cost, or after the machine speeds up every trial would pay.
        cost = max(seconds / costs.step, self.round_cost(trial.proposer, trial.size, costs))
        # One trial of a batch teaches as much as many of one row, and only its slowest row's gain
        # is sure to count.
        budget = min(self._trial_budget, INITIAL_TRIAL_BUDGET / len(accepted))
        self._trial_budget = budget + 1 + min(accepted) - MIN_SPEEDUP * cost


class EarlyStop:
    """Follows one draft's confidence depth by depth, and ends it once more tokens would not pay.

    A trial, or a draft without `costs`, always keeps its `max_length`.
    """

    def __init__(
        self, policy: DraftPolicy, choice: DraftChoice, max_length: int, costs: Costs | None
    ) -> None:
        self.policy = policy
        self.choice = choice
        self.length = max_length
        """The best draft length, given the confidences so far."""
        self.observed: list[Sequence[float]] = []
        """For each depth so far, the confidence of each row."""
        allowed_lengths = (0, *policy.lengths[choice.proposer])
        self._lengths = [length for length in allowed_lengths if length <= max_length]
        self._costs = None if choice.trial else costs
        self._stats = policy.stats[choice.proposer]
        self._prior_accept_probs = self._stats.expected_acceptance(max_length)
        self._survival: list[float] = []
        """For each row, the probability that all of its tokens so far are accepted."""
        self._gains = [0.0]
        """The expected accepted tokens per row, for each length so far."""

    @property
    def wants_more(self) -> bool:
        """Whether the best draft length is greater than the depth observed so far."""
        return self.length > len(self.observed)

    def observe(self, confidences: Sequence[float]) -> bool:
        """Update `length` with each row's confidence at the next depth; return whether to go on."""
        previous = self._survival or [1.0] * len(confidences)
        self._survival = list(map(mul, previous, map(self._stats.accept_prob, confidences)))
        survivors = sum(self._survival)
        mean_survival = survivors / len(previous)
        self._stats.record_depth(len(self.observed), survivors, sum(previous))
        self.observed.append(confidences)
        self._gains.append(self._gains[-1] + mean_survival)
        if self._costs is not None:
            self.length = self._best_length(mean_survival, self._costs)
        return self.wants_more

    def _best_length(self, mean_survival: float, costs: Costs) -> int:
        """Return the draft length whose expected gain most exceeds the value of its time.

        `mean_survival` is the mean probability that a row accepts every token observed so far.
        """
        depth = len(self.observed)
        proposer = self.choice.proposer
        survival = accumulate(self._prior_accept_probs[depth:], mul, initial=mean_survival)
        gains = [*self._gains[:-2], *accumulate(survival, initial=self._gains[-2])]
        draft_costs = costs.draft[proposer]

        def net_gain(length: int) -> float:
            cost = (
                self.policy.verify_cost(proposer, length, costs) + draft_costs[max(length, depth)]
            )
            return gains[length] - self.choice.speedup * cost

        # Earlier tokens stay: this confidence depends on them, so using it to drop one would bias
        # the output.
        return max((length for length in self._lengths if length >= depth - 1), key=net_gain)
