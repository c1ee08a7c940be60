"""The CPU attention backend that calls specdec's C++ kernel, which reads the blocks in place."""

from ctypes import addressof

from torch import Tensor

from specdec.ops.attention import Scoring
from specdec.ops.backends.interface import AttentionMetadata
from specdec.ops.native.library import Heads, Visibility, address, kernel


class NativeAttention:
    """Paged attention by the C++ kernel. `visibility` is the metadata as the kernel's C struct."""

    def __init__(self, metadata: AttentionMetadata) -> None:
        block_table, lengths, tree_mask, starts, _, chosen = metadata
        # The struct holds only addresses, so these references keep the tensors alive.
        self._tensors = [
            None if tensor is None else tensor.contiguous()
            for tensor in (block_table, lengths, tree_mask, starts, chosen)
        ]
        num_masks, num_queries, num_nodes = tree_mask.shape
        rows, table_stride = block_table.shape
        mask_stride = num_queries * num_nodes if num_masks > 1 else 0
        chosen_stride = 0 if chosen is None else chosen.shape[-1]
        self.visibility = Visibility(
            *map(address, self._tensors),
            rows,
            num_queries,
            num_nodes,
            table_stride,
            mask_stride,
            chosen_stride,
        )

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Attend from `q` [B, heads, T, D] to one layer's blocks, and return [B, T, heads, D]."""
        rows, heads, num_queries, head_dim = q.shape
        _, kv_heads, _, value_dim = values.shape
        expected = (self.visibility.rows, self.visibility.queries, keys.shape[2])
        if (rows, num_queries, head_dim) != expected or heads % kv_heads:
            raise RuntimeError(
                f"Queries of {q.shape} do not fit their mask, or keys of {keys.shape}."
            )
        q = q.transpose(1, 2).to(keys.dtype).contiguous()
        output = keys.new_empty(rows, num_queries, heads, value_dim)
        sinks = None if scoring.sinks is None else scoring.sinks.float().contiguous()
        scale = scoring.scale_for(head_dim)
        softcap = scoring.softcap or 0
        layout = Heads(heads, kv_heads, head_dim, value_dim, scale, softcap, address(sinks))
        inputs = map(address, (q, keys, values))
        kernel("attention")(
            keys.dtype, *inputs, addressof(self.visibility), addressof(layout), address(output)
        )
        return output
