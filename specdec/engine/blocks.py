"""The KV cache's block pool, and the prefix cache that finds blocks again by their tokens.

A head's slot at position t is computed from token t + 1 as well. So a position is identified by
every token up to and including the next one. All that is stored for it can then be shared: the
target's keys and values, its auxiliary hidden states, and the drafters' keys and values.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from specdec.drafters.ngram_index import common_prefix_length
from specdec.ops.kv_cache import BLOCK_SIZE, NULL_BLOCK

MIN_MATCH_TOKENS = 8
"""Computing fewer tokens than this is cheaper than copying their block."""
BY_TOKENS = attrgetter("tokens")


@dataclass(eq=False)
class KVCacheBlock:
    """An allocated block. Once published, it is also a node in the tree of cached prefixes."""

    id: int
    ref_count: int = 1
    parent: "KVCacheBlock | None" = field(default=None, repr=False)
    """None until the block is published."""
    tokens: tuple[int, ...] = ()
    """The tokens at its published positions, and the one after them."""
    drafted: int = 0
    """How many of those positions also have every drafter's keys and values."""
    children: list["KVCacheBlock"] = field(default_factory=list, repr=False)
    """Sorted by their tokens."""


class PrefixMatch(NamedTuple):
    """The longest cached prefix of a token sequence."""

    shared: list[KVCacheBlock]
    """The full blocks, which a request uses in place."""
    partial: KVCacheBlock | None
    """The block with the rest of the prefix. A request that writes after it needs a copy."""
    length: int
    """The number of cached positions."""
    drafted: int
    """How many of those positions also have every drafter's keys and values."""


class BlockPool:
    """Allocates `size` reference-counted blocks, and keeps the published ones as a prefix cache.

    A published block that no request holds stays cached until its space is needed.
    """

    def __init__(self, size: int) -> None:
        self.size = 0
        self._free_ids: list[int] = []
        self._evictable: OrderedDict[KVCacheBlock, None] = OrderedDict()
        """The least recently used come first, and so every block comes before its parent."""
        self._root = KVCacheBlock(NULL_BLOCK)
        self.grow(size)

    @property
    def num_available(self) -> int:
        """The number of blocks that are free or can be evicted."""
        return len(self._free_ids) + len(self._evictable)

    @property
    def num_used(self) -> int:
        """The number of blocks that requests hold."""
        return self.size - self.num_available

    def grow(self, size: int) -> None:
        """Add free blocks until the pool has at least `size`."""
        self._free_ids[:0] = range(size, self.size, -1)  # Ids start at 1, after the null block.
        self.size = max(size, self.size)

    def allocate(self, count: int) -> list[KVCacheBlock]:
        """Take `count` of the available blocks, evicting cached ones if too few are free."""
        while len(self._free_ids) < count:
            self._evict_oldest()
        return [KVCacheBlock(self._free_ids.pop()) for _ in range(count)]

    def hold(self, match: PrefixMatch) -> None:
        """Take a reference to a match's shared blocks, and mark its partial one as just used."""
        for block in match.shared:
            block.ref_count += 1
            self._evictable.pop(block, None)
        if match.partial is not None and match.partial in self._evictable:
            self._evictable.move_to_end(match.partial)

    def release(self, blocks: Sequence[KVCacheBlock]) -> None:
        """Drop a reference to each block. It becomes free, or stays cached if it is published."""
        for block in reversed(blocks):
            block.ref_count -= 1
            if block.parent is None:
                self._free_ids.append(block.id)
            elif not block.ref_count:
                self._evictable[block] = None

    def publish(
        self, blocks: Sequence[KVCacheBlock], tokens: Sequence[int], length: int, drafted: int
    ) -> None:
        """Add the first `length` positions of a request's `blocks` to the prefix cache.

        `tokens` has at least `length + 1` entries. The first `drafted` positions also have every
        drafter's keys and values.
        """
        parent = self._root
        for start, block in zip(range(0, length, BLOCK_SIZE), blocks, strict=False):
            end = min(start + BLOCK_SIZE, length)
            if len(block.tokens) <= end - start:
                self._unlink(block)
                block.parent = parent
                block.tokens = tuple(tokens[start : end + 1])
                insort(parent.children, block, key=BY_TOKENS)
            block.drafted = max(block.drafted, min(drafted, end) - start)
            parent = block

    def match(self, tokens: Sequence[int]) -> PrefixMatch:
        """Find the longest cached prefix of `tokens`.

        The last token has no successor to compare. Its position matches for the target, but not for
        the drafters.
        """
        shared: list[KVCacheBlock] = []
        while True:
            start = len(shared) * BLOCK_SIZE
            wanted = tuple(tokens[start : start + BLOCK_SIZE + 1])
            parent = shared[-1] if shared else self._root
            block, num_common = _closest_block(parent.children, wanted)
            if block is None or num_common <= BLOCK_SIZE:
                break
            shared.append(block)
        partial_length = 0
        if block is not None:
            num_matching = num_common if num_common == len(wanted) else num_common - 1
            partial_length = min(num_matching, len(block.tokens) - 1)
        if partial_length <= 0 or start + partial_length < min(MIN_MATCH_TOKENS, len(tokens)):
            block = None
            partial_length = 0
        drafted = 0
        for matched in shared if block is None else [*shared, block]:
            drafted += matched.drafted
            if matched.drafted < BLOCK_SIZE:
                break
        length = start + partial_length
        return PrefixMatch(shared, block, length, min(drafted, length, len(tokens) - 1))

    def clear(self) -> None:
        """Evict every cached block that no request holds."""
        while self._evictable:
            self._evict_oldest()

    def _evict_oldest(self) -> None:
        """Free the least recently used cached block."""
        block, _ = self._evictable.popitem(last=False)
        self._unlink(block)
        self._free_ids.append(block.id)

    def _unlink(self, block: KVCacheBlock) -> None:
        """Remove a block from the tree of cached prefixes, if it is in it."""
        if block.parent is not None:
            block.parent.children.remove(block)
            block.parent = None


def _closest_block(
    blocks: list[KVCacheBlock], tokens: tuple[int, ...]
) -> tuple[KVCacheBlock | None, int]:
    """Return the block that shares the longest prefix with `tokens`, and that prefix's length.

    `blocks` is sorted by tokens, so only the two neighbours of the insertion point can be best.
    """
    index = bisect_left(blocks, tokens, key=BY_TOKENS)
    neighbours = reversed(blocks[max(index - 1, 0) : index + 1])
    candidates = [(block, common_prefix_length(block.tokens, tokens)) for block in neighbours]
    return max(candidates, key=lambda candidate: candidate[1], default=(None, 0))
