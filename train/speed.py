"""Trade compile time for speed, and speed for memory, without changing what a head computes."""

from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .objectives.base import Objective


def speed_up(objective: Objective, device: torch.device) -> None:
    """Works on the parts whose rows do not interact. They keep no state, and compile once for any number of rows."""
    keys = objective.keys
    compiled = device.type == "cuda" if keys.compile is None else keys.compile
    for name, module in objective.head.named_modules():
        is_mlp = name.endswith(".mlp")
        # Experts route by value, which one graph cannot follow.
        if compiled and (isinstance(module, nn.RMSNorm) or (is_mlp and not hasattr(module, "experts"))):
            module.forward = torch.compile(module.forward, dynamic=True)
        if keys.checkpoint_activations and is_mlp:
            module.forward = partial(checkpoint, module.forward, use_reentrant=False)
    if compiled:
        objective.loss = torch.compile(objective.loss, dynamic=True) if keys.loss == "kl" else objective.loss
        # FlexAttention has no backward pass on a CPU.
        objective.flex = device.type == "cuda"
