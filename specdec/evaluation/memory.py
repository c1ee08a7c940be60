"""Measure the peak memory of a block of work."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

PROC_SELF = Path("/proc/self")


class MemoryTracker:
    """Measures the peak memory of each of several engines that share a process.

    On GPUs, that is the bytes in tensors, minus those that the other engines keep. On a Linux CPU,
    it is the resident size of the whole process.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_cpu = device.type == "cpu"
        gpus = range(torch.cuda.device_count()) if device.type == "cuda" else ()
        self._gpus = [gpu for gpu in gpus if torch.cuda.memory_allocated(gpu)]
        self._bytes_by_owner = Counter[Hashable]()
        self.peak: int | None = None
        """The peak bytes of the latest `watching` block, or None if the system does not tell."""

    @contextmanager
    def watching(self, owner: Hashable) -> Iterator[None]:
        """Measure the block's peak memory, and store it in `peak`.

        GPU memory that stays allocated afterwards is attributed to `owner`, and is left out of
        the other owners' peaks.
        """
        allocated_before = self._allocated_gpu_bytes()
        for gpu in self._gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        tracks_resident_size = self._on_cpu and _reset_peak_resident_size()
        yield
        self._bytes_by_owner[owner] += self._allocated_gpu_bytes() - allocated_before
        if self._gpus:
            kept_by_others = self._bytes_by_owner.total() - self._bytes_by_owner[owner]
            self.peak = sum(map(torch.cuda.max_memory_allocated, self._gpus)) - kept_by_others
        elif tracks_resident_size:
            self.peak = _peak_resident_bytes()

    def _allocated_gpu_bytes(self) -> int:
        """Return the bytes now in tensors, summed over the GPUs in use."""
        return sum(map(torch.cuda.memory_allocated, self._gpus))


def _reset_peak_resident_size() -> bool:
    """Reset Linux's record of this process's peak resident size, and return whether that worked."""
    try:
        (PROC_SELF / "clear_refs").write_text("5")
    except OSError:
        return False
    return True


def _peak_resident_bytes() -> int | None:
    """Return this process's peak resident size on Linux, or None if the kernel does not list it."""
    match = re.search(rb"VmHWM:\s*(\d+) kB", (PROC_SELF / "status").read_bytes())
    return int(match[1]) * 1024 if match else None
