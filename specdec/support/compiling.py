"""Compile a function once for all the sizes that it will meet, and never fall back to running it uncompiled."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

Inputs = ParamSpec("Inputs")
Output = TypeVar("Output")

MOST_VARIANTS = 128
"""Each model, dtype and drafter makes a variant of the same function. Torch allows 8."""
INDUCTOR = {
    # Whether to pad a matrix product is decided by its rows, which would make variants of sizes.
    "shape_padding": False,
    # It is for fixed shapes only, and in torch 2.11 it fails on a round whose draft length varies.
    "triton.coalesce_tiling_analysis": False,
}


def varying(tensor: Tensor, *axes: int) -> Tensor:
    """Mark the axes whose size changes from call to call. Returns the same tensor.

    Torch gives a size of 1 a variant of its own, whatever the marks.
    """
    torch._dynamo.maybe_mark_dynamic(tensor, [axis % tensor.ndim for axis in axes])
    return tensor


def compiled(function: Callable[Inputs, Output], backend: Any = "inductor") -> Callable[Inputs, Output]:
    """One graph, for every size of the axes that are marked as `varying`. What cannot be compiled is an error."""
    from torch._inductor import config as inductor_config

    # These are private settings, and a torch that has dropped one no longer has the fault that it avoids.
    settings = {name: value for name, value in INDUCTOR.items() if name in inductor_config.get_config_copy()}
    whole = torch.compile(function, fullgraph=True, backend=backend)

    def call(*args: Inputs.args, **kwargs: Inputs.kwargs) -> Output:
        with torch._dynamo.config.patch(recompile_limit=MOST_VARIANTS), inductor_config.patch(settings):
            return whole(*args, **kwargs)

    return call
