"""Who holds each block of the KV cache, and the prefix cache that finds blocks again by their tokens.

A head's slot at position t is computed from token t + 1 as well. So a position is known by every token up to and
including the next one, and all that is stored for it can then be shared: the target's keys and values, its features,
and the drafters' keys and values.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from specdec.drafters.ngram_index import agreement
from specdec.ops.kv_cache import BLOCK_SIZE, NULL_BLOCK

SHORTEST_MATCH = 8
"""Computing fewer tokens than this is cheaper than copying their block."""
BY_TOKENS = attrgetter("tokens")


@dataclass(eq=False)
class KVCacheBlock:
    """A block in use. Once it is published, it is also a node in the tree of cached prefixes."""

    id: int
    holders: int = 1
    parent: "KVCacheBlock | None" = field(default=None, repr=False)
    """None until it is published."""
    tokens: tuple[int, ...] = ()
    """The tokens at its published positions, and the one after them."""
    drafted: int = 0
    """How many of those positions every drafter has read."""
    summarised: bool = False
    """Whether it is whole and has its summary for sparse attention."""
    children: list["KVCacheBlock"] = field(default_factory=list, repr=False)
    """Sorted by their tokens."""


class Match(NamedTuple):
    """The cached start of some tokens."""

    shared: list[KVCacheBlock]
    """Whole blocks, which a request uses where they are."""
    partial: KVCacheBlock | None
    """The block that holds the rest of the match. A request that writes after it needs a copy."""
    length: int
    drafted: int
    """How many of the positions every drafter has read."""


class BlockPool:
    """Hands out `size` blocks. A published block that nobody holds stays cached until its place is needed."""

    def __init__(self, size: int) -> None:
        self.size = 0
        self._free: list[int] = []
        self._unheld: OrderedDict[KVCacheBlock, None] = OrderedDict()
        """The least recently used come first, and so every block comes before its parent."""
        self._root = KVCacheBlock(NULL_BLOCK)
        self.grow(size)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._unheld)

    @property
    def held(self) -> int:
        return self.size - self.available

    def grow(self, size: int) -> None:
        self._free[:0] = range(size, self.size, -1)  # Ids start at 1, after the null block.
        self.size = max(size, self.size)

    def allocate(self, count: int) -> list[KVCacheBlock]:
        """Take `count` of the available blocks, evicting cached ones if too few are free."""
        while len(self._free) < count:
            self._evict()
        return [KVCacheBlock(self._free.pop()) for _ in range(count)]

    def hold(self, match: Match) -> None:
        """Keep the shared blocks of a match from eviction, and mark the partial one as recently used."""
        for block in match.shared:
            block.holders += 1
            self._unheld.pop(block, None)
        if match.partial is not None and match.partial in self._unheld:
            self._unheld.move_to_end(match.partial)

    def release(self, blocks: Sequence[KVCacheBlock]) -> None:
        for block in reversed(blocks):
            block.holders -= 1
            if block.parent is None:
                self._free.append(block.id)
            elif not block.holders:
                self._unheld[block] = None

    def publish(self, blocks: Sequence[KVCacheBlock], tokens: Sequence[int], length: int, drafted: int) -> None:
        """Offer the first `length` positions of a request's `blocks` to later requests. `tokens` has one more."""
        parent = self._root
        for start, block in zip(range(0, length, BLOCK_SIZE), blocks, strict=False):
            end = min(start + BLOCK_SIZE, length)
            if len(block.tokens) <= end - start:
                self._unlink(block)
                block.parent, block.tokens = parent, tuple(tokens[start : end + 1])
                insort(parent.children, block, key=BY_TOKENS)
            block.drafted = max(block.drafted, min(drafted, end) - start)
            parent = block

    def match(self, tokens: Sequence[int]) -> Match:
        """Find the longest cached start of `tokens`.

        The last token has no successor to agree on. Its position matches for the target, but not for the drafters.
        """
        shared: list[KVCacheBlock] = []
        while True:
            start = len(shared) * BLOCK_SIZE
            wanted = tuple(tokens[start : start + BLOCK_SIZE + 1])
            block, common = _closest((shared[-1] if shared else self._root).children, wanted)
            if block is None or common <= BLOCK_SIZE:
                break
            shared.append(block)
        count = 0 if block is None else min(common if common == len(wanted) else common - 1, len(block.tokens) - 1)
        if count <= 0 or start + count < min(SHORTEST_MATCH, len(tokens)):
            block, count = None, 0
        drafted = 0
        for each in shared if block is None else [*shared, block]:
            drafted += each.drafted
            if each.drafted < BLOCK_SIZE:
                break
        return Match(shared, block, start + count, min(drafted, start + count, len(tokens) - 1))

    def clear(self) -> None:
        """Evict every block that nobody holds."""
        while self._unheld:
            self._evict()

    def _evict(self) -> None:
        block, _ = self._unheld.popitem(last=False)
        self._unlink(block)
        self._free.append(block.id)

    def _unlink(self, block: KVCacheBlock) -> None:
        if block.parent is not None:
            block.parent.children.remove(block)
            block.parent = None


def _closest(blocks: list[KVCacheBlock], tokens: tuple[int, ...]) -> tuple[KVCacheBlock | None, int]:
    """The block that has the longest start in common with `tokens`, and its length. It is a neighbour in order."""
    place = bisect_left(blocks, tokens, key=BY_TOKENS)
    near = [(block, agreement(block.tokens, tokens)) for block in reversed(blocks[max(place - 1, 0) : place + 1])]
    return max(near, key=lambda pair: pair[1], default=(None, 0))
