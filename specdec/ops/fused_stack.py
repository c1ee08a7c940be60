"""Run FusedLayers one after another: in a round on a CPU as one compiled call, and otherwise operator by operator."""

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
    """Returns the inputs of the layers whose index is in `taps`, and the output. `x` is [B, T, H]."""
    in_round = type(attend) is CachedAttention and runs(attend.cache.backend, "native")
    if in_round and calls and all(call.layer.native for call in calls):
        assert isinstance(attend, CachedAttention)
        return _run_natively(calls, x, attend, final_norm, taps, embeddings)
    tapped, update = {}, None
    for layer, cos_sin, window in calls:
        x, normed = layer.norms.attention.after_adding(x, update)
        if layer.index in taps:
            tapped[layer.index] = x
        x, update = layer(x, normed, cos_sin, attend, window, embeddings)
    if final_norm is not None:
        return tapped, final_norm.after_adding(x, update)[1]
    return tapped, x if update is None else x + update


def _run_natively(
    calls: Sequence[LayerCall],
    x: Tensor,
    attend: CachedAttention,
    final_norm: FusedNorm | None,
    taps: Collection[int],
    embeddings: Tensor | None,
) -> tuple[dict[int, Tensor], Tensor]:
    keys, values, first = attend.cache.keys, attend.cache.values, calls[0].layer
    dtype, shape = first.norms.attention.weight.dtype, (*attend.positions.shape, len(first.norms.attention.gain))
    _require(keys[first.index], dtype, (len(keys[first.index]), first.key_heads, first.head_dim, BLOCK_SIZE))
    x = _require(x, dtype, shape)
    embeddings = None if first.norms.token is None else _require(embeddings, dtype, shape)
    tapped, out = {tap: x.new_empty(shape) for tap in taps}, x.new_empty(shape)
    # Few layers differ in their window or their rotation, so what those need is made once for each.
    shared: dict[tuple[int | None, int], tuple[int, ...]] = {}
    words, held = array("q"), []
    for layer, cos_sin, window in calls:
        if (key := (window, id(cos_sin))) not in shared:
            backend = attend.backend_for(window)
            assert isinstance(backend, NativeAttention)
            held += [_require(part, dtype, (*shape[:2], 1, layer.head_dim)) for part in cos_sin]
            shared[key] = addressof(backend.visibility), *map(address, held[-2:])
        index = layer.index
        words.extend((layer.native, keys[index].data_ptr(), values[index].data_ptr(), *shared[key]))
        words.append(address(tapped.get(index)))
    tensors = x, embeddings, None if final_norm is None else final_norm.gain, out
    kernel("layers")(dtype, words.buffer_info()[0], len(calls), *map(address, tensors))
    return tapped, out


def _require(tensor: Tensor | None, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """The kernel trusts its addresses, and a plug-in's drafter may pass anything."""
    if tensor is None or tensor.dtype != dtype or not tensor.is_cpu:
        raise RuntimeError(f"A fused layer needs a {dtype} tensor of {shape} on the CPU.")
    return (tensor if tensor.shape == shape else tensor.expand(shape)).contiguous()
