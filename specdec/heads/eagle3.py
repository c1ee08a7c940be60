"""EAGLE-3: fuse several target layers into one state, then step a small decoder on it. Includes the 3.1 norms."""

from typing import Any

import torch
from torch import Tensor, nn

from specdec.attention import Attend
from specdec.heads.base import Head
from specdec.heads.config import HeadConfig
from specdec.heads.layers import Block, Norm, Rotary


class Eagle3Head(Head):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config)
        self.fc_norm = nn.ModuleList(Norm(config) for _ in config.taps) if config.fc_norm else None
        self.fc = nn.Linear(len(config.taps) * config.hidden_size, config.hidden_size, bias=False)
        self.rotary = Rotary(config)
        self.layers = nn.ModuleList(Block(config, index, index == 0) for index in range(config.num_hidden_layers))
        self.norm = Norm(config)

    def project(self, features: Tensor) -> Tensor:
        if self.fc_norm is not None:
            taps = features.chunk(len(self.fc_norm), -1)
            features = torch.cat([norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)], -1)
        return self.fc(features.to(self.fc.weight.dtype))

    def forward(
        self, embeddings: Tensor, states: Tensor, positions: Tensor, attend: Attend, keep: Tensor | None = None
    ) -> Tensor:
        turn = self.rotary(positions, states.dtype)
        for index, block in enumerate(self.layers):
            states = block(embeddings, states, turn, attend, keep if index == len(self.layers) - 1 else None)
        return self.norm(states) if self.config.norm_output else states

    def readout(self, output: Tensor) -> Tensor:
        return output if self.config.norm_output else self.norm(output)

    def engine_keys(self) -> dict[str, Any]:
        taps = self.config.taps
        return {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_aux_hidden_states": len(taps),
            # SGLang reads only this list, and counts layer outputs; vLLM prefers the top-level one, of inputs.
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in taps]},
            "norm_before_residual": False,
        }
