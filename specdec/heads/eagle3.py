"""EAGLE-3: fuse several target layers into one state, then step a small decoder on it. Includes the 3.1 norms."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from specdec.heads.base import TensorMismatch, plan_unrolled_training
from specdec.heads.config import HeadConfig
from specdec.heads.layers import DecoderLayer, Norm, Rotary
from specdec.heads.tapped import OUTPUT, TappedHead
from specdec.ops.attention import Attend
from specdec.target.model import Target

TAPS = "eagle_aux_hidden_state_layer_ids"
DEEPSPEC = "Qwen3Eagle3Model"
NORMS = ("fc_norm", "norm_output", "norm_before_fc", "norm_before_residual")


class Eagle3Head(TappedHead):
    title = "EAGLE-3"
    vocabulary_tensors = ("d2t", "t2d", OUTPUT)
    drafter, objective = "sequential", "unrolled"
    recipe_keys = (*TappedHead.recipe_keys, "fc_norm", "norm_output", "sliding_window")
    engines_draft_trees = True

    @classmethod
    def planned_keys(cls, draft_tokens: int, on_cpu: bool) -> dict[str, Any]:
        # A subclass may have another objective, to which these keys do not apply.
        return plan_unrolled_training(draft_tokens, on_cpu) if cls is Eagle3Head else {}

    @classmethod
    def claims(cls, keys: Mapping[str, Any]) -> bool:
        return "draft_vocab_size" in keys or "eagle3" in "".join(keys.get("architectures", ())).lower()

    @classmethod
    def published_fields(cls, keys: Mapping[str, Any]) -> dict[str, Any]:
        # A plain config is often the target's own, so its model_type says nothing about the block.
        block_type = keys.get("transformer_layer_config", {}).get("model_type")
        architecture = "".join(keys.get("architectures", ()))
        fields: dict[str, Any] = {
            "qk_norm": block_type == "qwen3" or architecture.startswith(("Eagle3Qwen3", DEEPSPEC)),
            "norm_before_residual": keys.get("speculators_model_type") == "eagle3",
        }
        if taps := keys.get(TAPS):
            # The nested list counts layer outputs. Engines join the states in ascending order, whatever the list's.
            nested = taps is keys.get("eagle_config", {}).get(TAPS)
            fields[TAPS] = sorted(tap + nested for tap in taps)
        if architecture == DEEPSPEC:
            if keys.get("num_hidden_layers") != 1:
                raise NotImplementedError("each of its several layers reads the token's embedding")
            fields[TAPS] = sorted(tap + 1 for tap in keys.get("target_layer_ids", ()))
        return fields | {key: keys[key] for key in NORMS if key in keys}

    def __init__(self, config: HeadConfig, target: Target) -> None:
        super().__init__(config, target)
        fused = len(config.taps) * config.hidden_size
        self.input_norm = Norm(config, fused) if config.norm_before_fc else None
        self.fc_norm = nn.ModuleList(Norm(config) for _ in config.taps) if config.fc_norm else None
        self.fc = nn.Linear(fused, config.hidden_size, bias=False)
        self.rotary = Rotary(config)
        blocks = [DecoderLayer(config, index, index == 0) for index in range(config.num_hidden_layers)]
        self.layers = nn.ModuleList(blocks)
        for block in blocks[1:]:
            # Further blocks start near the identity, so a deep head begins to learn as quickly as a shallow one.
            block.self_attn.o_proj.weight.data.mul_(0.1)
            block.mlp.down_proj.weight.data.mul_(0.1)

    def project(self, features: Tensor) -> Tensor:
        if self.input_norm is not None:
            features = self.input_norm(features)
        if self.fc_norm is not None:
            taps = features.chunk(len(self.fc_norm), -1)
            features = torch.cat([norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)], -1)
        return self.fc(features.to(self.norm.weight.dtype))

    def forward(
        self, tokens: Tensor, states: Tensor, positions: Tensor, attend: Attend, keep: Tensor | None = None
    ) -> Tensor:
        embeddings, cos_sin = self.embed(tokens), self.rotary(positions, states.dtype)
        for index, block in enumerate(self.layers):
            states = block(states, cos_sin, attend, keep if index == len(self.layers) - 1 else None, embeddings)
        return self.norm(states) if self.config.norm_output else states

    def readout(self, output: Tensor, previous: Tensor | None = None) -> Tensor:
        return output if self.config.norm_output else self.norm(output)

    def engine_keys(self) -> dict[str, Any]:
        config = self.config
        return {
            "architectures": ["Eagle3Qwen3ForCausalLM" if config.qk_norm else "LlamaForCausalLMEagle3"],
            "model_type": "qwen3" if config.qk_norm else "llama",
            "use_sliding_window": config.sliding_window is not None,
            "num_aux_hidden_states": len(config.taps),
            "eagle_config": {
                # SGLang reads only this list, and counts layer outputs; vLLM prefers the top-level one, of inputs.
                "eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in config.taps],
                # TensorRT-LLM looks for this nowhere else.
                **({"norm_before_fc": True} if config.norm_before_fc else {}),
            },
        }

    def to_files(self) -> dict[str, Tensor]:
        tensors = super().to_files()
        return tensors | {alias: tensors[name] for alias, name in self._aliases().items()}

    def _aliases(self) -> dict[str, str]:
        """From the second block on, SGLang and TensorRT-LLM read vLLM's `input_layernorm` as `hidden_norm`."""
        blocks = range(1, len(self.layers))
        return {f"layers.{n}.hidden_norm.weight": f"layers.{n}.input_layernorm.weight" for n in blocks}

    def _load(self, saved: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
        for alias, name in self._aliases().items():
            del expected[alias]
            if alias in saved and name in saved and not torch.equal(saved.pop(alias), saved[name]):
                raise TensorMismatch(f"{alias} differs from {name}, and engines disagree on which to use")
        super()._load(saved, expected)
