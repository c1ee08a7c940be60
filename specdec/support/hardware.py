"""Which device and number type to compute in, and how to name them in a report."""

import ctypes
import platform
import time
from typing import Any, Self

import torch
from torch import Tensor

from specdec.errors import SpecdecError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def pick_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", *(["cuda", *gpus] if gpus else []), *(["mps"] if torch.backends.mps.is_available() else [])]
    if name not in present:
        raise SpecdecError(f"This machine has no device '{name}'. Use one of: auto, {', '.join(present)}.")
    return torch.device("cuda", torch.cuda.current_device()) if name == "cuda" else torch.device(name)


def has_native_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 is about ten times slower than float32, so only real instructions count."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        return any(capabilities.get(flag) for flag in ("avx512_bf16", "amx_bf16"))
    return True


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    """`auto` follows the hardware, never the checkpoint."""
    if name == "auto":
        if has_native_bfloat16(device):
            return torch.bfloat16
        return torch.float16 if device.type == "cuda" else torch.float32
    if name not in DTYPES:
        raise SpecdecError(f"Unknown dtype '{name}'. Use one of: auto, {', '.join(DTYPES)}.")
    return DTYPES[name]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    processor = str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())
    return f"{processor} ({torch.backends.cpu.get_cpu_capability() if device.type == 'cpu' else device.type})"


def synchronize(device: torch.device) -> None:
    """Wait for queued work, so that a clock read afterwards is true."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Like `to(device)`, which on a GPU would first wait for all queued work, and so leave the GPU idle afterwards."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Stopwatch:
    """Times a block. A GPU is not made to wait: read `seconds` after something else has."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def _now(self) -> Any:
        if self._device.type == "cuda":
            return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))
        synchronize(self._device)
        return time.perf_counter()

    def __enter__(self) -> Self:
        self._start = self._now()
        return self

    def __exit__(self, *_: object) -> None:
        self._end = self._now()

    @property
    def seconds(self) -> float:
        return self._start.elapsed_time(self._end) / 1e3 if self._device.type == "cuda" else self._end - self._start


def keep_freed_memory() -> None:
    """Stop glibc from handing each large batch's buffers back to the kernel, only to fault them in again.

    It holds for the whole process, so only the command line asks for it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)
