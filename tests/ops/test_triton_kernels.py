"""Each Triton kernel against torch's operators. test_backends.py also runs them together, in whole targets."""

import pytest
import torch

from benchmarks.kernels import CASES, TINY, prepared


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
