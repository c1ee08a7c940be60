"""What the null GPU replaces inside torch, because the library behind it needs a real device."""

import warnings

import torch
import torch._inductor.config
from torch._meta_registrations import meta__scaled_dot_product_cudnn_attention

from tests.nullgpu.counters import counter

_library = torch.library.Library("aten", "IMPL")


def _cudnn_attention(q, k, v, bias, logsumexp, dropout=0.0, causal=False, debug=False, *, scale=None):
    counter("launches").value += 1
    outputs = meta__scaled_dot_product_cudnn_attention(q, k, v, bias, logsumexp, dropout, causal, debug, scale)
    scalar = torch.empty((), dtype=torch.long, device=q.device)
    return tuple(scalar if isinstance(each, torch.Tensor) and each.is_meta else each for each in outputs)


def install():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Torch warns that a kernel is overridden, which is the purpose.
        _library.impl("_scaled_dot_product_cudnn_attention", _cudnn_attention, "CUDA")
    # Every candidate takes the same time here, so compiling several would only cost minutes.
    torch._inductor.config.triton.autotune_pointwise = False
