"""The tensors behind the block pool: keys, values and the target's hidden states."""

from collections.abc import Hashable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from specdec.ops.kv_cache import BLOCK_SIZE, KVCache
from specdec.support.compiling import mark_dynamic
from specdec.support.hardware import copy_to_device
from specdec.target.model import FINAL, Target


class BlockStorage:
    """Owns every paged tensor. A block id indexes the first axis of each, so one table serves all.

    Caches and histories hold this object's own dictionaries, and so follow it when it grows.
    """

    def __init__(self, target: Target, aux_layers: Iterable[int], num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._target = target
        self._buffer_groups: list[dict[int, Tensor]] = []
        self._kv_buffers: dict[Hashable, tuple[dict[int, Tensor], dict[int, Tensor]]] = {}
        self.taps = (*sorted(set(aux_layers) - {FINAL}), FINAL)
        """The layers whose hidden states are stored. The final one always is, since it gives a
        fully cached prompt its first token."""
        template = torch.empty(
            0, BLOCK_SIZE, target.info.hidden_size, dtype=target.dtype, device=target.device
        )
        self.features = self.add_buffers(dict.fromkeys(self.taps, template))
        """[blocks, block size, hidden size] for each of those layers."""

    def add_buffers(self, templates: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Allocate a zeroed paged tensor like each template, to be grown and copied with the rest.

        A template gives the dtype, the device and the shape after the block axis.
        """
        buffers = {layer: self._allocate_like(template) for layer, template in templates.items()}
        self._buffer_groups.append(buffers)
        return buffers

    def attach(self, owner: Hashable, cache: KVCache, block_table: Tensor) -> KVCache:
        """Return `cache` with its keys and values in this storage, and with this `block_table`.

        The same `owner` gets the same tensors each time, as long as the layer shapes agree.
        """
        name = (owner, tuple(keys.shape[1:] for keys in cache.keys.values()))
        if name not in self._kv_buffers:
            self._kv_buffers[name] = (self.add_buffers(cache.keys), self.add_buffers(cache.values))
        keys, values = self._kv_buffers[name]
        return cache._replace(
            keys=keys, values=values, block_table=block_table, backend=self._target.backend
        )

    def grow(self, num_blocks: int) -> None:
        """Enlarge every tensor to `num_blocks`, one at a time, to keep the peak memory low."""
        self.num_blocks = num_blocks
        for buffers in self._buffer_groups:
            for layer, old in buffers.items():
                buffers[layer] = self._allocate_like(old)
                buffers[layer][: len(old)] = old

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy blocks in every tensor, given (source, destination) ids. Reads precede writes."""
        if not pairs:
            return
        sources, destinations = copy_to_device(torch.tensor(pairs), self._target.device).T
        for buffers in self._buffer_groups:
            for buffer in buffers.values():
                buffer[destinations] = buffer.index_select(0, sources)

    def states(self, block_ids: Sequence[int], length: int, aux_layers: Sequence[int]) -> Tensor:
        """Return the hidden states of the first `length` positions in these blocks.

        The result is [length, (len(aux_layers) + 1) * hidden size], with the final states last.
        """
        ids = copy_to_device(torch.tensor(block_ids, dtype=torch.long), self._target.device)
        by_layer = [
            self.features[layer].index_select(0, ids).flatten(0, 1)[:length]
            for layer in (*aux_layers, FINAL)
        ]
        return torch.cat(by_layer, -1)

    def _allocate_like(self, template: Tensor) -> Tensor:
        """Return zeros like `template`, with an entry for every block and for the null block."""
        return mark_dynamic(template.new_zeros(1 + self.num_blocks, *template.shape[1:]), 0)
