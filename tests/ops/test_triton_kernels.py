"""Each Triton kernel against torch's operators. test_backends.py also runs them together, in whole targets."""

import pytest
import torch

from benchmarks.kernels import CASES, TINY, prepared
from specdec.ops.attention import chain_mask
from specdec.ops.backends import triton_kernels
from specdec.ops.kv_cache import BLOCK_SIZE


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("case", CASES)
def test_a_triton_kernel_computes_what_torch_does(triton_device, case, dtype):
    ours, theirs = (prepared(case, TINY, side, dtype, triton_device)() for side in (True, False))
    tolerance = 2e-5 if dtype == torch.float32 else 1e-2
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


def test_the_triton_experts_take_more_tokens_than_a_tile_holds(triton_device):
    sizes = TINY._replace(rows=30)
    ours, theirs = (prepared("experts", sizes, side, torch.float32, triton_device)() for side in (True, False))
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=2e-5)


def test_the_triton_attention_ignores_what_an_earlier_request_left_in_a_block(triton_device):
    attend, generator = triton_kernels("paged_attention").paged_attention, torch.Generator().manual_seed(0)
    shapes = (1, 2, 3, 16), (2, 1, 16, BLOCK_SIZE), (2, 1, BLOCK_SIZE, 16)
    q, keys, values = (torch.randn(shape, generator=generator).to(triton_device) for shape in shapes)
    table, lengths = torch.tensor([[0, 1]], device=triton_device), torch.tensor([BLOCK_SIZE + 2], device=triton_device)
    arguments = q, keys, values, table, lengths, chain_mask(3, triton_device), None, None, None, 0.25, 0.0
    expected = attend(*arguments)
    keys[1, :, :, 5:] = values[1, :, 5:] = torch.nan
    assert torch.equal(attend(*arguments), expected)
