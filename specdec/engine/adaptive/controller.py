"""Each round's drafting: ask the policy, get the draft from the part that it chose, and learn from the outcome."""

from collections.abc import Mapping, Sequence
from time import perf_counter

from specdec.drafters.lookup import Guess, Lookup
from specdec.drafters.ngram_index import agreement
from specdec.engine.adaptive.costs import Costs
from specdec.engine.adaptive.policy import PLAIN, DraftChoice, DraftPolicy, EarlyStop
from specdec.engine.graph_runner import GraphModelRunner
from specdec.engine.requests import DraftPlan
from specdec.engine.runner import ModelRunner
from specdec.ops.verify import Draft


class DraftController:
    """Drafts one round for the runner's requests. `costs` are those of their batch, and only `auto` has them."""

    def __init__(
        self,
        runner: ModelRunner,
        lookups: Mapping[int, Lookup],
        policy: DraftPolicy,
        costs: Costs | None,
        plan: DraftPlan,
    ) -> None:
        self._runner, self._lookups, self._policy, self._costs = runner, lookups, policy, costs
        self._p_min, self._n_min = plan.p_min, plan.n_min
        self._graphs = isinstance(runner, GraphModelRunner)
        self._guesses: dict[int, list[Guess]] = {}
        self._early_stop: EarlyStop | None = None
        self._start = perf_counter()
        self.choice = PLAIN

    def draft(self) -> Draft:
        running = self._runner.running
        self._guesses = {
            part: [lookup.guess(each.indexes[part], self._policy.lengths[part][-1]) for each in running]
            for part, lookup in self._lookups.items()
        }
        _, part, size, _ = self.choice = self._policy.choose(self._guesses, self._costs, len(running))
        if size and part not in self._lookups:
            return self._from_device(self.choice)
        chains = [guess.tokens for guess in self._guesses.get(part, ())]
        if not self._graphs:
            size = min(size, max(map(len, chains), default=0))
        return self._runner.as_draft(chains, size)

    def _from_device(self, choice: DraftChoice) -> Draft:
        """Draft with a head or a model, and cut the draft where its confidence stops paying for more."""
        params, costs, rows = self._runner.shape.params[choice.part], self._costs, len(self._runner.running)
        if not params.rated:
            return self._runner.draft(choice.part, params)
        # Outside a graph a draft can end at any depth, so only a graph or a trial is held to the planned length.
        if choice.trial or self._graphs:
            params = params._replace(size=choice.size)
            # Its drafting time is then spent wherever it is cut, so that time has no say in the cut.
            costs = costs and costs._replace(draft={choice.part: [0.0] * (params.size + 1)})
        stop = self._early_stop = EarlyStop(self._policy, choice, params.size, costs)
        params = params._replace(go_on=lambda confidence: self._goes_on(stop, confidence.tolist()))
        draft = self._runner.draft(choice.part, params)
        assert draft.confidence is not None
        for confidences in draft.confidence[:rows].T.tolist()[len(stop.seen) :]:
            if not stop.open or not stop.see(confidences):
                break
        if not (self._p_min or self._n_min):
            return draft.cut(stop.length)
        likely = (draft.confidence[:, : stop.length] >= self._p_min).cumprod(1).bool()
        valid = likely & (likely.sum(1, keepdim=True) >= self._n_min)
        length = stop.length if self._graphs else int(valid[:rows].sum(1).max())
        return draft._replace(valid=valid).cut(length)

    def _goes_on(self, stop: EarlyStop, confidences: list[float]) -> bool:
        return stop.see(confidences) and max(confidences) >= self._p_min

    def learn(self, emitted: Sequence[Sequence[int]], accepted: Sequence[int], timed: bool) -> None:
        """Update the statistics and the lookups' indexes with each row's outcome.

        A round that captured a graph is not `timed`, and so does not count against the time for trials.
        """
        stats, stop = self._policy.stats, self._early_stop
        for row, (running, tokens) in enumerate(zip(self._runner.running, emitted, strict=True)):
            for part, index in running.indexes.items():
                # A guess passes just where it equals the answer, so it is judged even if it was not used.
                guess = self._guesses[part][row]
                stats[part].learn(guess.confidence[: len(tokens)], agreement(guess.tokens, tokens))
                index.extend(tokens)
            if stop is not None:
                stats[self.choice.part].learn([depth[row] for depth in stop.seen[: stop.length]], accepted[row])
        if self.choice.trial and timed and self._costs is not None:
            self._policy.charge(self.choice, perf_counter() - self._start, accepted, self._costs)
