"""The CPU backend of our own compiled kernel, which reads the blocks where they lie."""

from ctypes import addressof

from torch import Tensor

from specdec.ops.attention import Scoring
from specdec.ops.backends.interface import AttentionMetadata
from specdec.ops.native.library import Heads, Visibility, address, kernel


class NativeAttention:
    def __init__(self, metadata: AttentionMetadata) -> None:
        table, lengths, tree_mask, starts, _, chosen = metadata
        # These are held for as long as their addresses are.
        self._tensors = [x if x is None else x.contiguous() for x in (table, lengths, tree_mask, starts, chosen)]
        masks, queries, nodes = tree_mask.shape
        strides = table.shape[1], queries * nodes if masks > 1 else 0, 0 if chosen is None else chosen.shape[-1]
        self.visibility = Visibility(*map(address, self._tensors), table.shape[0], queries, nodes, *strides)

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        (rows, heads, count, dim), (_, key_heads, _, value_dim) = q.shape, values.shape
        if (rows, count, dim) != (self.visibility.rows, self.visibility.queries, keys.shape[2]) or heads % key_heads:
            raise RuntimeError(f"Queries of {q.shape} do not fit their mask, or keys of {keys.shape}.")
        q, out = q.transpose(1, 2).to(keys.dtype).contiguous(), keys.new_empty(rows, count, heads, value_dim)
        sinks = None if scoring.sinks is None else scoring.sinks.float().contiguous()
        shape = Heads(heads, key_heads, dim, value_dim, scoring.scale_for(dim), scoring.softcap or 0, address(sinks))
        tensors = map(address, (q, keys, values))
        kernel("attention")(keys.dtype, *tensors, addressof(self.visibility), addressof(shape), address(out))
        return out
