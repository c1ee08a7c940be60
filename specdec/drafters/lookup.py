"""N-gram and suffix lookups, which copy their drafts from the request or from earlier outputs.

They run on the host, between rounds. A key is the last n tokens of the request.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from specdec.drafters.hooks import ProposerHooks
from specdec.drafters.lookup_cache import CacheWriter
from specdec.drafters.ngram_index import SEPARATOR, NgramIndex, common_prefix_length

REMEMBERED_TOKENS = 100_000
"""Earlier outputs are kept in two indexes of this size, of which the older is dropped whole."""
EVEN_ODDS_MATCH = 3
"""The match length that is assumed to continue half of the time. The policy corrects this."""
MIN_SUFFIX_PROB = 0.05
"""A suffix draft ends where the estimated probability of its acceptance falls below this."""
CACHE_THRESHOLDS = {
    4: (1, 0.5, 2, 0.66),
    3: (1, 0.5, 2, 0.66),
    2: (2, 0.5, 3, 0.66),
    1: (2, 0.66, 4, 0.75),
}
"""llama.cpp's thresholds for `ngram:cache`, by key length: the minimum occurrences of the key and
share of the token within the request, and then the same two in earlier outputs."""


class LookupDraft(NamedTuple):
    """The chain of tokens that a lookup proposes for one request."""

    tokens: list[int]
    confidence: list[float]
    """For each token, the estimated probability that it is accepted if those before it are."""


NO_DRAFT = LookupDraft([], [])
LookupRule = Callable[["Lookup", NgramIndex, int], LookupDraft]
"""Takes the lookup, the index of the request's tokens and the maximum draft length."""


class Lookup(ProposerHooks):
    """A proposer whose `rule` matches keys of the lengths in `orders`, and drafts up to `m` tokens.

    If it `remembers`, it also searches the outputs of earlier requests.
    """

    def __init__(self, rule: LookupRule, orders: Sequence[int], m: int, remembers: bool) -> None:
        self.rule = rule
        self.orders = orders
        self.n = max(orders)
        self.longest = m
        self.remembers = remembers
        self.tuning: dict[str, int] = {}
        """The options of its rule that the user has set."""
        self.preloaded: list[NgramIndex] = []
        """The indexes of its cache file and its corpus."""
        self.cache: CacheWriter | None = None
        """Saves the remembered outputs for later processes."""
        self._recent: list[NgramIndex] = []

    @property
    def shared_indexes(self) -> list[NgramIndex]:
        """The indexes that all requests search: recent outputs first, then the preloaded text."""
        return self._recent + self.preloaded

    @property
    def has_memory(self) -> bool:
        """Whether it was preloaded with a corpus or a cache file."""
        return bool(self.preloaded)

    def open(self, prompt: Sequence[int]) -> NgramIndex:
        """Build the n-gram index of a new request's tokens."""
        return NgramIndex(self.orders, prompt)

    def guess(self, index: NgramIndex, max_tokens: int) -> LookupDraft:
        """Propose up to `max_tokens` tokens to continue the request whose tokens `index` holds."""
        return self.rule(self, index, min(max_tokens, self.longest))

    def remember(self, output_ids: Sequence[int]) -> None:
        """Add a finished output to the shared indexes and the cache file, if it `remembers`."""
        if not self.remembers:
            return
        if not self._recent or len(self._recent[0].tokens) >= REMEMBERED_TOKENS:
            self._recent = [NgramIndex(self.orders), *self._recent[:1]]
        tokens = [*output_ids, SEPARATOR]
        self._recent[0].extend(tokens)
        if self.cache:
            self.cache.add(tokens)

    def forget(self) -> None:
        """Drop the remembered outputs, keeping the preloaded text, and stop writing the cache file.

        An evaluation therefore never changes the file.
        """
        self._recent = []
        self.cache = None


def _with_confidence(tokens: list[int], match_length: int) -> LookupDraft:
    """Return a draft of `tokens`, whose confidence grows with the length of the match so far."""
    lengths = range(match_length, match_length + len(tokens))
    return LookupDraft(tokens, [length / (length + EVEN_ODDS_MATCH) for length in lengths])


def propose_latest(lookup: Lookup, index: NgramIndex, max_tokens: int) -> LookupDraft:
    """Propose the tokens that followed the latest occurrence of the longest matching key."""
    positions = index.find_longest(index.tokens)
    if not positions:
        return NO_DRAFT
    tokens = index.continuation(positions[-1], max_tokens)
    return _with_confidence(tokens, index.match_length(positions[-1], index.tokens))


def _key_continuations(
    lookup: Lookup, index: NgramIndex
) -> tuple[list[tuple[int, ...]], list[int]]:
    """Return the key's continuations that have all `m` tokens, and its latest one of any length."""
    m = lookup.longest
    positions = index.find(index.tokens, lookup.n)
    continuations = [index.tokens[position : position + m] for position in positions]
    complete = [tuple(tokens) for tokens in continuations if len(tokens) == m]
    return complete, continuations[-1] if continuations else []


def propose_map_k(lookup: Lookup, index: NgramIndex, max_tokens: int) -> LookupDraft:
    """Propose the key's latest full continuation, as llama.cpp's `ngram-map-k` does.

    It is cut to the length at which the key's previous draft would have been accepted.
    """
    complete, newest = _key_continuations(lookup, index)
    if len(complete) < lookup.tuning.get("min-hits", 1):
        return NO_DRAFT
    older = complete[:-1] if len(newest) == lookup.longest else complete
    last_accepted = max(1, common_prefix_length(older[-1], newest)) if older else max_tokens
    return _with_confidence(list(complete[-1][: min(max_tokens, last_accepted)]), lookup.n)


