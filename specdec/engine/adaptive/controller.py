"""One round's drafting: ask the policy, run the proposer it chose, and learn from the result."""

from collections.abc import Mapping, Sequence
from time import perf_counter

from torch import Tensor

from specdec.drafters.lookup import Lookup, LookupDraft
from specdec.drafters.ngram_index import common_prefix_length
from specdec.engine.adaptive.costs import Costs
from specdec.engine.adaptive.policy import PLAIN, DraftChoice, DraftPolicy, EarlyStop
from specdec.engine.graph_runner import GraphModelRunner
from specdec.engine.requests import DraftPlan
from specdec.engine.runner import ModelRunner
from specdec.ops.verify import Draft


class DraftController:
    """Drafts one round for the runner's requests. Only `auto` has their batch's `costs`."""

    def __init__(
        self,
        runner: ModelRunner,
        lookups: Mapping[int, Lookup],
        policy: DraftPolicy,
        costs: Costs | None,
        plan: DraftPlan,
    ) -> None:
        self._runner = runner
        self._lookups = lookups
        self._policy = policy
        self._costs = costs
        self._p_min = plan.p_min
        self._n_min = plan.n_min
        self._graphs = isinstance(runner, GraphModelRunner)
        self._lookup_drafts: dict[int, list[LookupDraft]] = {}
        self._early_stop: EarlyStop | None = None
        self._start_time = perf_counter()
        self.choice = PLAIN

    def draft(self) -> Draft:
        """Let the policy set `choice`, and return that proposer's draft, which may be empty."""
        requests = self._runner.running
        for index, lookup in self._lookups.items():
            max_tokens = self._policy.lengths[index][-1]
            self._lookup_drafts[index] = [
                lookup.guess(running.ngram_indexes[index], max_tokens) for running in requests
            ]
        choice = self._policy.choose(self._lookup_drafts, self._costs, len(requests))
        self.choice = choice
        if choice.size and choice.proposer not in self._lookups:
            return self._draft_on_device(choice)
        chains = [draft.tokens for draft in self._lookup_drafts.get(choice.proposer, ())]
        length = choice.size
        if not self._graphs:
            length = min(length, max(map(len, chains), default=0))
        return self._runner.draft_from_chains(chains, length)

    def _draft_on_device(self, choice: DraftChoice) -> Draft:
        """Draft with a head or a model, and cut the draft where more tokens would not pay."""
        params = self._runner.shape.params[choice.proposer]
        if not params.needs_confidence:
            return self._runner.draft(choice.proposer, params)
        costs = self._costs
        # Outside a CUDA graph a draft can end at any depth, so only a graph or a trial is held to
        # the planned length.
        if choice.trial or self._graphs:
            params = params._replace(size=choice.size)
            if costs:
                # The drafting time is then spent wherever the draft is cut, so the cut ignores it.
                costs = costs._replace(draft={choice.proposer: [0.0] * (params.size + 1)})
        early_stop = EarlyStop(self._policy, choice, params.size, costs)
        self._early_stop = early_stop

        def should_continue(confidence: Tensor) -> bool:
            confidences = confidence.tolist()
            return early_stop.observe(confidences) and max(confidences) >= self._p_min

        draft = self._runner.draft(
            choice.proposer, params._replace(should_continue=should_continue)
        )
        assert draft.confidence is not None
        num_rows = len(self._runner.running)
        # The drafter does not report its last depth, and inside a graph it reports none.
        for confidences in draft.confidence[:num_rows].T.tolist()[len(early_stop.observed) :]:
            if not early_stop.wants_more or not early_stop.observe(confidences):
                break
        if not (self._p_min or self._n_min):
            return draft.cut(early_stop.length)
        above_p_min = (draft.confidence[:, : early_stop.length] >= self._p_min).cumprod(1).bool()
        valid = above_p_min & (above_p_min.sum(1, keepdim=True) >= self._n_min)
        length = early_stop.length if self._graphs else int(valid[:num_rows].sum(1).max())
        return draft._replace(valid=valid).cut(length)

    def learn(self, emitted: Sequence[Sequence[int]], accepted: Sequence[int], timed: bool) -> None:
        """Update the acceptance statistics and the lookups' indexes with each row's result.

        A round that captured a graph is not `timed`, and so is not charged to the trial budget.
        """
        stats = self._policy.stats
        early_stop = self._early_stop
        for row, (running, tokens) in enumerate(zip(self._runner.running, emitted, strict=True)):
            for index, ngram_index in running.ngram_indexes.items():
                # A lookup's tokens are accepted exactly where they equal the output, so its draft
                # can be scored even if it was not used.
                draft = self._lookup_drafts[index][row]
                stats[index].learn(
                    draft.confidence[: len(tokens)], common_prefix_length(draft.tokens, tokens)
                )
                ngram_index.extend(tokens)
            if early_stop is not None:
                confidences = [by_row[row] for by_row in early_stop.observed[: early_stop.length]]
                stats[self.choice.proposer].learn(confidences, accepted[row])
        if self.choice.trial and timed and self._costs is not None:
            seconds = perf_counter() - self._start_time
            self._policy.charge_trial(self.choice, seconds, accepted, self._costs)
