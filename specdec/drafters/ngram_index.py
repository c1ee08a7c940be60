"""Tokens with an index of where each n-gram occurred, so that a lookup takes the same time however long the text is."""

from collections.abc import Iterable, Sequence

MAX_OCCURRENCES = 8
LONGEST_MATCH = 64
BREAK = -1
"""Between one answer and the next."""


class NgramIndex:
    """A place is the position that follows an occurrence. The latest few are kept, for n-grams of these `orders`."""

    def __init__(self, orders: Sequence[int], tokens: Iterable[int] = ()) -> None:
        self.orders = sorted(orders)
        self.tokens: list[int] = []
        # Hashes and tuples of numbers, which the garbage collector need not walk. A collision only spoils a draft.
        self._places: dict[int, tuple[int, ...]] = {}
        self.extend(tokens)

    def extend(self, tokens: Iterable[int]) -> None:
        own, places, longest = self.tokens, self._places, self.orders[-1]
        for token in tokens:
            tail = tuple(own[-longest:]) if token != BREAK else ()
            for order in self.orders:
                if order <= len(tail):
                    key = hash(tail[-order:])
                    places[key] = (*places.get(key, ())[1 - MAX_OCCURRENCES :], len(own))
            own.append(token)

    def places(self, context: Sequence[int], order: int) -> tuple[int, ...]:
        """Where the last `order` tokens of `context` occurred, the latest last."""
        return self._places.get(hash(tuple(context[-order:])), ()) if order <= len(context) else ()

    def longest_places(self, context: Sequence[int]) -> tuple[int, ...]:
        found: tuple[int, ...] = ()
        for order in self.orders:
            if not (places := self.places(context, order)):
                break
            found = places
        return found

    def matched(self, place: int, context: Sequence[int]) -> int:
        """How many tokens before `place` equal the last of `context`."""
        before = self.tokens[max(0, place - LONGEST_MATCH) : place]
        return agreement(reversed(before), reversed(context[-LONGEST_MATCH:]))

    def following(self, place: int, count: int) -> list[int]:
        """A copy that reaches the end of an unfinished text goes on with itself, as a loop would."""
        run = self.tokens[place : place + count]
        return run[: run.index(BREAK)] if BREAK in run else (run * -(-count // len(run)))[:count]


def agreement(first: Iterable[int], second: Iterable[int]) -> int:
    count = 0
    for one, other in zip(first, second, strict=False):
        if one != other:
            break
        count += 1
    return count
