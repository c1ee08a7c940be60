"""Gemma 4's assistants: narrow models that have only queries, and attend to the target's KV cache.

Shapes: H the target's hidden size, D the assistant's hidden size, V vocabulary size.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import PositiveInt, model_validator
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from specdec.errors import SpecdecError, first_line
from specdec.heads.base import CONFIG, Head, TensorMismatch, TensorReader, require_match
from specdec.heads.config import AUX_LAYERS_KEY, HeadConfig
from specdec.heads.tapped import OUTPUT
from specdec.ops.attention import Attend
from specdec.ops.kv_cache import LayerShape
from specdec.support.hub import fetch_head
from specdec.target.hf_body import ForwardContext, use_our_attention
from specdec.target.info import TargetInfo
from specdec.target.model import FINAL, Target

MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
GENERATION = "generation_config.json"
TOKEN_TABLE = "model.embed_tokens.weight"
SPECDEC_KEYS = ("specdec", "format", "version", "dtype", "torch_dtype")
"""The keys of config.json that specdec writes itself."""
TEXT_CONFIG_KEYS = (
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "vocab_size",
    "rms_norm_eps",
    "max_position_embeddings",
    "sliding_window",
    "layer_types",
)
"""The `HeadConfig` fields that are copied from the assistant's text config."""


