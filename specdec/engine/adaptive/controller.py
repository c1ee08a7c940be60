"""One round's drafting: gather the proposers' candidates, keep the best tree, and learn from it.

A merged tree holds no sampled token, and is accepted only as far as it matches the target's own
choices. So however it is chosen, the output is that of plain decoding.
"""

from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import NamedTuple

from specdec.drafters.expansion import tree_width
from specdec.drafters.interface import DraftParams
from specdec.drafters.lookup import Lookup
from specdec.engine.adaptive.calibration import Calibration
from specdec.engine.adaptive.candidates import CandidateTree
from specdec.engine.adaptive.costs import Costs
from specdec.engine.adaptive.policy import PLAIN, DraftPolicy
from specdec.engine.adaptive.sizing import Prices, TreeGrower, best_size
from specdec.engine.graph_runner import GraphModelRunner
from specdec.engine.requests import DraftPlan
from specdec.engine.runner import ModelRunner
from specdec.ops.verify import Draft

MIN_SURVIVAL = 0.01
"""Under `auto`, a candidate that is less likely than this is not worth the host's time."""
SECOND_CHOICE_GAIN = 0.1
"""About what each depth's second-best token adds to a chain's accept length."""


class Drafting(NamedTuple):
    """What the rounds of one draft plan share, and learn in."""

    plan: DraftPlan
    lookups: Mapping[int, Lookup]
    policy: DraftPolicy
    calibrations: Mapping[bool, Calibration]
    """By whether a request is greedy."""


