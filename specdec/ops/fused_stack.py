"""Run a stack of `FusedLayer`s: in one C++ call for a round on a CPU, or else layer by layer."""

from array import array
from collections.abc import Collection, Sequence
from ctypes import addressof
from typing import NamedTuple

import torch
from torch import Tensor

from specdec.ops.attention import Attend
from specdec.ops.backends.native import NativeAttention
from specdec.ops.cached_attention import CachedAttention
from specdec.ops.fused_layer import FusedLayer, FusedNorm, runs
from specdec.ops.kv_cache import BLOCK_SIZE
from specdec.ops.native.library import address, kernel
from specdec.ops.rope import Rotation


class LayerCall(NamedTuple):
    """A layer with the RoPE tables and the sliding window that it is to run with."""

    layer: FusedLayer
    cos_sin: Rotation
    window: int | None


def run_layers(
    calls: Sequence[LayerCall],
    x: Tensor,
    attend: Attend,
    final_norm: FusedNorm | None = None,
    taps: Collection[int] = (),
    embeddings: Tensor | None = None,
) -> tuple[dict[int, Tensor], Tensor]:
    """Run decoder layers on `x` [B, T, H], and return auxiliary hidden states and the output.

    The auxiliary hidden states are the inputs of the layers whose index is in `taps`.
    """
    is_cpu_round = type(attend) is CachedAttention and runs(attend.cache.backend, "native")
    if is_cpu_round and calls and all(call.layer.native for call in calls):
        assert isinstance(attend, CachedAttention)
        return _run_natively(calls, x, attend, final_norm, taps, embeddings)
    aux_states = {}
    update = None
    for layer, cos_sin, window in calls:
        x, normed = layer.norms.attention.after_adding(x, update)
        if layer.index in taps:
            aux_states[layer.index] = x
        x, update = layer(x, normed, cos_sin, attend, window, embeddings)
    if final_norm is not None:
        return aux_states, final_norm.after_adding(x, update)[1]
    return aux_states, x if update is None else x + update


def _run_natively(
    calls: Sequence[LayerCall],
    x: Tensor,
    attend: CachedAttention,
    final_norm: FusedNorm | None,
    taps: Collection[int],
    embeddings: Tensor | None,
) -> tuple[dict[int, Tensor], Tensor]:
    """Do what `run_layers` does, in a single call of the CPU kernel."""
    keys = attend.cache.keys
    values = attend.cache.values
    first = calls[0].layer
    dtype = first.norms.attention.weight.dtype
    shape = (*attend.positions.shape, len(first.norms.attention.gain))
    num_blocks = len(keys[first.index])
    _checked_buffer(
        keys[first.index], dtype, (num_blocks, first.key_heads, first.head_dim, BLOCK_SIZE)
    )
    x = _checked_buffer(x, dtype, shape)
    embeddings = None if first.norms.token is None else _checked_buffer(embeddings, dtype, shape)
    aux_states = {index: x.new_empty(shape) for index in taps}
    output = x.new_empty(shape)
    # Most layers share their window and their RoPE, so the addresses for each pair are made once.
    shared_addresses: dict[tuple[int | None, int], tuple[int, ...]] = {}
    kept_alive = []
    layer_arguments = array("q")
    for layer, cos_sin, window in calls:
        key = (window, id(cos_sin))
        if key not in shared_addresses:
            backend = attend.backend_for(window)
            assert isinstance(backend, NativeAttention)
            cos, sin = (
                _checked_buffer(table, dtype, (*shape[:2], 1, layer.head_dim)) for table in cos_sin
            )
            kept_alive += [cos, sin]
            shared_addresses[key] = addressof(backend.visibility), address(cos), address(sin)
        index = layer.index
        layer_arguments.extend(
            (layer.native, keys[index].data_ptr(), values[index].data_ptr(), *shared_addresses[key])
        )
        layer_arguments.append(address(aux_states.get(index)))
    tensors = x, embeddings, None if final_norm is None else final_norm.gain, output
    kernel("layers")(dtype, layer_arguments.buffer_info()[0], len(calls), *map(address, tensors))
    return aux_states, output


def _checked_buffer(tensor: Tensor | None, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """Return a contiguous CPU tensor of this dtype and shape, by broadcasting, or raise an error.

    The kernel trusts its addresses, and a plug-in's drafter may pass anything.
    """
    if tensor is None or tensor.dtype != dtype or not tensor.is_cpu:
        raise RuntimeError(f"A fused layer needs a {dtype} tensor of {shape} on the CPU.")
    return (tensor if tensor.shape == shape else tensor.expand(shape)).contiguous()
