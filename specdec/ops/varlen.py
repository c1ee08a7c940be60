"""Causal attention for many sequences in one FlashAttention call. Shapes: T queries, S keys, D head size."""

import inspect
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from specdec.ops.indexing import ranges
from specdec.support.hardware import send

DEVICES = ("cuda",)
WIDEST_HEAD = 256
GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
"""Torch 2.11 takes fewer key heads than query heads unasked."""


def _has_kernel(q: Tensor) -> bool:
    return q.dtype.itemsize == 2 and torch.cuda.get_device_capability(q.device) >= (8, 0)


def obstacle(q: Tensor, v: Tensor) -> str | None:
    """Why the kernel cannot take these queries and values, or None."""
    if not _has_kernel(q):
        return "FlashAttention needs half precision, on Ampere or later"
    if not v.shape[-1] <= q.shape[-1] <= WIDEST_HEAD or q.shape[-1] % 8:
        return f"FlashAttention does not take this model's heads of size {q.shape[-1]}"
    return None


class Varlen:
    """The indices for a packed call, made once for all its layers.

    Sequence i has `lengths[i]` new tokens. They follow `pasts[i]` cached ones, which begin at `starts[i]` in what
    was read from the cache. The last of `starts` is the length of all that was read.
    """

    def __init__(
        self, lengths: Sequence[int], pasts: Sequence[int], starts: Sequence[int], device: torch.device
    ) -> None:
        totals = [past + length for past, length in zip(pasts, lengths, strict=True)]
        bounds = torch.tensor([[0, *accumulate(each)] for each in (lengths, totals)], dtype=torch.int32)
        self._bounds, self._longest = send(bounds, device).unbind(), (max(lengths), max(totals))
        if any(pasts):
            firsts = torch.stack([torch.tensor(starts[:-1]), starts[-1] + bounds[0, :-1]], 1)
            self._order = send(ranges(firsts.flatten(), torch.tensor([pasts, lengths]).T.flatten()), device)

    def after_past(self, past: Tensor, new: Tensor) -> Tensor:
        """[S, heads, D]: for each sequence, its part of `past` and then its part of `new`."""
        return torch.cat([past, new])[self._order]

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        """[T, heads, D]. Each sequence's queries are its last positions."""
        width = v.shape[-1]
        if width < q.shape[-1]:
            v = F.pad(v, (0, q.shape[-1] - width))
        q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
        query_bounds, key_bounds = self._bounds
        out, log_total = varlen_attn(
            *(q, k, v, query_bounds, key_bounds, *self._longest),
            return_aux=AuxRequest(lse=True),
            scale=scale,
            window_size=(window - 1 if window else -1, 0),
            **GROUPED,
        )
        if sinks is not None:
            # A sink is one more score in the softmax, with no value, so it only shrinks the output.
            out = out * (log_total.T - sinks).sigmoid()[..., None].to(out.dtype)
        return out[..., :width]
