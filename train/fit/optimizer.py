"""The optimisers: Muon for the layers' matrices, AdamW for the rest."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer

from specdec.heads.base import Head
from specdec.train.fit.parallel import placed_like, whole
from specdec.train.recipe import TrainKeys

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
MOMENTUM = 0.95


class Muon(Optimizer):
    """`torch.optim.Muon` with `match_rms_adamw`, but in a type of our choice.

    Torch's always orthogonalises in bfloat16, which is ten times slower on a CPU that lacks it.
    """

    def __init__(
        self, matrices: Iterable[Tensor], lr: float, weight_decay: float, steps: int, dtype: torch.dtype
    ) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})
        self.steps, self.dtype = steps, dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for matrix in group["params"]:
                state = self.state[matrix]
                if not state:
                    state["momentum"] = torch.zeros_like(matrix)
                ahead = matrix.grad.lerp(state["momentum"].lerp_(matrix.grad, 1 - MOMENTUM), MOMENTUM)
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                size = 0.2 * math.sqrt(max(matrix.shape))
                update = placed_like(_orthogonalise(whole(ahead.to(self.dtype)), self.steps), matrix)
                matrix.add_(update, alpha=-group["lr"] * size)


def _orthogonalise(matrix: Tensor, steps: int) -> Tensor:
    """Push every singular value towards 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T, steps).T
    a, b, c = NEWTON_SCHULZ
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(steps):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix


def new_optimizers(head: Head, keys: TrainKeys, dtype: torch.dtype) -> list[Optimizer]:
    """The loop sets their learning rate before each step."""
    trained = [parameter for parameter in head.parameters() if parameter.requires_grad]
    tables = {*head.output_weights(), *(m.weight for m in head.modules() if isinstance(m, torch.nn.Embedding))}
    for_muon = [p for p in trained if keys.optimizer == "muon" and p.ndim == 2 and len(p) > 1 and p not in tables]
    rest = [p for p in trained if all(p is not other for other in for_muon)]
    groups = [
        {"params": [p for p in rest if p.ndim == 2], "weight_decay": keys.weight_decay},
        {"params": [p for p in rest if p.ndim != 2], "weight_decay": 0.0},
    ]
    adamw = AdamW(groups, betas=(0.9, 0.95))
    return [adamw, Muon(for_muon, 0.0, keys.weight_decay, keys.muon_steps, dtype)] if for_muon else [adamw]
