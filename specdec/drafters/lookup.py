"""Drafters that copy from this request or from earlier answers. They run on the host, between rounds."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from specdec.drafters.hooks import ProposerHooks
from specdec.drafters.lookup_cache import CacheWriter
from specdec.drafters.ngram_index import BREAK, NgramIndex, agreement

REMEMBERED_TOKENS = 100_000
"""Earlier answers are kept in two texts of this size, of which the older is dropped whole."""
EVEN_MATCH = 3
"""A match of this many tokens is taken to go on as often as not. The policy corrects that from experience."""
FAINTEST = 0.05
CACHE_THRESHOLDS = {4: (1, 0.5, 2, 0.66), 3: (1, 0.5, 2, 0.66), 2: (2, 0.5, 3, 0.66), 1: (2, 0.66, 4, 0.75)}
"""By order, the count and the share that a token needs in this request, then in earlier answers: llama.cpp's."""


class Guess(NamedTuple):
    tokens: list[int]
    confidence: list[float]
    """For each token, that it passes if those before it do."""


NOTHING = Guess([], [])
Rule = Callable[["Lookup", NgramIndex, int], Guess]


class Lookup(ProposerHooks):
    """`rule` matches keys of up to `n` tokens, and drafts up to `m`."""

    def __init__(self, rule: Rule, orders: Sequence[int], m: int, remembers: bool) -> None:
        self.rule, self.orders, self.n, self.longest, self.remembers = rule, orders, max(orders), m, remembers
        self.tuning: dict[str, int] = {}
        """The options of its rule that the user has set."""
        self.preloaded: list[NgramIndex] = []
        self.cache: CacheWriter | None = None
        """Saves the remembered answers for later processes."""
        self._recent: list[NgramIndex] = []

    @property
    def earlier(self) -> list[NgramIndex]:
        return self._recent + self.preloaded

    @property
    def has_memory(self) -> bool:
        """Whether it starts with more than a request's own text."""
        return bool(self.preloaded)

    def open(self, prompt: Sequence[int]) -> NgramIndex:
        return NgramIndex(self.orders, prompt)

    def guess(self, text: NgramIndex, size: int) -> Guess:
        return self.rule(self, text, min(size, self.longest))

    def remember(self, answer: Sequence[int]) -> None:
        if self.remembers:
            if not self._recent or len(self._recent[0].tokens) >= REMEMBERED_TOKENS:
                self._recent = [NgramIndex(self.orders), *self._recent[:1]]
            self._recent[0].extend([*answer, BREAK])
            if self.cache:
                self.cache.add([*answer, BREAK])

    def forget(self) -> None:
        """Back to what it was loaded with. Its file is left alone from here on, so a measurement teaches it nothing."""
        self._recent, self.cache = [], None


def _copy(tokens: list[int], matched: int) -> Guess:
    return Guess(tokens, [(matched + done) / (matched + done + EVEN_MATCH) for done in range(len(tokens))])


def latest(lookup: Lookup, text: NgramIndex, size: int) -> Guess:
    """Copy what followed the latest occurrence of the longest key."""
    places = text.longest_places(text.tokens)
    return _copy(text.following(places[-1], size), text.matched(places[-1], text.tokens)) if places else NOTHING


def _whole_runs(lookup: Lookup, text: NgramIndex) -> tuple[list[tuple[int, ...]], list[int]]:
    """The `m` tokens after each occurrence that has so many, and whatever follows the very latest."""
    places, m = text.places(text.tokens, lookup.n), lookup.longest
    runs = [text.tokens[place : place + m] for place in places]
    return [tuple(run) for run in runs if len(run) == m], runs[-1] if runs else []


def map_k(lookup: Lookup, text: NgramIndex, size: int) -> Guess:
    """Copy the latest whole run, but only as far as the run before the key's last use would have been accepted."""
    runs, last = _whole_runs(lookup, text)
    if len(runs) < lookup.tuning.get("min-hits", 1):
        return NOTHING
    before = runs[:-1] if len(last) == lookup.longest else runs
    cap = max(1, agreement(before[-1], last)) if before else size
    return _copy(list(runs[-1][: min(size, cap)]), lookup.n)


