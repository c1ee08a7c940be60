"""Triton kernels, registered as `torch.ops.specdec`. Importing one of these modules needs Triton."""
