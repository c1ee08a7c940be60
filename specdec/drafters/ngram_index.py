"""An index of where each n-gram occurred, so that a lookup's time is independent of text length."""

from collections.abc import Iterable, Sequence

MAX_OCCURRENCES = 8
"""How many of each n-gram's latest occurrences are kept."""
MAX_MATCH_LENGTH = 64
SEPARATOR = -1
"""The token between one output and the next."""


class NgramIndex:
    """A growing list of tokens, with the latest occurrences of its n-grams for each n in `orders`.

    An occurrence is recorded as the position of the token that follows it.
    """

    def __init__(self, orders: Sequence[int], tokens: Iterable[int] = ()) -> None:
        self.orders = sorted(orders)
        self.tokens: list[int] = []
        # Hashes and tuples of numbers, which the garbage collector need not traverse. A hash
        # collision only spoils a draft.
        self._positions: dict[int, tuple[int, ...]] = {}
        self.extend(tokens)

    def extend(self, new_tokens: Iterable[int]) -> None:
        """Append tokens, and index the n-grams that precede each of them but a separator."""
        tokens = self.tokens
        positions = self._positions
        max_order = self.orders[-1]
        for token in new_tokens:
            preceding = tuple(tokens[-max_order:]) if token != SEPARATOR else ()
            for order in self.orders:
                if order <= len(preceding):
                    key = hash(preceding[-order:])
                    positions[key] = (*positions.get(key, ())[1 - MAX_OCCURRENCES :], len(tokens))
            tokens.append(token)

    def find(self, context: Sequence[int], order: int) -> tuple[int, ...]:
        """Look up the last `order` tokens of `context` in the indexed text.

        Returns the position in that text just after each occurrence, oldest first.
        """
        if order > len(context):
            return ()
        return self._positions.get(hash(tuple(context[-order:])), ())

    def find_longest(self, context: Sequence[int]) -> tuple[int, ...]:
        """Return the positions that followed the longest indexed suffix of `context`, if any."""
        longest: tuple[int, ...] = ()
        for order in self.orders:
            positions = self.find(context, order)
            if not positions:
                break
            longest = positions
        return longest

    def match_length(self, position: int, context: Sequence[int]) -> int:
        """Count the tokens before `position` that match the end of `context`, up to a limit."""
        preceding = self.tokens[max(0, position - MAX_MATCH_LENGTH) : position]
        return common_prefix_length(reversed(preceding), reversed(context[-MAX_MATCH_LENGTH:]))

    def continuation(self, position: int, count: int) -> list[int]:
        """Return up to `count` tokens from `position` on, stopping at a separator.

        Tokens that reach the end of an unfinished text are repeated, as a loop would continue.
        """
        tokens = self.tokens[position : position + count]
        if SEPARATOR in tokens:
            return tokens[: tokens.index(SEPARATOR)]
        repeats = -(-count // len(tokens))
        return (tokens * repeats)[:count]


def common_prefix_length(first: Iterable[int], second: Iterable[int]) -> int:
    """Return the length of the common prefix of two token sequences."""
    length = 0
    for left, right in zip(first, second, strict=False):
        if left != right:
            break
        length += 1
    return length
