"""Gemma 4's assistants: a narrow stack that has queries only, and attends to the target's own keys and values.

Shapes: H the target's width, D the assistant's, V vocabulary.
"""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import PositiveInt, model_validator
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from specdec.errors import SpecdecError, first_line
from specdec.heads.base import CONFIG, Head, TensorMismatch, require_match
from specdec.heads.config import HeadConfig
from specdec.heads.tapped import OUTPUT
from specdec.ops.attention import Attend
from specdec.ops.kv_cache import LayerShape
from specdec.support.hub import fetch
from specdec.target.hf_body import ForwardContext, use_our_attention
from specdec.target.info import TargetInfo
from specdec.target.model import FINAL, Target

MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
GENERATION, TABLE = "generation_config.json", "model.embed_tokens.weight"
OURS = ("specdec", "format", "version", "dtype", "torch_dtype")


class AssistantConfig(HeadConfig):
    """Its file stays in the published layout, and the fields that every head has are worked out from that."""

    document: dict[str, Any]
    backbone_hidden_size: PositiveInt
    suppress_tokens: tuple[int, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _from_published(cls, fields: dict[str, Any]) -> dict[str, Any]:
        document = {key: value for key, value in fields.items() if key not in OURS}
        text = _stock_config(document).get_text_config()
        sizes = ("intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size", "rms_norm_eps")
        if text.final_logit_softcapping:
            raise ValueError("its logits are capped, which its references apply differently")
        return {
            **{key: getattr(text, key) for key in (*sizes, "max_position_embeddings", "sliding_window", "layer_types")},
            **{key: getattr(text.per_layer_config[0], key) for key in ("num_key_value_heads", "head_dim")},
            **dict.fromkeys(("hidden_size", "backbone_hidden_size"), fields.get("backbone_hidden_size")),
            **{"draft_vocab_size": text.vocab_size, "rope_parameters": {"rope_type": "default"}},
            **{"specdec": fields.get("specdec"), "document": document},
        }

    def owners(self, info: TargetInfo) -> list[int]:
        """For each of its layers, the target's last layer of the same type that has keys of its own."""
        types = info.layer_types[: info.layers - (getattr(info.config, "num_kv_shared_layers", 0) or 0)]
        last = {kind: layer for layer, kind in enumerate(types)}
        return [last[kind] for kind in self.layer_types or () if kind in last]

    def left_to_target(self, info: TargetInfo, name: str) -> dict[str, Any]:
        """Training makes the keys again from those layers' inputs, so that they need no store of their own."""
        owners = self.owners(info)
        if not info.config.model_type.startswith("gemma4") or len(owners) < self.num_hidden_layers:
            raise SpecdecError(f"{name} reads the keys of a Gemma 4, which {info.name} lacks. Use its own target.")
        text = _stock_config(self.document).get_text_config()
        if any(_key_shape(text, own) != _key_shape(info.config, theirs) for own, theirs in enumerate(owners)):
            raise SpecdecError(f"{name} reads keys of other sizes than those of {info.name}. Use its own target.")
        return {"eagle_aux_hidden_state_layer_ids": (*sorted(set(owners)), FINAL)}


def _stock_config(document: Mapping[str, Any]) -> PreTrainedConfig:
    try:
        return AutoConfig.for_model(**json.loads(json.dumps(document)))
    except Exception as error:  # transformers' validators raise classes of their own.
        raise ValueError(first_line(error)) from error


def _key_shape(config: PreTrainedConfig, layer: int) -> tuple[int, int]:
    return config.per_layer_config[layer].num_key_value_heads, config.per_layer_config[layer].head_dim


class AssistantHead(Head):
    """Its output is the next state [H] beside the readout [D]. It hands its `Attend` no real keys or values."""

    title = "Gemma 4 assistant"
    drafter = objective = "assistant"
    config_class = AssistantConfig
    defaults: Mapping[str, Any] = {"head.draft_vocab": None}
    recipe_keys = ("train_output",)

    config: AssistantConfig
    banned: Tensor
    """[V]: what is added to the logits, so that no suppressed token is drafted."""

    @classmethod
    def shape(cls, info: TargetInfo) -> dict[str, Any]:
        raise SpecdecError("An assistant is only fine-tuned. Name a published one as head.init.")

    @classmethod
    def claims(cls, keys: Mapping[str, Any]) -> bool:
        return keys.get("model_type") in MODEL_TYPES

    @classmethod
    def completed(cls, config: AssistantConfig, name: str, read: Callable[[], dict[str, Tensor]]) -> HeadConfig:
        path = fetch(name, [GENERATION], "head") / GENERATION
        try:
            banned = json.loads(path.read_bytes()).get("suppress_tokens") or () if path.exists() else ()
            tokens = tuple(range(config.vocab_size)[token] for token in banned)
        except (ValueError, TypeError, IndexError, AttributeError) as error:
            raise SpecdecError(f"{path} is damaged: {first_line(error)}. Restore it from a copy.") from error
        return config.model_copy(update={"suppress_tokens": tokens})

    def __init__(self, config: AssistantConfig, target: Target) -> None:
        super().__init__(config, target)
        stock = AutoModelForCausalLM.from_config(_stock_config(config.document), dtype=torch.float32)
        self.model, self.pre_projection, self.post_projection = stock.model, stock.pre_projection, stock.post_projection
        self.lm_head, self.masked_embedding = stock.lm_head, stock.masked_embedding
        self.model.embed_tokens = None  # The input is the target's embedding, so this table is only the output layer.
        use_our_attention(self.model)
        self.owners, self._tied = config.owners(target.info), stock.config.tie_word_embeddings
        banned = torch.zeros(config.vocab_size).index_fill_(0, torch.tensor(config.suppress_tokens).long(), -1e4)
        self.register_buffer("banned", banned, persistent=False)

    def project(self, features: Tensor) -> Tensor:
        return features[..., -self.config.hidden_size :]

    def forward(
        self, tokens: Tensor, states: Tensor, positions: Tensor, attend: Attend, keep: Tensor | None = None
    ) -> Tensor:
        config, dtype = self.config, self.model.norm.weight.dtype
        embeddings = self.embed(tokens).to(dtype) * config.hidden_size**0.5
        x = self.pre_projection(torch.cat([embeddings, states[..., : config.hidden_size].to(dtype)], -1)).to(dtype)
        context = ForwardContext(attend, tuple(map(config.window, range(config.num_hidden_layers))), {})
        unused = dict.fromkeys(config.layer_types or (), (x, x))
        readout = self.model(
            inputs_embeds=x, position_ids=positions, shared_kv_states=unused, use_cache=False, specdec_context=context
        ).last_hidden_state
        return torch.cat([self.post_projection(readout), readout], -1)

    def readout(self, output: Tensor, previous: Tensor | None = None) -> Tensor:
        return output[..., self.config.hidden_size :]

    def output_layer(self, x: Tensor) -> Tensor:
        """With clusters, only the tokens of the best few are scored, and no other can be drafted."""
        if (clusters := self.masked_embedding) is None:
            return self.lm_head(x) + self.banned.to(x.dtype)
        best = clusters.centroids(x).topk(clusters.centroid_intermediate_top_k).indices
        tokens = self.clustered_tokens()[best].flatten(-2)
        scores = (F.embedding(tokens, self.lm_head.weight).to(x.dtype) @ x[..., None])[..., 0] + self.banned[tokens]
        return x.new_full((*x.shape[:-1], self.config.vocab_size), -math.inf).scatter(-1, tokens, scores.to(x.dtype))

    def clustered_tokens(self) -> Tensor:
        """[clusters, V / clusters]."""
        return self.masked_embedding.token_ordering.view(self.masked_embedding.num_centroids, -1)

    def output_weights(self) -> list[Tensor]:
        return [self.lm_head.weight]

    def final_norm(self) -> nn.Module:
        return self.model.norm

    def target_ids(self) -> Tensor:
        return torch.arange(self.config.vocab_size, device=self.embedding.device)

    def cache_shapes(self) -> dict[int, LayerShape]:
        return {}

    def engine_keys(self) -> dict[str, Any]:
        return self.config.document

    def documents(self, dtype: str) -> dict[str, dict[str, Any]]:
        origin = self.config.specdec.model_dump(mode="json", exclude_none=True)
        generation = {"suppress_tokens": list(self.config.suppress_tokens) or None}
        return {CONFIG: self.engine_keys() | {"dtype": dtype, "specdec": origin}, GENERATION: generation}

    def to_files(self) -> dict[str, Tensor]:
        tensors = dict(self.state_dict(), **{TABLE: self.lm_head.weight.detach()})
        return {name: tensor for name, tensor in tensors.items() if name != OUTPUT or not self._tied}

    def from_files(self, tensors: Mapping[str, Tensor]) -> None:
        saved = {name: tensor for name, tensor in tensors.items() if name != OUTPUT or not self._tied}
        require_match(saved, self.to_files())
        self.load_state_dict({OUTPUT: saved.pop(TABLE)} | saved)
        every = torch.arange(self.config.vocab_size)
        if self.masked_embedding and not torch.equal(self.masked_embedding.token_ordering.sort().values, every):
            raise TensorMismatch("token_ordering does not hold each token once")
