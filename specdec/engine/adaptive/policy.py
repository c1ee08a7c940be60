"""What a round decides before it drafts: which drafter runs, if any, and what time is worth.

Gains are accepted tokens per row, and costs are in plain decode steps. A sampled chain's length is
fixed here, before any of its tokens is known, so that no choice biases the output.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from specdec.engine.adaptive.acceptance import AcceptanceStats, DecayingRatio
from specdec.engine.adaptive.costs import Costs
from specdec.engine.adaptive.sizing import Prices

MIN_SPEEDUP = 1.03
"""Costs are measured with noise, so a draft must promise a little more than breaking even."""
MIN_BATCH_SPEEDUP = 1.15
"""Rows gain unevenly. A batch that no request joins ends with its slowest row, so there the mean
gain overstates the batch's."""
LOOKUP_LEAD = 2.0
"""A drafter whose tokens would join the lookups' sits a round out if they alone promise this many
times its speedup."""
TRIAL_SHARE = 0.01
"""The share of plain decoding time that goes into testing whether a drafter has become useful."""
INITIAL_TRIAL_BUDGET = 1.0
TRIAL_ACCEPTANCE = 0.85
"""A drafter is tried only if it would pay at this acceptance rate. One that needs more can gain
little, and a trial makes it catch up on every row."""
ROWS_PER_REST = 4
MAX_REST = 8
"""Lookups that did not pay rest for a round for every few rows, since their time grows with the
batch, but no longer than this."""
PRIOR_ROUNDS = 4
"""The expected speedup counts as this many rounds towards the recent one."""


class DraftChoice(NamedTuple):
    """The drafter on the device that runs in one round."""

    speedup: float
    """The expected speedup of its chain over a plain decode step."""
    proposer: int
    """Its index among the proposers."""
    size: int
    """The best length of that chain, or 0 if no drafter runs."""
    trial: bool = False
    """Whether the round only tests a drafter that does not seem to pay."""


PLAIN = DraftChoice(0.0, 0, 0)


class DraftPolicy:
    """Chooses each round's drafter and prices its work, from acceptance statistics and costs.

    `depths` has, for each drafter on the device, how deep it may draft, in ascending order. The
    `merged` ones add their tokens to the lookups', and any other replaces them. `sizes` has the
    numbers of tokens that a merged draft may have, ascending from 0.
    """

    def __init__(
        self, depths: Mapping[int, Sequence[int]], merged: Collection[int], sizes: Sequence[int]
    ) -> None:
        self.depths = depths
        self.sizes = sizes
        self.stats = {index: AcceptanceStats() for index in depths}
        self._merged = merged
        self._speedups = defaultdict[int, DecayingRatio](DecayingRatio)
        """The recent tokens for each unit of cost, by the batch size's power of two."""
        self._trial_budget = INITIAL_TRIAL_BUDGET
        self._num_trials = 0
        self._rest = 0

    def choose(self, lookup_speedup: float, costs: Costs | None, margin: float) -> DraftChoice:
        """Return the drafter and the depth with the highest expected speedup above `margin`.

        `lookup_speedup` is what this round's lookups promise alone. Without `costs` the depth is
        fixed, and the gain alone decides. If nothing pays, the choice is no drafter, or a trial.
        """
        best = PLAIN._replace(speedup=margin) if costs else PLAIN
        for proposer, depths in self.depths.items():
            accept_probs = self.stats[proposer].expected_acceptance(depths[-1])
            gains = [0.0, *accumulate(accumulate(accept_probs, mul))]
            for depth in depths:
                speedup = (1 + gains[depth]) / (costs.chain(proposer, depth) if costs else 1)
                if speedup > best.speedup:
                    best = DraftChoice(speedup, proposer, depth)
        lead = LOOKUP_LEAD if best.size and best.proposer in self._merged else 1
        if lookup_speedup > lead * best.speedup:
            return PLAIN
        return self._trial_or_plain(costs, margin) if costs and not best.size else best

    def prices(
        self, choice: DraftChoice, costs: Costs | None, batch_size: int, margin: float
    ) -> Prices:
        """Convert the round's costs to tokens, at the speed of recent rounds of such a batch."""
        if costs is None:
            return Prices(dict.fromkeys(self.sizes, 0.0))
        recent = self._speedups[batch_size.bit_length()]
        rate = max(margin, recent.estimate(max(margin, choice.speedup), PRIOR_ROUNDS))
        verify = {size: rate * (costs.verify[size] - 1) + margin - 1 for size in self.sizes}
        verify[0] = 0.0
        if not choice.size:
            return Prices(verify)
        draft_pass, widening = costs.further_pass(choice.proposer)
        return Prices(verify, rate * draft_pass, rate * widening)

    def record_round(self, emitted: Sequence[Sequence[int]], cost: float) -> None:
        """Count each row's emitted tokens and the round's cost towards the recent speed."""
        tokens = sum(map(len, emitted)) / len(emitted)
        self._speedups[len(emitted).bit_length()].add(tokens, cost)

    def consults_lookups(self) -> bool:
        """Return whether the lookups guess in this round, and count it towards their rest."""
        self._rest -= 1
        return self._rest < 0

    def rest_lookups(self, batch_size: int) -> None:
        """Let the lookups sit out the next few rounds of a batch, since they did not pay."""
        self._rest = min(batch_size // ROWS_PER_REST, MAX_REST)

    def _trial_or_plain(self, costs: Costs, margin: float) -> DraftChoice:
        """Return a short trial of a drafter that seems not to pay, if in budget, or no drafter.

        Only drafters that would pay at `TRIAL_ACCEPTANCE` are tried. Lookups need no trial.
        """
        self._trial_budget += TRIAL_SHARE
        if self._trial_budget <= 0:
            return PLAIN
        candidates = [
            proposer
            for proposer, depths in self.depths.items()
            if any(_best_case(depth) > margin * costs.chain(proposer, depth) for depth in depths)
        ]
        if not candidates:
            return PLAIN
        self._num_trials += 1
        proposer = candidates[self._num_trials % len(candidates)]
        return DraftChoice(1.0, proposer, self.depths[proposer][0], trial=True)

    def charge_trial(
        self, trial: DraftChoice, seconds: float, accepted: Sequence[int], costs: Costs
    ) -> None:
        """Take a trial's cost, catching up included, from the trial budget, and add its gain."""
        # Charge at least the usual cost, or after the machine speeds up every trial would pay.
        cost = max(seconds / costs.step, costs.chain(trial.proposer, trial.size))
        # One trial of a batch teaches as much as many of one row, and only its slowest row's gain
        # is sure to count.
        budget = min(self._trial_budget, INITIAL_TRIAL_BUDGET / len(accepted))
        self._trial_budget = budget + 1 + min(accepted) - MIN_SPEEDUP * cost


def _best_case(depth: int) -> float:
    """Return the accept length of a chain of `depth` draft tokens at `TRIAL_ACCEPTANCE`."""
    return (1 - TRIAL_ACCEPTANCE ** (depth + 1)) / (1 - TRIAL_ACCEPTANCE)
