"""Watch whether the machine is fit to be timed on: whether others take its cores, and whether its speed drifts."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

import torch

from specdec.support.hardware import synchronize
from specdec.target.model import Target

PROBE_SECONDS, FEWEST_PRODUCTS = 0.005, 3
FEWEST_PROBES = 6


class MachineWatch:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._wall = self._running = 0.0
        self._probes: list[float] = []

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Around timed work. Its thread never sleeps, so any time for which it did not run went to someone else."""
        wall, running = time.perf_counter(), time.thread_time()
        yield
        self._wall += time.perf_counter() - wall
        self._running += time.thread_time() - running
        self._probes.append(self._probe())

    @torch.no_grad()
    def _probe(self) -> float:
        """The time of work that never changes: the output layer, for one token."""
        target, times = self._target, list[float]()
        state = torch.ones(1, target.output.linear.in_features, dtype=target.dtype, device=target.device)
        while len(times) < FEWEST_PRODUCTS or sum(times) < PROBE_SECONDS:
            start = time.perf_counter()
            target.logits(state)
            synchronize(target.device)
            times.append(time.perf_counter() - start)
        return median(times)

    @property
    def cpu_share(self) -> float | None:
        """None on Apple's GPUs, for which the thread does wait."""
        return min(1.0, self._running / self._wall) if self._wall and self._target.device.type != "mps" else None

    @property
    def speed_drift(self) -> float | None:
        """How much slower the slowest third of the run was than the fastest."""
        if (count := len(self._probes)) < FEWEST_PROBES:
            return None
        thirds = [median(self._probes[count * part // 3 : count * (part + 1) // 3]) for part in range(3)]
        return max(thirds) / min(thirds) - 1
