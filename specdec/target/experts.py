"""A mixture's experts on a GPU, through our Triton kernel, under transformers' interface for such code."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

IMPLEMENTATION = "specdec"
ALIGNMENT = 16
"""The grouped product needs each row of a weight to be a multiple of so many bytes."""
MOST_ROWS = 256
"""With more rows than this for an average expert, as in a long prefill, torch's grouped products take over."""


def use_our_experts(model: PreTrainedModel) -> bool:
    """Returns whether the model has experts, and all of them are of a form that our kernel computes."""
    found: list[Any] = [module for name, module in model.named_modules() if name.endswith(".experts")]
    usable = (getattr(each, "has_gate", False) and not getattr(each, "has_post_expert_norm", False) for each in found)
    if not (found and all(usable)):
        return False
    ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, our_experts)
    for each in found:
        each.config._experts_implementation = IMPLEMENTATION
    return True


def loop_over_unaligned_experts(model: nn.Module) -> None:
    """Have transformers loop over experts whose widths torch's grouped product refuses."""
    for name, module in model.named_modules():
        if name.endswith(".experts") and hasattr(module, "config") and not _is_aligned(module):
            module.config._experts_implementation = "eager"


def _is_aligned(experts: nn.Module) -> bool:
    weights = (weight for weight in experts.parameters(recurse=False) if weight.dim() == 3)
    return all(size * weight.element_size() % ALIGNMENT == 0 for weight in weights for size in weight.shape[1:])


def has_grouped_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch has a kernel for them. Elsewhere it loops over the experts, and reads the device to do so."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10) and dtype == torch.bfloat16


def our_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """`hidden_states` is [tokens, H], and each token's experts and their weights are [tokens, K]."""
    x, count = hidden_states, len(module.down_proj)
    # A compiled round must not branch on its rows.
    long = not torch.compiler.is_compiling() and top_k_index.numel() > MOST_ROWS * count
    if long and has_grouped_products(x.device, x.dtype) and _is_aligned(module):
        return ALL_EXPERTS_FUNCTIONS["grouped_mm"](module, x, top_k_index, top_k_weights)
    experts, order = top_k_index.flatten().sort()
    starts = torch.searchsorted(experts, torch.arange(count + 1, device=x.device))

    def product(inputs: Tensor, name: str) -> Tensor:
        weights, bias = getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None
        return torch.ops.specdec.expert_products(
            inputs, weights.mT if module.is_transposed else weights, bias, order, starts
        )

    outputs = product(module._apply_gate(product(x, "gate_up_proj")), "down_proj")
    return (outputs.unflatten(0, top_k_index.shape) * top_k_weights[..., None]).sum(1).to(x.dtype)
