"""EAGLE-1 and EAGLE-2, which share their weights: predict the target's next final state, and read its output layer."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from specdec.errors import SpecdecError
from specdec.heads.base import Head, require_match
from specdec.heads.config import HeadConfig, block_like
from specdec.heads.layers import DecoderLayer, Rotary
from specdec.heads.tapped import EMBEDDING
from specdec.ops.attention import Attend
from specdec.target.info import TargetInfo
from specdec.target.model import Target

BIAS = "fc.bias"
MOST_PUBLISHED_LAYERS = 2
"""A config with more layers is taken for a whole language model's, without a look at its tensors."""


class Eagle1Config(HeadConfig):
    fc_bias: bool = False

    def left_to_target(self, info: TargetInfo, name: str) -> dict[str, Any]:
        return {}


class FirstBlock(DecoderLayer):
    """Its attention reads its input as it is."""

    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config, 0, reads_tokens=False)
        self.set_submodule("input_layernorm", nn.Identity())


def _own_names(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Older files also hold RoPE's frequencies, and some a copy of the target's output layer."""
    spare = (".inv_freq", "lm_head.weight")
    return {name.removeprefix("model."): tensor for name, tensor in tensors.items() if not name.endswith(spare)}


class Eagle1Head(Head):
    title = "EAGLE-1"
    drafter, objective = "sequential", "features"
    config_class = Eagle1Config
    recipe_keys = ("layers", "intermediate_size")
    defaults: Mapping[str, Any] = {"head.draft_vocab": None}
    engines_draft_trees = True

    config: Eagle1Config

    @classmethod
    def shape(cls, info: TargetInfo) -> dict[str, Any]:
        return block_like(info)

    @classmethod
    def claims(cls, keys: Mapping[str, Any]) -> bool:
        """Its config is that of a very shallow language model. `completed` has the last word."""
        architecture = "".join(keys.get("architectures", ()))
        plain = architecture.removesuffix("Eagle").endswith("ForCausalLM") and "eagle3" not in architecture.lower()
        shallow = keys.get("num_hidden_layers") in range(1, MOST_PUBLISHED_LAYERS + 1)
        return plain and shallow and not {"draft_vocab_size", "dflash_config"} & keys.keys()

    @classmethod
    def published_fields(cls, keys: Mapping[str, Any]) -> dict[str, Any]:
        return {}

    @classmethod
    def completed(cls, config: Eagle1Config, name: str, read: Callable[[], dict[str, Tensor]]) -> HeadConfig:
        """Published configs are not reliable about the biases."""
        if config.specdec.target_layers:
            return config
        tensors, width = _own_names(read()), config.hidden_size
        if "fc.weight" not in tensors or tensors["fc.weight"].shape != (width, 2 * width):
            raise SpecdecError(
                f"{name} is not a draft head: it has no fc.weight that joins an embedding and a state. "
                f"To draft with a language model, write model:{name}."
            )
        biases = {
            "fc_bias": BIAS in tensors and bool(tensors[BIAS].any()),
            "qkv_bias": "layers.0.self_attn.q_proj.bias" in tensors,
            "attention_bias": "layers.0.self_attn.o_proj.bias" in tensors,
        }
        return config.model_copy(update=biases)

    def __init__(self, config: Eagle1Config, target: Target) -> None:
        super().__init__(config, target)
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=config.fc_bias)
        self.rotary, self._own_embedding = Rotary(config), False
        later = (DecoderLayer(config, index, reads_tokens=False) for index in range(1, config.num_hidden_layers))
        self.layers = nn.ModuleList([FirstBlock(config), *later])
        # A bound method, so that the target's layer does not become one of the head's.
        self._target_logits = target.output.without_extras

    def project(self, features: Tensor) -> Tensor:
        return features

    def forward(
        self, tokens: Tensor, states: Tensor, positions: Tensor, attend: Attend, keep: Tensor | None = None
    ) -> Tensor:
        first: Any = self.layers[0]
        x = self.fc(torch.cat([self.embed(tokens), states], -1).to(first.post_attention_layernorm.weight.dtype))
        cos_sin = self.rotary(positions, x.dtype)
        for index, block in enumerate(self.layers):
            x = block(x, cos_sin, attend, keep if index == len(self.layers) - 1 else None)
        return x

    def output_layer(self, x: Tensor) -> Tensor:
        return self._target_logits(x.to(self.embedding.dtype))

    def final_norm(self) -> None:
        return None

    def target_ids(self) -> Tensor:
        return torch.arange(self.config.vocab_size, device=self.embedding.device)

    def add_bias(self) -> None:
        """SGLang always builds one, and would leave it random."""
        if self.fc.bias is None:
            self.fc.bias = nn.Parameter(torch.zeros(self.config.hidden_size))
            self.config = self.config.model_copy(update={"fc_bias": True})

    def engine_keys(self) -> dict[str, Any]:
        """Only SGLang's class has the bias, and only vLLM's goes without."""
        biased = self.config.fc_bias
        return {"architectures": ["LlamaForCausalLM" + "Eagle" * biased], "model_type": "llama"}

    def to_files(self) -> dict[str, Tensor]:
        return dict(self.state_dict()) | ({EMBEDDING: self.embedding} if self._own_embedding else {})

    def from_files(self, tensors: Mapping[str, Tensor]) -> None:
        saved = _own_names(tensors)
        if not self.config.fc_bias and BIAS in saved and not saved[BIAS].any():
            del saved[BIAS]
        require_match(saved, dict(self.state_dict()) | ({EMBEDDING: self.embedding} if EMBEDDING in saved else {}))
        table = saved.pop(EMBEDDING, None)
        # The authors' trainer freezes the target's table, and saves it in float16 whatever its type was.
        if table is not None and not torch.equal(table, self.embedding.to(table)):
            self.embedding, self._own_embedding = table.to(self.embedding, copy=True), True
        self.config = self.config.noting(own_embedding=self._own_embedding)
        self.load_state_dict(saved)
