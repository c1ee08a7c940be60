"""The device that `--draft-device` sets aside for a draft model."""

import os
from typing import NamedTuple

import torch

from specdec.errors import SpecdecError
from specdec.support.hardware import pick_device


class DraftDevice(NamedTuple):
    """A device for a draft model, and the number of CPU threads that its worker uses."""

    device: torch.device
    threads: int

    @classmethod
    def of(cls, name: str) -> "DraftDevice":
        """Parse a device name such as `cuda:1`, `cpu`, or `cpu:N` for N cores."""
        kind, _, cores = name.partition(":")
        if kind != "cpu":
            return cls(pick_device(name), 1)
        if cores and not (cores.isdecimal() and 1 <= int(cores) <= available_cores()):
            raise SpecdecError(
                f"The draft device is '{name}'. "
                f"Use cpu, or cpu:N for up to {available_cores()} cores."
            )
        return cls(torch.device("cpu"), int(cores or 1))


def available_cores() -> int:
    """Return the number of CPU cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
