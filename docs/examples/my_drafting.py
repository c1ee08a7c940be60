"""A kind of head and a loss that live outside specdec. docs/extending.md shows how to run them."""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from specdec.heads.config import HeadConfig
from specdec.heads.eagle3 import Eagle3Head
from specdec.target.model import Target


class GatedConfig(HeadConfig):
    """Adds one field, which a recipe sets in `head.options`."""

    gate_width: PositiveInt = 32


class GatedHead(Eagle3Head):
    """EAGLE-3, with a small network that scales each element of the fused state by 0 to 2."""

    title = "Gated EAGLE-3"
    config_class = GatedConfig
    defaults: Mapping[str, Any] = {"train.depth": 4}

    def __init__(self, config: GatedConfig, target: Target) -> None:
        super().__init__(config, target)
        self.gate = nn.Sequential(
            nn.Linear(config.hidden_size, config.gate_width),
            nn.SiLU(),
            nn.Linear(config.gate_width, config.hidden_size),
            nn.Sigmoid(),
        )

    def project(self, features: Tensor) -> Tensor:
        fused = super().project(features)
        return 2 * self.gate(fused) * fused


def log_acceptance(logits: Tensor, labels: Tensor) -> Tensor:
    """Return, for each row, minus the log-probability that a sampled draft token is accepted."""
    return -torch.minimum(logits.softmax(-1), labels).sum(-1).clamp(min=1e-9).log()
