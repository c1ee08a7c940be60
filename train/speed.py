"""Trade compile time for speed, and speed for memory, without changing what a head computes."""

from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from specdec.compiling import compiled, varying
from specdec.heads.layers import MLP, Gate, gated

from .loss import Loss, kl_loss
from .objectives.base import Objective
from .recipe import TrainKeys


def compiles(keys: TrainKeys, device: torch.device) -> bool:
    return device.type == "cuda" if keys.compile is None else keys.compile


def speed_up(objective: Objective, device: torch.device) -> None:
    """Compiles the long chains of elementwise operations, each once for any number of rows.

    Matrix products are left to autocast, which keeps one half-precision copy of a weight for all depths. A compiled
    one would keep a copy for each.
    """
    keys = objective.keys
    compiling = compiles(keys, device)
    for name, module in objective.head.named_modules():
        if compiling and isinstance(module, MLP):
            module.gated = partial(_gated, compiled(gated))
        if keys.checkpoint_activations and name.endswith(".mlp"):
            module.forward = partial(checkpoint, module.forward, use_reentrant=False)
    if compiling:
        objective.loss = partial(_loss, compiled(kl_loss)) if keys.loss == "kl" else objective.loss
        # FlexAttention has no backward pass on a CPU.
        objective.flex = device.type == "cuda"


def _gated(function: Gate, gate: Tensor, up: Tensor) -> Tensor:
    return function(varying(gate, -2), varying(up, -2))


def _loss(function: Loss, logits: Tensor, p: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    # The weights are a part of a longer tensor, whose size and alignment would each make a variant.
    return function(varying(logits, 0), varying(p, 0), varying(weights.clone(), 0))
