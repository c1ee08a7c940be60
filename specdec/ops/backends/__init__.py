"""Attention over a paged KV cache. Each backend computes the same, and a cache names the one that reads it."""

import logging
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from specdec.ops.backends.cpu import CpuAttention
from specdec.ops.backends.gather import GatherAttention
from specdec.ops.backends.interface import AttentionBackend, AttentionMetadata
from specdec.ops.backends.native import NativeAttention
from specdec.ops.backends.triton import TritonAttention
from specdec.ops.native import library

log = logging.getLogger(__name__)

BACKENDS: dict[str, Callable[[AttentionMetadata], AttentionBackend]] = {
    "gather": GatherAttention,
    "cpu": CpuAttention,
    "native": NativeAttention,
    "triton": TritonAttention,
}


def new_backend(name: str, metadata: AttentionMetadata) -> AttentionBackend:
    # The sums of the `cpu` backend are indexed once for all layers, and each layer chooses blocks of its own.
    return BACKENDS["gather" if name == "cpu" and metadata.chosen is not None else name](metadata)


def choose_backend(device: torch.device, dtype: torch.dtype, tuned: bool) -> str:
    """The fastest backend for the device if `tuned`, and otherwise the reference."""
    if tuned and device.type == "cpu":
        if dtype not in library.MODEL_TYPES:
            log.warning("specdec's CPU kernels take float32 and bfloat16, so this type decodes more slowly.")
        return "native" if dtype in library.MODEL_TYPES and library.load() else "cpu"
    return "triton" if tuned and device.type == "cuda" and load_triton_kernels() else "gather"


@cache
def load_triton_kernels() -> bool:
    """Register our kernels as `torch.ops.specdec`. Returns False, and says so, where Triton is not installed."""
    if find_spec("triton") is None:
        log.warning("Triton is not installed, so attention copies the KV cache in every layer, which is slower.")
        return False
    for name in ("paged_attention", "sampling_cutoffs", "experts"):
        triton_kernels(name)
    return True


def triton_kernels(name: str) -> Any:
    """A module of `specdec.ops.kernels`. These import Triton, which a CPU build of torch lacks."""
    return import_module(f"specdec.ops.kernels.{name}")
