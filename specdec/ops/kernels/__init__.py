"""Triton kernels, registered as `torch.ops.specdec`. Importing any of them needs Triton."""
