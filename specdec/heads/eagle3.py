"""EAGLE-3: fuse several target layers into one state, then step a small decoder on it. Includes the 3.1 norms."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from specdec.attention import Attend
from specdec.heads.base import Head, TensorMismatch, require_match
from specdec.heads.config import HeadConfig
from specdec.heads.layers import Block, Norm, Rotary
from specdec.target.model import Target

EMBEDDING = "embed_tokens.weight"


class Eagle3Head(Head):
    d2t: Tensor
    """Offsets, as engines expect them: draft token i is target token i + d2t[i]."""
    t2d: Tensor
    """Whether each target token is in the draft vocabulary."""

    def __init__(self, config: HeadConfig, target: Target) -> None:
        super().__init__(config, target)
        fused = len(config.taps) * config.hidden_size
        self.input_norm = Norm(config, fused) if config.norm_before_fc else None
        self.fc_norm = nn.ModuleList(Norm(config) for _ in config.taps) if config.fc_norm else None
        self.fc = nn.Linear(fused, config.hidden_size, bias=False)
        self.rotary = Rotary(config)
        blocks = [Block(config, index, index == 0) for index in range(config.num_hidden_layers)]
        self.layers = nn.ModuleList(blocks)
        for block in blocks[1:]:
            # Further blocks start near the identity, so a deep head begins to learn as quickly as a shallow one.
            block.self_attn.o_proj.weight.data.mul_(0.1)
            block.mlp.down_proj.weight.data.mul_(0.1)
        self.norm = Norm(config)
        self.lm_head = nn.Linear(config.hidden_size, config.draft_vocab_size, bias=False)
        self.register_buffer("d2t", torch.zeros(config.draft_vocab_size, dtype=torch.long))
        self.register_buffer("t2d", torch.arange(config.vocab_size) < config.draft_vocab_size)
        self._target_rows = target.output.linear.weight.detach()
        self._own_embedding = False

    def project(self, features: Tensor) -> Tensor:
        if self.input_norm is not None:
            features = self.input_norm(features)
        if self.fc_norm is not None:
            taps = features.chunk(len(self.fc_norm), -1)
            features = torch.cat([norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)], -1)
        return self.fc(features.to(self.fc.weight.dtype))

    def forward(
        self, tokens: Tensor, states: Tensor, positions: Tensor, attend: Attend, keep: Tensor | None = None
    ) -> Tensor:
        embeddings, turn = self.embed(tokens), self.rotary(positions, states.dtype)
        for index, block in enumerate(self.layers):
            states = block(states, turn, attend, keep if index == len(self.layers) - 1 else None, embeddings)
        return self.norm(states) if self.config.norm_output else states

    def readout(self, output: Tensor) -> Tensor:
        return output if self.config.norm_output else self.norm(output)

    def output_layer(self, x: Tensor) -> Tensor:
        return self.lm_head(x)

    def final_norm(self) -> Norm:
        return self.norm

    def output_weight(self) -> Tensor:
        return self.lm_head.weight

    def target_ids(self) -> Tensor:
        return torch.arange(len(self.d2t), device=self.d2t.device) + self.d2t

    @torch.no_grad()
    def set_vocabulary(self, ids: Tensor) -> None:
        """Draft the ascending target tokens `ids`, starting from the target's output rows for them."""
        self.d2t.copy_(ids - torch.arange(len(ids), device=ids.device))
        self.t2d.zero_().index_fill_(0, ids.to(self.t2d.device), True)
        self.lm_head.weight.copy_(self._target_rows[ids.to(self._target_rows.device)])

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
        tensors = dict(self.state_dict()) | ({EMBEDDING: self.embedding} if self._own_embedding else {})
        return tensors | {alias: tensors[name] for alias, name in self._aliases().items()}

    def _aliases(self) -> dict[str, str]:
        """From the second block on, SGLang and TensorRT-LLM read vLLM's `input_layernorm` as `hidden_norm`."""
        blocks = range(1, len(self.layers))
        return {f"layers.{n}.hidden_norm.weight": f"layers.{n}.input_layernorm.weight" for n in blocks}

    def from_files(self, tensors: Mapping[str, Tensor]) -> None:
        saved = {name.removeprefix("model.").replace("midlayer.", "layers.0.", 1): t for name, t in tensors.items()}
        if self.config.draft_vocab_size == self.config.vocab_size:
            saved = {"d2t": self.d2t, "t2d": self.t2d, "lm_head.weight": self._target_rows} | saved
        # Engines never read t2d, so some heads leave it out.
        stored_mask = saved.setdefault("t2d", self.t2d) is not self.t2d
        aliases = self._aliases()
        for alias, name in aliases.items():
            if alias in saved and name in saved and not torch.equal(saved.pop(alias), saved[name]):
                raise TensorMismatch(f"{alias} differs from {name}, and engines disagree on which to use")
        expected = {name: tensor for name, tensor in self.to_files().items() if name not in aliases}
        require_match(saved, expected | ({EMBEDDING: self.embedding} if EMBEDDING in saved else {}))
        self._load(saved)
        ids = self.target_ids()
        if ids.min() < 0 or ids.max() >= len(self.t2d) or (ids.diff() <= 0).any():
            raise TensorMismatch("d2t does not hold offsets to ascending target tokens")
        if stored_mask and not torch.equal(ids, self.t2d.nonzero()[:, 0]):
            raise TensorMismatch("d2t and t2d name different tokens")
        self.t2d.zero_().index_fill_(0, ids, True)

    def _load(self, saved: dict[str, Tensor]) -> None:
        table = saved.pop(EMBEDDING, None)
        # Most saved tables are the target's own, which need not be held twice.
        if table is not None and not torch.equal(table, self.embedding.to(table)):
            self.embedding, self._own_embedding = table.to(self.embedding, copy=True), True
        if self.config.specdec.kind == "eagle3":
            origin = self.config.specdec.model_copy(update={"own_embedding": self._own_embedding})
            self.config = self.config.model_copy(update={"specdec": origin})
        self.load_state_dict(saved)
