"""Capture a fixed-shape function as CUDA graphs, and replay them."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch

from specdec.support.compiling import compile_fullgraph

Output = TypeVar("Output")


class GraphRunner(Generic[Output]):
    """Runs a function as one CUDA graph for each key, optionally under `torch.compile`.

    Calls with equal keys must pass the same buffers. An output is valid until the next call.
    """

    def __init__(
        self, function: Callable[..., Output], device: torch.device, compile: bool
    ) -> None:
        self._function = compile_fullgraph(function) if compile else function
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self.captures = 0
        self.clear()

    def clear(self) -> None:
        """Drop the graphs, before their buffers are replaced. The compiled code is kept."""
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Output]] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, key: Hashable, *args: Any) -> Output:
        """Replay the graph for `key`, or run the function and capture one. Returns the output."""
        with torch.cuda.device(self._device):
            if key in self._graphs:
                graph, output = self._graphs[key]
                graph.replay()
                return output
            return self._run_and_capture(key, args)

    def _run_and_capture(self, key: Hashable, args: tuple[Any, ...]) -> Output:
        """Run the function once, capture it as the graph for `key`, and return that run's output.

        The warm-up that a capture needs is this call's real work, and capturing executes nothing,
        so the function changes its buffers exactly once.
        """
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = self._function(*args)
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        # Thread-local, because other threads, such as NCCL's watchdog, keep making CUDA calls.
        with torch.cuda.graph(
            graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
        ):
            self._graphs[key] = graph, self._function(*args)
        self.captures += 1
        return output
