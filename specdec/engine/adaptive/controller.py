"""One call's drafting: each round, ask the pacer, get the draft from the chosen part, and learn from the outcome."""

from collections.abc import Mapping, Sequence
from time import perf_counter

from specdec.drafters.lookup import Guess, Lookup
from specdec.drafters.ngram_index import NgramIndex, agreement
from specdec.engine.adaptive.costs import Costs
from specdec.engine.adaptive.policy import PLAIN, Choice, DraftPolicy, EarlyStop
from specdec.engine.runner import Batch, Lengths
from specdec.ops.verify import Draft


class Drafting:
    """`costs` are for each number of rows, from 1, and only `auto` has them."""

    def __init__(
        self, batch: Batch, lookups: Mapping[int, Lookup], policy: DraftPolicy, costs: Sequence[Costs]
    ) -> None:
        self.batch, self.lookups, self.policy, self.costs = batch, lookups, policy, costs
        self.choice = PLAIN
        """Of the latest round."""
        self._texts: dict[int, dict[int, NgramIndex]] = {}
        self._guesses: dict[int, list[Guess]] = {}
        self._cutoff: EarlyStop | None = None
        self._start = 0.0

    def open(self, row: int, tokens: Sequence[int]) -> None:
        self._texts[row] = {part: lookup.open(tokens) for part, lookup in self.lookups.items()}

    def move(self, source: int, destination: int) -> None:
        self._texts[destination] = self._texts.pop(source)

    def close(self, row: int, answer: Sequence[int]) -> None:
        del self._texts[row]
        for lookup in self.lookups.values():
            lookup.remember(answer)

    def draft(self, lengths: Lengths) -> Draft:
        self._start, self._cutoff = perf_counter(), None
        self._guesses = {
            part: [lookup.guess(self._texts[row][part], self.policy.lengths[part][-1]) for row in lengths]
            for part, lookup in self.lookups.items()
        }
        costs = self.costs[max(lengths)] if self.costs else None
        _, part, size, _ = self.choice = self.policy.choose(self._guesses, costs, len(lengths))
        if size and part not in self.lookups:
            return self._from_device(lengths, self.choice, costs)
        chains = {row: guess.tokens for row, guess in zip(lengths, self._guesses.get(part, ()), strict=False)}
        if self.batch.runners is None:
            size = min(size, max(map(len, chains.values()), default=0))
        return self.batch.given(lengths, chains, size)

    def _from_device(self, lengths: Lengths, choice: Choice, costs: Costs | None) -> Draft:
        params = self.batch.room.asks[choice.part]
        if not params.rated:
            return self.batch.draft(choice.part, lengths, params)
        # Outside a graph a draft can end at any depth, so it need not be planned short.
        if choice.trial or self.batch.runners is not None:
            params = params._replace(size=choice.size)
            costs = costs and costs._replace(
                draft={choice.part: [0.0] * (params.size + 1)}
            )  # Spent, however it is cut.
        cutoff = self._cutoff = EarlyStop(self.policy, choice, params.size, costs)

        def see(confidences: list[float]) -> bool:
            return cutoff.see([confidences[row] for row in lengths])

        draft = self.batch.draft(
            choice.part, lengths, params._replace(go_on=lambda confidence: see(confidence.tolist()))
        )
        assert draft.confidence is not None
        for confidences in draft.confidence.T.tolist()[len(cutoff.seen) :]:
            if not cutoff.open or not see(confidences):
                break
        return draft.cut(cutoff.length)

    def learn(self, emitted: Mapping[int, Sequence[int]], accepted: Sequence[int], timed: bool) -> None:
        """Both are in the order of the round's rows. A round that built a graph is not `timed`."""
        records, cutoff = self.policy.records, self._cutoff
        for index, (row, tokens) in enumerate(emitted.items()):
            for part, text in self._texts[row].items():
                # A guess passes just where it equals the answer, so it is judged even if it was not used.
                guess = self._guesses[part][index]
                records[part].learn(guess.confidence[: len(tokens)], agreement(guess.tokens, tokens))
                text.extend(tokens)
            if cutoff is not None:
                records[self.choice.part].learn([own[index] for own in cutoff.seen[: cutoff.length]], accepted[index])
        if self.choice.trial and timed:
            self.policy.charge(self.choice, perf_counter() - self._start, accepted, self.costs[max(emitted)])