def propose_map_k4v(lookup: Lookup, index: NgramIndex, max_tokens: int) -> LookupDraft:
    """Propose the key's commonest continuation, if twice as common as the next three together.

    It is cut where it departs from the key's latest continuation. This is llama.cpp's rule.
    """
    complete, newest = _key_continuations(lookup, index)
    if len(complete) < lookup.tuning.get("min-hits", 1):
        return NO_DRAFT
    (commonest, count), *rivals = Counter(complete).most_common(4)
    if count < 2 * sum(rival_count for _, rival_count in rivals):
        return NO_DRAFT
    length = min(max_tokens, max(1, common_prefix_length(commonest, newest)))
    return _with_confidence(list(commonest[:length]), lookup.n)


def propose_mod(lookup: Lookup, index: NgramIndex, max_tokens: int) -> LookupDraft:
    """Propose, token by token, whatever last followed the key in this or an earlier request.

    Nothing is proposed unless the chain reaches `n-min` tokens, by default three quarters of `m`.
    """
    context = index.tokens[-lookup.n :]
    min_tokens = lookup.tuning.get("n-min", lookup.longest * 3 // 4)
    sources = (index, *lookup.shared_indexes)
    start = len(context)
    while len(context) - start < max(max_tokens, min_tokens):
        for source in sources:
            positions = source.find(context, lookup.n)
            if positions:
                context.append(source.tokens[positions[-1]])
                break
        else:
            break
    if len(context) - start < min_tokens:
        return NO_DRAFT
    return _with_confidence(context[start : start + max_tokens], lookup.n)


def propose_cache(lookup: Lookup, index: NgramIndex, max_tokens: int) -> LookupDraft:
    """Propose, token by token, the commonest next token of the longest key that has a clear one.

    A token is clear if it meets `CACHE_THRESHOLDS`. The request is searched before earlier outputs.
    """
    context = index.tokens[-lookup.n :]
    draft = LookupDraft([], [])
    sources = (index, *lookup.shared_indexes)
    searches = [(source, order) for source in sources for order in reversed(index.orders)]
    while len(draft.tokens) < max_tokens:
        for source, order in searches:
            positions = source.find(context, order)
            thresholds = CACHE_THRESHOLDS[min(order, 4)]
            min_occurrences, min_share = thresholds[:2] if source is index else thresholds[2:]
            if len(positions) >= min_occurrences:
                counts = Counter(source.tokens[position] for position in positions)
                token, count = counts.most_common(1)[0]
                if count >= min_share * len(positions):
                    break
        else:
            break
        context.append(token)
        draft.tokens.append(token)
        draft.confidence.append(count * order / (len(positions) * order + EVEN_ODDS_MATCH))
    return draft


def propose_suffix(lookup: Lookup, index: NgramIndex, max_tokens: int) -> LookupDraft:
    """Propose tokens by a vote among the occurrences of the request's longest matching suffix.

    Each occurrence votes for the token that followed it, weighted by the length of its match.
    """
    candidates = [
        (source.continuation(position, max_tokens), source.match_length(position, index.tokens))
        for source in (index, *lookup.shared_indexes)
        for position in source.find_longest(index.tokens)
    ]
    draft = LookupDraft([], [])
    chain_prob = 1.0
    for depth in range(max_tokens):
        votes: dict[int, int] = {}
        for tokens, match_length in candidates:
            if depth < len(tokens):
                votes[tokens[depth]] = votes.get(tokens[depth], 0) + match_length + depth
        if not votes:
            break
        winner = max(reversed(votes), key=votes.__getitem__)
        confidence = votes[winner] / (sum(votes.values()) + EVEN_ODDS_MATCH)
        chain_prob *= confidence
        if chain_prob < MIN_SUFFIX_PROB:
            break
        draft.tokens.append(winner)
        draft.confidence.append(confidence)
        candidates = [
            (tokens, match_length)
            for tokens, match_length in candidates
            if tokens[depth : depth + 1] == [winner]
        ]
    return draft


class LookupVariant(NamedTuple):
    """A named kind of lookup: its rule, with its default key length `n` and draft length `m`."""

    rule: LookupRule
    n: int
    m: int
    shortest_key: int | None = None
    """The shortest key length, if keys shorter than `n` are tried."""
    remembers: bool = False
    """Whether it also searches earlier outputs."""
    extra_option: str | None = None
    """The name of the further option that its rule reads."""

    def build(self, n: int, m: int) -> Lookup:
        """Create a lookup of this variant, with keys of up to `n` tokens and drafts of up to `m`.

        Keys longer than 4 are indexed only at powers of two, and at `n`.
        """
        lengths = range(min(self.shortest_key or n, n), n + 1)
        orders = [order for order in lengths if order <= 4 or order == n or order.bit_count() == 1]
        return Lookup(self.rule, orders, m, self.remembers)


SUFFIX = LookupVariant(propose_suffix, 16, 31, shortest_key=1, remembers=True)
NGRAMS = {
    "longest": LookupVariant(propose_latest, 4, 31, shortest_key=2),
    "simple": LookupVariant(propose_latest, 12, 48),
    "map-k": LookupVariant(propose_map_k, 12, 48, extra_option="min-hits"),
    "map-k4v": LookupVariant(propose_map_k4v, 12, 48, extra_option="min-hits"),
    "mod": LookupVariant(propose_mod, 24, 64, remembers=True, extra_option="n-min"),
    "cache": LookupVariant(propose_cache, 4, 8, shortest_key=1, remembers=True),
}