class DraftController:
    """Drafts one round for the runner's requests.

    Only `auto` has their batch's `costs`, and then a draft must promise a speedup of `margin`.
    """

    def __init__(
        self, runner: ModelRunner, drafting: Drafting, costs: Costs | None, margin: float
    ) -> None:
        self._runner = runner
        self._plan, self._lookups, self._policy, self._calibrations = drafting
        self._costs = costs
        self._margin = margin
        self._graphs = isinstance(runner, GraphModelRunner)
        # The tokens that a grammar forces can lengthen only a chain.
        self._branches = runner.shape.branches and bool(
            self._plan.tree_nodes or not any(each.request.matcher for each in runner.running)
        )
        self._trees: list[CandidateTree] = []
        self._choice = PLAIN
        self._merges = True
        self._size = 0
        self._widths: list[int] = []
        """How many nodes of each depth the drafter has expanded."""
        self._next_draft: DraftParams | None = None
        """What a graph is to draft for the next round, once it has verified this one."""
        self._start_time = perf_counter()

    def draft(self) -> Draft:
        """Return the round's draft, which may be a tree, a chain or empty."""
        runner, policy = self._runner, self._policy
        consults = bool(self._lookups) and policy.consults_lookups()
        lookup_speedup = self._add_lookups() if consults else 0.0
        choice = self._choice = policy.choose(lookup_speedup, self._costs, self._margin)
        if choice.size and choice.proposer not in runner.shape.merged:
            return self._draft_alone()
        if not (choice.size or consults):
            return runner.draft_from_host([], 0)
        prices = policy.prices(choice, self._costs, len(runner.running), self._margin)
        if choice.size:
            self._add_drafter(prices)
        most = max(len(tree.ranked()) for tree in self._trees)
        if self._costs:
            self._size = best_size(self._trees, prices.verify).size
        elif most:
            self._size = policy.sizes[-1] if self._graphs else min(most, policy.sizes[-1])
        if self._costs and not (self._size or choice.size):
            policy.rest_lookups(len(runner.running))
        rows = [tree.best(self._size) for tree in self._trees]
        if self._next_draft and isinstance(runner, GraphModelRunner):
            runner.draft_ahead(choice.proposer, self._next_draft, rows)
        return runner.draft_from_host(rows, self._size)

    def _start_trees(self) -> list[CandidateTree]:
        """Return each request's tree of candidates, which is empty at first."""
        if not self._trees:
            floor = MIN_SURVIVAL if self._costs else 0.0
            for running in self._runner.running:
                calibration = self._calibrations[running.request.params.sampling.greedy]
                self._trees.append(CandidateTree(calibration, floor, self._branches))
        return self._trees

    def _add_lookups(self) -> float:
        """Add every lookup's guesses to the trees, and return the speedup that they promise."""
        runner, costs = self._runner, self._costs
        max_depth = min(runner.shape.max_depth, self._policy.sizes[-1])
        for running, tree in zip(runner.running, self._start_trees(), strict=True):
            request = running.request
            for index, lookup in self._lookups.items():
                ngram_index = running.ngram_indexes[index]
                num_indexed = len(ngram_index.tokens) - len(request.prompt_ids)
                ngram_index.extend(request.output.token_ids[num_indexed:])
                tree.add_lookup(index, lookup.guess(ngram_index, max_depth))
        if not self._policy.depths:
            return 0.0  # There is no drafter to compare them with.
        prices = self._policy.prices(PLAIN, costs, len(runner.running), self._margin)
        size, gain, _ = best_size(self._trees, prices.verify)
        return (1 + gain) / (costs.verify[size] if costs else 1)

    def _add_drafter(self, prices: Prices) -> None:
        """Run the chosen drafter, and add its tokens to the trees."""
        runner, choice = self._runner, self._choice
        index = choice.proposer
        trees = self._start_trees()
        params = runner.shape.params[index]
        grower = None
        if self._graphs:
            # A graph's shape is settled before it runs.
            nodes = params.nodes if self._branches and self._siblings_pay(prices) else None
            params = params._replace(size=choice.size, nodes=nodes)
            self._next_draft = None if choice.trial else params
        elif self._costs or len(runner.drafters) + len(self._lookups) > 1:
            max_width = tree_width(params.nodes if self._branches else None)
            accept_probs = self._policy.stats[index].expected_acceptance(params.size)
            grower = TreeGrower(trees, index, prices, max_width, accept_probs)
            params = params._replace(
                size=choice.size if choice.trial else params.size, steer=grower
            )
        for tree, row in zip(trees, runner.candidates(index, params), strict=True):
            tree.add_draft(index, *row)
        self._widths = grower.widths if grower and grower.widths else [1] * params.size

    def _siblings_pay(self, prices: Prices) -> bool:
        """Return whether verifying is so cheap that a tree of the chosen depth beats its chain."""
        depth = self._choice.size
        *_, chain = (size for size in prices.verify if size <= depth)
        tree = next((size for size in prices.verify if size > 2 * depth), self._policy.sizes[-1])
        extra_price = prices.verify[tree] - prices.verify[chain]
        return extra_price <= SECOND_CHOICE_GAIN * (tree - chain)

    def _draft_alone(self) -> Draft:
        """Draft with a drafter whose tokens cannot be merged; the draft stays on the device."""
        plan, choice = self._plan, self._choice
        self._merges = False
        params = self._runner.shape.params[choice.proposer]._replace(size=choice.size)
        if plan.p_min:
            params = params._replace(
                should_continue=lambda confidence: max(confidence.tolist()) >= plan.p_min
            )
        draft = self._runner.draft(choice.proposer, params)
        length = draft.tokens.shape[1]
        if plan.p_min or plan.n_min:
            assert draft.confidence is not None
            above_p_min = (draft.confidence >= plan.p_min).cumprod(1).bool()
            valid = above_p_min & (above_p_min.sum(1, keepdim=True) >= plan.n_min)
            draft = draft._replace(valid=valid)
            length = length if self._graphs else int(valid.sum(1).max())
        self._size = length
        self._widths = [1] * length
        return draft.cut(length) if params.needs_confidence else draft

    def learn(self, emitted: Sequence[Sequence[int]], accepted: Sequence[int], timed: bool) -> None:
        """Update the statistics and the calibration with each row's result.

        A round that captured a graph is not `timed`, and so is not charged to the trial budget.
        """
        choice, costs = self._choice, self._costs
        if not costs and len(self._runner.drafters) + len(self._lookups) < 2:
            return  # Nothing is ever chosen.
        # A candidate is accepted exactly where it equals the output, so it teaches even if it was
        # not verified.
        for tree, tokens in zip(self._trees, emitted, strict=False):
            tree.learn(tokens)
        if choice.size:
            self._policy.stats[choice.proposer].learn(self._outcomes(emitted, accepted))
        if costs:
            drafting = costs.drafting(choice.proposer, self._widths)
            self._policy.record_round(emitted, costs.verify[self._size] + drafting)
            if choice.trial and timed:
                seconds = perf_counter() - self._start_time
                self._policy.charge_trial(choice, seconds, accepted, costs)

    def _outcomes(
        self, emitted: Sequence[Sequence[int]], accepted: Sequence[int]
    ) -> list[list[bool]]:
        """Return, for each row and each depth that it reached, if the drafter's best was right."""
        if self._merges:
            return list(map(CandidateTree.drafter_outcomes, self._trees, emitted))
        return [([True] * count + [False])[: self._size] for count in accepted]

    def proposers(self, emitted: Sequence[Sequence[int]]) -> list[int]:
        """Return the proposer that each row's round is credited to.

        In a merged tree, that is the one that gave the last accepted token, or else the likeliest.
        """
        if not (self._merges and self._size):
            return [self._choice.proposer] * len(emitted)
        return [
            tree.proposer_of(tokens[:-1]) for tree, tokens in zip(self._trees, emitted, strict=True)
        ]
