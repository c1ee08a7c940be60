"""The tensors behind a pool of blocks: the target's keys and values, its features, and the drafters' own caches."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from specdec.ops.kv_cache import BLOCK_SIZE, KVCache
from specdec.support.compiling import varying
from specdec.support.hardware import send
from specdec.target.model import FINAL, Target


class BlockStorage:
    """A block's id indexes the first axis of every tensor, so one block table serves them all.

    Caches and histories hold this object's own dictionaries, and so follow it when it grows.
    """

    def __init__(self, target: Target, taps: Iterable[int], blocks: int, summarised: bool = False) -> None:
        self.blocks, self._target = blocks, target
        self.summaries: dict[int, Tensor] | None = None
        if summarised:
            empty = target.new_cache(0, 0).with_summaries().summaries or {}
            self.summaries = {layer: self._zeros(each) for layer, each in empty.items()}
        self.taps = (*sorted(set(taps) - {FINAL}), FINAL)
        """The final state is always kept, since it gives a repeated prompt its first token."""
        like = torch.empty(0, BLOCK_SIZE, target.info.width, dtype=target.dtype, device=target.device)
        self.features = {tap: self._zeros(like) for tap in self.taps}
        self._layers: dict[Hashable, tuple[dict[int, Tensor], dict[int, Tensor]]] = {}

    def attach(self, owner: Hashable, cache: KVCache, table: Tensor) -> KVCache:
        """The same `cache`, with its keys and values in these blocks. An `owner` gets the same ones each time."""
        name = owner, tuple(store.shape[1:] for store in cache.keys.values())
        if name not in self._layers:
            keys, values = ({n: self._zeros(x) for n, x in own.items()} for own in (cache.keys, cache.values))
            self._layers[name] = keys, values
        keys, values = self._layers[name]
        return cache._replace(keys=keys, values=values, table=table, backend=self._target.backend)

    def grow(self, blocks: int) -> None:
        """Replace the tensors by larger ones, one at a time, so that little more than the new size is ever needed."""
        self.blocks = blocks
        for stores in self._dictionaries():
            for key, old in stores.items():
                stores[key] = self._zeros(old)
                stores[key][: len(old)] = old

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy blocks, each from the first id of a pair to the second. All are read before any is written."""
        if pairs:
            sources, destinations = send(torch.tensor(pairs), self._target.device).T
            for stores in self._dictionaries():
                for store in stores.values():
                    store[destinations] = store.index_select(0, sources)

    def states(self, blocks: Sequence[int], length: int, taps: Sequence[int]) -> Tensor:
        """[length, (taps + 1) * H]: the features and then the final states of the first positions in `blocks`."""
        ids = send(torch.tensor(blocks, dtype=torch.long), self._target.device)
        parts = [self.features[tap].index_select(0, ids).flatten(0, 1)[:length] for tap in (*taps, FINAL)]
        return torch.cat(parts, -1)

    def _dictionaries(self) -> list[dict[Any, Tensor]]:
        return [self.features, self.summaries or {}, *(stores for pair in self._layers.values() for stores in pair)]

    def _zeros(self, like: Tensor) -> Tensor:
        """A tensor with a place for every block, and for the null block."""
        return varying(like.new_zeros(1 + self.blocks, *like.shape[1:]), 0)