def map_k4v(lookup: Lookup, text: NgramIndex, size: int) -> Guess:
    """Of the key's four commonest runs, copy one that is twice as common as the others together."""
    runs, last = _whole_runs(lookup, text)
    counted = Counter(runs).most_common(4)
    if len(runs) < lookup.tuning.get("min-hits", 1) or counted[0][1] < 2 * sum(count for _, count in counted[1:]):
        return NOTHING
    run = counted[0][0]
    return _copy(list(run[: min(size, max(1, agreement(run, last)))]), lookup.n)


def mod(lookup: Lookup, text: NgramIndex, size: int) -> Guess:
    """Chain the latest next token of each key, from any request. Only a chain that nearly reaches `m` is drafted."""
    context, needed = text.tokens[-lookup.n :], lookup.tuning.get("n-min", lookup.longest * 3 // 4)
    start = len(context)
    while len(context) - start < max(size, needed):
        found = (own.tokens[place] for own in (text, *lookup.earlier) for place in own.places(context, lookup.n)[-1:])
        if (token := next(found, None)) is None:
            break
        context.append(token)
    return _copy(context[start : start + size], lookup.n) if len(context) - start >= needed else NOTHING


def cache(lookup: Lookup, text: NgramIndex, size: int) -> Guess:
    """Token by token, take the commonest follower of the longest key that has a clear one."""
    context, guess = text.tokens[-lookup.n :], Guess([], [])
    tries = [(own, order) for own in (text, *lookup.earlier) for order in reversed(text.orders)]
    while len(guess.tokens) < size:
        for own, order in tries:
            places, limits = own.places(context, order), CACHE_THRESHOLDS[min(order, 4)]
            least, share = limits[:2] if own is text else limits[2:]
            if len(places) >= least:
                ((token, count),) = Counter(own.tokens[place] for place in places).most_common(1)
                if count >= share * len(places):
                    break
        else:
            break
        context.append(token)
        guess.tokens.append(token)
        guess.confidence.append(count * order / (len(places) * order + EVEN_MATCH))
    return guess


def suffix(lookup: Lookup, text: NgramIndex, size: int) -> Guess:
    """Every occurrence of the longest suffix votes for what followed it, by the length of its match."""
    runs = [
        (own.following(place, size), own.matched(place, text.tokens))
        for own in (text, *lookup.earlier)
        for place in own.longest_places(text.tokens)
    ]
    guess, reach = Guess([], []), 1.0
    for done in range(size):
        votes: dict[int, int] = {}
        for run, matched in runs:
            if done < len(run):
                votes[run[done]] = votes.get(run[done], 0) + matched + done
        if not votes:
            break
        token = max(reversed(votes), key=votes.__getitem__)
        confidence = votes[token] / (sum(votes.values()) + EVEN_MATCH)
        if (reach := reach * confidence) < FAINTEST:
            break
        guess.tokens.append(token)
        guess.confidence.append(confidence)
        runs = [(run, matched) for run, matched in runs if run[done : done + 1] == [token]]
    return guess


class LookupVariant(NamedTuple):
    rule: Rule
    n: int
    m: int
    shortest: int | None = None
    """The shortest key, if keys below `n` are tried."""
    remembers: bool = False
    extra_option: str | None = None
    """The further option that its rule reads."""

    def build(self, n: int, m: int) -> Lookup:
        """Long keys are indexed only at powers of two, and at `n`."""
        orders = [k for k in range(min(self.shortest or n, n), n + 1) if k <= 4 or k == n or k.bit_count() == 1]
        return Lookup(self.rule, orders, m, self.remembers)


SUFFIX = LookupVariant(suffix, 16, 31, shortest=1, remembers=True)
NGRAMS = {
    "longest": LookupVariant(latest, 4, 31, shortest=2),
    "simple": LookupVariant(latest, 12, 48),
    "map-k": LookupVariant(map_k, 12, 48, extra_option="min-hits"),
    "map-k4v": LookupVariant(map_k4v, 12, 48, extra_option="min-hits"),
    "mod": LookupVariant(mod, 24, 64, remembers=True, extra_option="n-min"),
    "cache": LookupVariant(cache, 4, 8, shortest=1, remembers=True),
}
