"""Detect conditions that distort timings: other processes on the CPU, and drifting speed."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

import torch

from specdec.support.hardware import synchronize
from specdec.target.model import Target

MIN_PROBE_SECONDS = 0.005
MIN_PROBE_CALLS = 3
"""A probe repeats its work at least this often, and for at least `MIN_PROBE_SECONDS`."""
MIN_PROBES = 6
"""The fewest probes from which drift is estimated."""


class MachineWatch:
    """Tracks how much CPU time the timed work got, and how the machine's speed changed."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._wall_seconds = 0.0
        self._cpu_seconds = 0.0
        self._probe_seconds: list[float] = []

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Record the block's wall-clock and CPU time, and then probe the machine's speed.

        The timed thread never sleeps, so any time for which it did not run went to other work.
        """
        wall_start = time.perf_counter()
        cpu_start = time.thread_time()
        yield
        self._wall_seconds += time.perf_counter() - wall_start
        self._cpu_seconds += time.thread_time() - cpu_start
        self._probe_seconds.append(self._probe())

    @torch.no_grad()
    def _probe(self) -> float:
        """Return the median seconds of a fixed piece of work: the target's LM head on one token."""
        target = self._target
        hidden_size = target.output.linear.in_features
        hidden_state = torch.ones(1, hidden_size, dtype=target.dtype, device=target.device)
        durations: list[float] = []
        while len(durations) < MIN_PROBE_CALLS or sum(durations) < MIN_PROBE_SECONDS:
            start = time.perf_counter()
            target.logits(hidden_state)
            synchronize(target.device)
            durations.append(time.perf_counter() - start)
        return median(durations)

    @property
    def cpu_share(self) -> float | None:
        """Return the fraction of the timed work's duration for which its thread had a CPU core.

        It is None before any timing, and on Apple's GPUs, where the thread sleeps while it waits.
        """
        if not self._wall_seconds or self._target.device.type == "mps":
            return None
        return min(1.0, self._cpu_seconds / self._wall_seconds)

    @property
    def speed_drift(self) -> float | None:
        """Return how much slower the run's slowest third was than its fastest, as a fraction.

        It is None if there were too few probes.
        """
        count = len(self._probe_seconds)
        if count < MIN_PROBES:
            return None
        medians = [
            median(self._probe_seconds[count * third // 3 : count * (third + 1) // 3])
            for third in range(3)
        ]
        return max(medians) / min(medians) - 1
