"""Each Triton kernel beside torch's operators for the same work, as replays of a CUDA graph.

Tests also use these cases, to compare the two sides' values, and to compile the kernels for other GPUs.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Qwen3MoeConfig
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from benchmarks.costs import median_seconds
from benchmarks.figures import record
from specdec.ops.attention import PLAIN, chain_mask
from specdec.ops.backends import load_triton_kernels, triton_kernels
from specdec.ops.cached_attention import CachedAttention
from specdec.ops.cuda_graphs import GraphRunner
from specdec.ops.fused_layer import FusedNorm
from specdec.ops.kv_cache import LayerShape, new_cache
from specdec.ops.rope import rotate, rotation, signed
from specdec.ops.sampling import BatchSampling, Sampling
from specdec.support.hardware import hardware_name, pick_device, pick_dtype
from specdec.target.experts import has_grouped_mm, our_experts

Work = Callable[[], object]
CALLS = 20
"""In one graph, so that its launch does not count."""


class Sizes(NamedTuple):
    """By default Llama-3.1-8B's, with the experts of Qwen3-30B-A3B."""

    rows: int = 1
    tokens: int = 1
    context: int = 1024
    heads: int = 32
    key_heads: int = 8
    head_dim: int = 128
    inner: int = 14336
    vocabulary: int = 128256
    experts: int = 128
    expert_shape: tuple[int, int] = (2048, 768)


TINY = Sizes(2, 3, 40, 6, 2, 24, 1100, 300, 9, (72, 40))
BATCHES = [Sizes(), Sizes(tokens=6), Sizes(rows=64)]


def _attend(sizes: Sizes, backend: str) -> CachedAttention:
    """Rows of lengths up to the context, with random keys and values."""
    shapes, device = {0: LayerShape(sizes.key_heads, sizes.head_dim, sizes.head_dim)}, torch.get_default_device()
    cache = new_cache(shapes, sizes.rows, sizes.context + sizes.tokens, torch.get_default_dtype(), device, backend)
    cache.keys[0].normal_(), cache.values[0].normal_()
    cache.length.copy_(torch.arange(1, sizes.rows + 1) * sizes.context // sizes.rows)
    return CachedAttention(cache, torch.arange(sizes.context + sizes.tokens), chain_mask(sizes.tokens, device))


def attention(sizes: Sizes, ours: bool) -> Work:
    q = torch.randn(sizes.rows, sizes.heads, sizes.tokens, sizes.head_dim)
    return partial(_attend(sizes, "triton" if ours else "gather").attend_to_cache, 0, q, PLAIN)


def norm_with_residual(sizes: Sizes, ours: bool) -> Work:
    x, update = torch.randn(2, sizes.rows, sizes.tokens, sizes.heads * sizes.head_dim)
    weight = torch.randn(x.shape[-1])
    if ours:
        return partial(FusedNorm(weight, 1e-5, "triton").after_adding, x, update)
    return lambda: (total := x + update, F.rms_norm(total, weight.shape, weight, 1e-5))


def rope_with_cache_write(sizes: Sizes, ours: bool) -> Work:
    attend, heads = _attend(sizes, "gather"), [sizes.heads, sizes.key_heads]
    qkv = torch.randn(sizes.rows, sizes.tokens, sum(heads) + sizes.key_heads, sizes.head_dim)
    cos_sin = rotation(attend.positions, signed(torch.rand(sizes.head_dim // 2)), 1.0, qkv.dtype)
    stores = attend.cache.keys[0], attend.cache.values[0]
    if ours:
        kernel = triton_kernels("layer").rotate_and_store
        return lambda: (kernel(qkv, cos_sin, None, 0.0, stores, attend.written), stores)

    def in_torch() -> object:
        q, k = rotate(qkv[:, :, : sum(heads)], cos_sin).split(heads, 2)
        attend.cache.write(0, attend.written, k, qkv[:, :, sum(heads) :])
        return q, stores

    return in_torch


def gate(sizes: Sizes, ours: bool) -> Work:
    x = torch.randn(sizes.rows, sizes.tokens, 2 * sizes.inner)
    if ours:
        return partial(triton_kernels("layer").gate, x, False)
    return lambda: F.silu(x[..., : sizes.inner]) * x[..., sizes.inner :]


def experts(sizes: Sizes, ours: bool) -> Work:
    width, inner = sizes.expert_shape
    module = Qwen3MoeExperts(Qwen3MoeConfig(hidden_size=width, moe_intermediate_size=inner, num_experts=sizes.experts))
    for weight in module.requires_grad_(False).parameters():
        weight.normal_(std=width**-0.5)
    x = torch.randn(sizes.rows * sizes.tokens, width)
    shares, chosen = torch.rand(len(x), sizes.experts).topk(8)
    theirs = ALL_EXPERTS_FUNCTIONS["grouped_mm" if has_grouped_mm(x.device, x.dtype) else "batched_mm"]
    return partial(our_experts if ours else theirs, module, x, chosen, shares)


def top_p(sizes: Sizes, ours: bool) -> Work:
    logits: Tensor = 4 * torch.randn(sizes.rows, sizes.tokens, sizes.vocabulary)
    sampling = BatchSampling.of([Sampling(0.8, top_p=0.9)] * sizes.rows)
    return partial(sampling._replace(work=sampling.work._replace(backend="triton" if ours else "gather")).probs, logits)


CASES = {each.__name__: each for each in (attention, norm_with_residual, rope_with_cache_write, gate, experts, top_p)}


@contextmanager
def tensors_of(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    torch.manual_seed(0)
    torch.set_default_dtype(dtype)
    try:
        with device:
            yield
    finally:
        torch.set_default_dtype(torch.float32)


def prepared(case: str, sizes: Sizes, ours: bool, dtype: torch.dtype, device: torch.device) -> Work:
    """Both sides of a case get the same random inputs."""
    with tensors_of(dtype, device):
        return CASES[case](sizes, ours)


def microseconds(work: Work, device: torch.device) -> float:
    def repeated() -> None:
        for _ in range(CALLS):
            work()

    timed = partial(GraphRunner(repeated, device, compile=False), None) if device.type == "cuda" else repeated
    return 1e6 * median_seconds(timed, device) / CALLS


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="time only torch's side, on the CPU and at a tiny size")
    tiny = parser.parse_args(argv).tiny
    device = pick_device("cpu" if tiny else "cuda")
    sides = {"torch": False} | ({"ours": True} if not tiny and load_triton_kernels() else {})
    record("hardware", hardware_name(device))
    for case in CASES:
        long = [Sizes(context=32768), Sizes(tokens=6, context=32768)] * (case == "attention")
        for sizes in [TINY] if tiny else BATCHES + long:
            title = f"{case.replace('_', ' ')}, {sizes.rows} x {sizes.tokens} tokens after {sizes.context}"
            for side, ours in sides.items():
                work = prepared(case, sizes, ours, pick_dtype("auto", device), device)
                record(f"{title}, {side}", microseconds(work, device), "microseconds")


if __name__ == "__main__":
    main()
