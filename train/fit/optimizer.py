"""The optimisers: Muon for the layers' weight matrices, and AdamW for the other parameters."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from specdec.heads.base import Head
from specdec.train.fit.parallel import full_tensor, shard_like
from specdec.train.recipe import TrainKeys

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
MOMENTUM = 0.95


class Muon(Optimizer):
    """`torch.optim.Muon` with `match_rms_adamw`, but orthogonalising in `dtype`.

    Torch's always uses bfloat16, which is ten times slower on a CPU that lacks it. `steps` is the
    number of Newton-Schulz iterations.
    """

    def __init__(
        self,
        matrices: Iterable[Tensor],
        lr: float,
        weight_decay: float,
        steps: int,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})
        self.steps = steps
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Decay each matrix, and update it by its orthogonalised Nesterov momentum."""
        for group in self.param_groups:
            for matrix in group["params"]:
                state = self.state[matrix]
                if not state:
                    state["momentum"] = torch.zeros_like(matrix)
                momentum = state["momentum"].lerp_(matrix.grad, 1 - MOMENTUM)
                nesterov = matrix.grad.lerp(momentum, MOMENTUM)
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                update = _orthogonalise(full_tensor(nesterov.to(self.dtype)), self.steps)
                scale = 0.2 * math.sqrt(max(matrix.shape))  # This matches AdamW's update RMS.
                matrix.add_(shard_like(update, matrix), alpha=-group["lr"] * scale)


def _orthogonalise(matrix: Tensor, steps: int) -> Tensor:
    """Return `matrix` with its singular values pushed towards 1, by Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T, steps).T
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(steps):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=a)
    return matrix


def new_optimizers(head: Head, keys: TrainKeys, dtype: torch.dtype) -> list[Optimizer]:
    """Create AdamW for a head and, if `train.optimizer` asks, Muon for its layers' matrices.

    Muon orthogonalises in `dtype`. The caller sets the learning rates before each step.
    """
    embeddings = [module.weight for module in head.modules() if isinstance(module, nn.Embedding)]
    token_tables = {*head.output_weights(), *embeddings}
    muon_matrices = []
    adamw_matrices = []
    undecayed = []
    for parameter in head.parameters():
        if not parameter.requires_grad:
            continue
        if parameter.ndim != 2:
            undecayed.append(parameter)
        elif keys.optimizer == "muon" and len(parameter) > 1 and parameter not in token_tables:
            muon_matrices.append(parameter)
        else:
            adamw_matrices.append(parameter)
    groups = [
        {"params": adamw_matrices, "weight_decay": keys.weight_decay},
        {"params": undecayed, "weight_decay": 0.0},
    ]
    optimizers: list[Optimizer] = [AdamW(groups, betas=(0.9, 0.95))]
    if muon_matrices:
        optimizers.append(Muon(muon_matrices, 0.0, keys.weight_decay, keys.muon_steps, dtype))
    return optimizers