class AssistantConfig(HeadConfig):
    """An assistant's published config, and the `HeadConfig` fields that are derived from it."""

    document: dict[str, Any]
    """The published config.json, whose layout is kept when the head is saved."""
    backbone_hidden_size: PositiveInt
    suppress_tokens: tuple[int, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _from_published(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Derive this class's fields from the contents of an assistant's config.json."""
        document = {key: value for key, value in fields.items() if key not in SPECDEC_KEYS}
        text_config = _parse_hf_config(document).get_text_config()
        if text_config.final_logit_softcapping:
            raise ValueError("its logits are capped, which its references apply differently")
        num_key_value_heads, head_dim = _kv_shape(text_config, 0)
        return {
            **{key: getattr(text_config, key) for key in TEXT_CONFIG_KEYS},
            "num_key_value_heads": num_key_value_heads,
            "head_dim": head_dim,
            "hidden_size": fields.get("backbone_hidden_size"),
            "backbone_hidden_size": fields.get("backbone_hidden_size"),
            "draft_vocab_size": text_config.vocab_size,
            "rope_parameters": {"rope_type": "default"},
            "specdec": fields.get("specdec"),
            "document": document,
        }

    def kv_source_layers(self, info: TargetInfo) -> list[int]:
        """Return, for each assistant layer, the target layer whose keys and values it attends to.

        That is the target's last layer of the same attention type that does not share another's
        keys. Assistant layers that have no such layer are left out.
        """
        num_shared = getattr(info.config, "num_kv_shared_layers", 0) or 0
        unshared_types = info.layer_types[: info.layers - num_shared]
        last_of_type = {layer_type: index for index, layer_type in enumerate(unshared_types)}
        return [
            last_of_type[layer_type]
            for layer_type in self.layer_types or ()
            if layer_type in last_of_type
        ]

    def fields_from_target(self, info: TargetInfo, name: str) -> dict[str, Any]:
        """Return the auxiliary layers: the target layers attended to, and the final hidden state.

        Training recomputes the keys and values from those layers' inputs, and so need not store
        them. Raises `SpecdecError` if the target lacks the keys that the assistant `name` reads.
        """
        source_layers = self.kv_source_layers(info)
        if not info.family.has_assistant or len(source_layers) < self.num_hidden_layers:
            raise SpecdecError(
                f"{name} reads the keys of a Gemma 4, which {info.name} lacks. Use its own target."
            )
        text_config = _parse_hf_config(self.document).get_text_config()
        for layer, source_layer in enumerate(source_layers):
            if _kv_shape(text_config, layer) != _kv_shape(info.config, source_layer):
                raise SpecdecError(
                    f"{name} reads keys of other sizes than those of {info.name}. "
                    "Use its own target."
                )
        return {AUX_LAYERS_KEY: (*sorted(set(source_layers)), FINAL)}


def _parse_hf_config(document: Mapping[str, Any]) -> PreTrainedConfig:
    """Build a transformers config from a copy of `document`. Raises `ValueError` if invalid."""
    try:
        return AutoConfig.for_model(**json.loads(json.dumps(document)))
    except Exception as error:  # transformers' validators raise exception classes of their own.
        raise ValueError(first_line(error)) from error


def _kv_shape(config: PreTrainedConfig, layer: int) -> tuple[int, int]:
    """Return the number of KV heads and the `head_dim` of one layer of a Gemma 4 config."""
    layer_config = config.per_layer_config[layer]
    return layer_config.num_key_value_heads, layer_config.head_dim


class AssistantHead(Head):
    """A Gemma 4 assistant, run through transformers' own modules.

    It passes no real keys or values to its `Attend`, which must supply the target's.
    """

    title = "Gemma 4 assistant"
    drafter = "assistant"
    objective = "assistant"
    config_class = AssistantConfig
    defaults: Mapping[str, Any] = {"head.draft_vocab": None}
    recipe_keys = ("train_output",)

    config: AssistantConfig
    suppression_bias: Tensor
    """[V]: the logit bias that keeps suppressed tokens from being drafted."""

    @classmethod
    def shape(cls, info: TargetInfo) -> dict[str, Any]:
        """Raise `SpecdecError`, since an assistant cannot be trained from scratch."""
        raise SpecdecError("An assistant is only fine-tuned. Name a published one as head.init.")

    @classmethod
    def matches_published(cls, published: Mapping[str, Any]) -> bool:
        """Return whether a config has the `model_type` of a Gemma 4 assistant."""
        return published.get("model_type") in MODEL_TYPES

    @classmethod
    def complete_config(cls, config: AssistantConfig, name: str, read: TensorReader) -> HeadConfig:
        """Return `config` with the `suppress_tokens` of the head's generation_config.json."""
        path = fetch_head(name, [GENERATION]) / GENERATION
        try:
            generation_config = json.loads(path.read_bytes()) if path.exists() else {}
            listed_tokens = generation_config.get("suppress_tokens") or ()
            # Indexing rejects anything that is not a token, and resolves negative ids.
            tokens = tuple(range(config.vocab_size)[token] for token in listed_tokens)
        except (ValueError, TypeError, IndexError, AttributeError) as error:
            raise SpecdecError(
                f"{path} is damaged: {first_line(error)}. Restore it from a copy."
            ) from error
        return config.model_copy(update={"suppress_tokens": tokens})

    def __init__(self, config: AssistantConfig, target: Target) -> None:
        super().__init__(config, target)
        hf_config = _parse_hf_config(config.document)
        hf_model = AutoModelForCausalLM.from_config(hf_config, dtype=torch.float32)
        self.model = hf_model.model
        self.pre_projection = hf_model.pre_projection
        self.post_projection = hf_model.post_projection
        self.lm_head = hf_model.lm_head
        self.masked_embedding = hf_model.masked_embedding
        # The input is the target's embedding, so the assistant's table is only its output layer.
        self.model.embed_tokens = None
        use_our_attention(self.model)
        self.owners = config.kv_source_layers(target.info)
        """For each layer, the target layer whose keys and values it attends to."""
        self._ties_embeddings = hf_model.config.tie_word_embeddings
        suppressed = torch.tensor(config.suppress_tokens).long()
        bias = torch.zeros(config.vocab_size).index_fill_(0, suppressed, -1e4)
        self.register_buffer("suppression_bias", bias, persistent=False)

    def project(self, features: Tensor) -> Tensor:
        """Return the target's final hidden state, which is the last of the concatenated states."""
        return features[..., -self.config.hidden_size :]

    def forward(
        self,
        tokens: Tensor,
        states: Tensor,
        positions: Tensor,
        attend: Attend,
        keep: Tensor | None = None,
    ) -> Tensor:
        """Run the assistant, and return the next state [H] concatenated with the readout [D].

        `keep` is ignored: every position is returned.
        """
        config = self.config
        dtype = self.model.norm.weight.dtype
        embeddings = self.embed(tokens).to(dtype) * config.hidden_size**0.5
        states = states[..., : config.hidden_size].to(dtype)
        x = self.pre_projection(torch.cat([embeddings, states], -1)).to(dtype)
        windows = tuple(map(config.window, range(config.num_hidden_layers)))
        # transformers requires shared keys and values, but `attend` never reads these.
        placeholder_kv = dict.fromkeys(config.layer_types or (), (x, x))
        readout = self.model(
            inputs_embeds=x,
            position_ids=positions,
            shared_kv_states=placeholder_kv,
            use_cache=False,
            specdec_context=ForwardContext(attend, windows, {}),
        ).last_hidden_state
        return torch.cat([self.post_projection(readout), readout], -1)

    def readout(self, output: Tensor, previous: Tensor | None = None) -> Tensor:
        """Return the part of `forward`'s output that the output layer reads, [..., D]."""
        return output[..., self.config.hidden_size :]

    def output_layer(self, x: Tensor) -> Tensor:
        """Return logits over the full vocabulary, with suppressed tokens pushed far down.

        A clustered output layer scores only the tokens of its best clusters. The rest get -inf.
        """
        clusters = self.masked_embedding
        if clusters is None:
            return self.lm_head(x) + self.suppression_bias.to(x.dtype)
        top_clusters = clusters.centroids(x).topk(clusters.centroid_intermediate_top_k).indices
        tokens = self.clustered_tokens()[top_clusters].flatten(-2)
        token_weights = F.embedding(tokens, self.lm_head.weight).to(x.dtype)
        scores = (token_weights @ x[..., None])[..., 0] + self.suppression_bias[tokens]
        logits = x.new_full((*x.shape[:-1], self.config.vocab_size), -math.inf)
        return logits.scatter(-1, tokens, scores.to(x.dtype))

    def clustered_tokens(self) -> Tensor:
        """Return the token ids in each cluster of the output layer, [clusters, V / clusters]."""
        return self.masked_embedding.token_ordering.view(self.masked_embedding.num_centroids, -1)

    def output_weights(self) -> list[Tensor]:
        """Return the output layer's weight, as a list of one matrix."""
        return [self.lm_head.weight]

    def final_norm(self) -> nn.Module:
        """Return the norm before the output layer."""
        return self.model.norm

    def target_ids(self) -> Tensor:
        """Return all of the target's token ids, since the head drafts from the full vocabulary."""
        return torch.arange(self.config.vocab_size, device=self.embedding.device)

    def cache_shapes(self) -> dict[int, LayerShape]:
        """Return no KV cache shapes, since an assistant reads the target's cache."""
        return {}

    def engine_keys(self) -> dict[str, Any]:
        """Return the published config.json, which is what serving engines read."""
        return self.config.document

    def documents(self, dtype: str) -> dict[str, dict[str, Any]]:
        """Return the contents of config.json and generation_config.json, by file name."""
        provenance = self.config.specdec.model_dump(mode="json", exclude_none=True)
        return {
            CONFIG: self.engine_keys() | {"dtype": dtype, "specdec": provenance},
            GENERATION: {"suppress_tokens": list(self.config.suppress_tokens) or None},
        }

    def to_files(self) -> dict[str, Tensor]:
        """Return the tensors to save, with the output layer as the embedding table."""
        tensors = dict(self.state_dict())
        tensors[TOKEN_TABLE] = self.lm_head.weight.detach()
        if self._ties_embeddings:
            del tensors[OUTPUT]
        return tensors

    def from_files(self, tensors: Mapping[str, Tensor]) -> None:
        """Load tensors in the published layout, and check that clusters hold each token once."""
        saved = dict(tensors)
        if self._ties_embeddings:
            saved.pop(OUTPUT, None)
        require_match(saved, self.to_files())
        saved.setdefault(OUTPUT, saved.pop(TOKEN_TABLE))
        self.load_state_dict(saved)
        if self.masked_embedding:
            sorted_tokens = self.masked_embedding.token_ordering.sort().values
            if not torch.equal(sorted_tokens, torch.arange(self.config.vocab_size)):
                raise TensorMismatch("token_ordering does not hold each token once")
