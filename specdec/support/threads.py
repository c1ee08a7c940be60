"""Thread pools for background work that must not slow down the main thread's computation."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import torch


def start_thread_pool(name: str, count: int = 1, cores: int = 1) -> ThreadPoolExecutor:
    """Start a pool of `count` threads called `name`, in each of which torch uses only `cores`.

    Every thread that calls torch gets its own team of OpenMP threads. Once all teams together
    outnumber the cores, they sleep between operators where they would have spun, and decoding on a
    CPU takes twice as long. The caller's own thread count is left unchanged.
    """
    pool = ThreadPoolExecutor(count, name)
    caller_thread_count = torch.get_num_threads()
    all_started = threading.Barrier(count)

    def limit_cores() -> None:
        # A thread's first call to torch adopts the count that was set last, and would undo ours.
        torch.get_num_threads()
        torch.set_num_threads(cores)
        all_started.wait()

    wait([pool.submit(limit_cores) for _ in range(count)])
    torch.set_num_threads(caller_thread_count)
    return pool
