"""Our Triton kernels at their real sizes: captured in a graph, and compiled for each GPU that we name."""

import pytest
import torch

from benchmarks.kernels import CASES, Sizes, prepared
from specdec.ops.backends import load_triton_kernels, triton_kernels
from specdec.ops.cuda_graphs import GraphRunner
from tests.nullgpu.counters import count

SHARED_KIB = {80: 163, 89: 99, 90: 227}
"""The most shared memory that a block can have, by compute capability."""
MODULES = ("paged_attention", "sampling_cutoffs", "layer", "experts")


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [(torch.bfloat16, Sizes(tokens=6)), (torch.float32, Sizes(rows=64, tokens=8, heads=16, head_dim=256))],
    ids=["llama", "widest"],
)
def test_every_kernel_is_captured_and_compiles_for_ampere_ada_and_hopper(dtype, sizes):
    import triton
    from triton.backends.compiler import GPUTarget

    assert load_triton_kernels()
    device = torch.device("cuda", 0)
    for case in CASES:
        graph = GraphRunner(prepared(case, sizes, True, dtype, device), device, compile=False)
        graph(None)
        with count() as counts:
            graph(None)
        assert (graph.captures, counts.replays, counts.launches, counts.syncs) == (1, 1, 0, 0)
    found = (each for name in MODULES for each in vars(triton_kernels(name)).values())
    launched = [
        kernel
        for each in found
        if isinstance(each, triton.JITFunction)
        for cache, *_ in each.device_caches.values()
        for kernel in cache.values()
    ]
    assert len({kernel.name for kernel in launched}) == len(CASES) + 1, "attention has two"
    for kernel in launched:
        options = {"num_warps": kernel.metadata.num_warps, "num_stages": kernel.metadata.num_stages}
        for capability, kib in SHARED_KIB.items():
            built = triton.compile(kernel.src, GPUTarget("cuda", capability, 32), options)
            assert f".target sm_{capability}" in built.asm["ptx"]
            assert built.metadata.shared <= 1024 * kib, (kernel.name, capability)
