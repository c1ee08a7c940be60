"""Threads that work beside the one that computes."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import torch


def side_threads(name: str, count: int = 1, cores: int = 1) -> ThreadPoolExecutor:
    """A pool of `count` threads, in each of which torch uses only `cores` cores.

    Each thread that calls torch gets its own team of OpenMP threads. Once all teams together outnumber the cores, they
    sleep between operators where they would have spun, and decoding on a CPU takes twice as long.
    """
    pool, own, all_started = ThreadPoolExecutor(count, name), torch.get_num_threads(), threading.Barrier(count)

    def limit() -> None:
        torch.get_num_threads()  # A thread's first call takes the count that was set last, and would undo ours.
        torch.set_num_threads(cores)
        all_started.wait()

    wait([pool.submit(limit) for _ in range(count)])
    torch.set_num_threads(own)
    return pool
