"""How much memory a call needs at its peak."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

PROCESS = Path("/proc/self")


class Memory:
    """On GPUs, tensors in use, less those that the other engines keep. On a Linux CPU, the whole resident process."""

    def __init__(self, device: torch.device) -> None:
        self._cpu = device.type == "cpu"
        gpus = range(torch.cuda.device_count()) if device.type == "cuda" else ()
        self._gpus = [gpu for gpu in gpus if torch.cuda.memory_allocated(gpu)]
        self._kept = Counter[Hashable]()
        self.peak: int | None = None
        """In bytes, of the latest `watching`. None where the system does not tell."""

    def _allocated(self) -> int:
        return sum(map(torch.cuda.memory_allocated, self._gpus))

    @contextmanager
    def watching(self, owner: Hashable) -> Iterator[None]:
        """What stays allocated afterwards is kept by `owner`."""
        before, resident = self._allocated(), False
        for gpu in self._gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        if self._cpu:
            with suppress(OSError):
                resident = bool((PROCESS / "clear_refs").write_text("5"))  # Resets the high-water mark.
        yield
        self._kept[owner] += self._allocated() - before
        if self._gpus:
            others = self._kept.total() - self._kept[owner]
            self.peak = sum(map(torch.cuda.max_memory_allocated, self._gpus)) - others
        elif resident and (mark := re.search(rb"VmHWM:\s*(\d+) kB", (PROCESS / "status").read_bytes())):
            self.peak = int(mark[1]) * 1024
