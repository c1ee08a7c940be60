"""What is known of a target model without loading its weights."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from specdec.errors import SpecdecError
from specdec.target.config_files import is_known_to_transformers
from specdec.target.engine_taps import first_release
from specdec.target.families import SUPPORTED_FAMILIES_TEXT, Family, get_family
from specdec.target.gguf_target import gguf_location, is_gguf_path
from specdec.target.lora import Adapter
from specdec.target.model_files import (
    weight_digests,
)

ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
RECURRENT_LAYERS = {"linear_attention", "conv"}
FORMAT_SUFFIXES = re.compile(r"([-._](b?f(p?)(16|32)|i?q\d\w*|gguf))+$")
"""Matches the dtype, quantisation and extension that end a model's name, as in `-q4_k_m.gguf`."""


@dataclass(frozen=True)
class TargetInfo:
    """A target model's location, config and LoRA adapter, with the facts that follow from them."""

    name: str
    """A Hub id, or the absolute path of a folder or a GGUF file."""
    revision: str | None
    """The Hub commit, or a digest of the local weights."""
    whole_config: PreTrainedConfig
    """The checkpoint's top-level config. A multimodal model nests its text decoder's in it."""
    adapter: Adapter | None = None
    declares_mtp: bool = False
    """Whether config.json declares MTP layers. The checkpoint may still lack their weights."""
    has_remote_code: bool = False
    """Whether the repository ships its own model classes (`auto_map`)."""

    @property
    def config(self) -> PreTrainedConfig:
        """The text decoder's config."""
        return self.whole_config.get_text_config(decoder=True)

    @property
    def family(self) -> Family:
        """The text decoder's row in the table of model families."""
        return get_family(self.config.model_type)

    @property
    def whole_family(self) -> Family:
        """The whole model's row in the table. It differs from `family` if it is multimodal."""
        return get_family(self.whole_config.model_type)

    @property
    def hub_revision(self) -> str | None:
        """The `revision` to pass to the Hub's functions, which is None for a local target."""
        return None if Path(self.name).exists() else self.revision

    @property
    def is_gguf(self) -> bool:
        """Whether the target is a GGUF file."""
        return is_gguf_path(self.name)

    @property
    def location(self) -> tuple[str, dict[str, Any]]:
        """The name and the keyword arguments with which `from_pretrained` finds the target."""
        if self.is_gguf:
            return gguf_location(self.name)
        return self.name, {"revision": self.hub_revision}

    @property
    def identity(self) -> str:
        """A string that identifies the weights and the adapter, for storing with a run or a head.

        It changes whenever the weights do, but also with any other Hub commit, so compare a stored
        one by `has_identity`.
        """
        return f"{self.revision}+{self.adapter.digest}" if self.adapter else str(self.revision)

    def has_identity(self, stored: str) -> bool:
        """Return whether a stored `identity` stands for these weights and this adapter."""
        revision, _, stored_adapter_digest = stored.partition("+")
        adapter_digest = self.adapter.digest if self.adapter else ""
        return stored_adapter_digest == adapter_digest and self.has_weights(revision, self.name)

    def has_weights(self, revision: str, name: str | None) -> bool:
        """Return whether the target's weight files are those that model `name` had at `revision`.

        `revision` is a Hub commit or a digest of local weights.
        """
        if revision == self.revision:
            return True
        if self.is_gguf:
            return False
        other_digests = {revision}
        if name is not None and not Path(name).is_absolute():
            other_digests |= weight_digests(name, revision)
        return not other_digests.isdisjoint(weight_digests(self.name, self.hub_revision))

    @property
    def config_text(self) -> str:
        """All of the config's values but for the model's name, as text for a cache key."""
        fields = self.whole_config.to_dict()
        return repr(sorted(item for item in fields.items() if item[0] != "_name_or_path"))

    @property
    def causal_config(self) -> PreTrainedConfig:
        """The config that transformers builds the language model from."""
        return self.config if self.whole_family.loads_text_model_alone else self.whole_config

    @property
    def architecture(self) -> str | None:
        """The class name, such as `LlamaForCausalLM`, by which engines choose their model code."""
        if self.whole_config.architectures:
            return self.whole_config.architectures[0]
        return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(self.whole_config.model_type)

    @property
    def quantization_settings(self) -> dict[str, Any]:
        """The `quantization_config` of the whole model, or else of its decoder. Empty if none."""
        for config in (self.whole_config, self.config):
            if settings := getattr(config, "quantization_config", None):
                return settings
        return {}

    @property
    def quantization(self) -> str | None:
        """The quantisation method, such as `fp8`, or None for unquantised weights."""
        settings = self.quantization_settings
        return settings.get("quant_method", "bitsandbytes") if settings else None

    @property
    def mixes_streams(self) -> bool:
        """Whether the final hidden state is a learnt mix of several residual streams.

        That is so in DeepSeek-V4 and Kimi K3.
        """
        return any(getattr(self.config, key, None) for key in ("hc_mult", "attn_res_block_size"))

    @property
    def layer_types(self) -> list[str]:
        """Each layer's type, as in the config's `layer_types`.

        Without that list, every layer is `sliding_attention`, even if the model has no window.
        `windows` gives the windows that really apply.
        """
        return getattr(self.config, "layer_types", None) or ["sliding_attention"] * self.layers

    @property
    def layers(self) -> int:
        """The number of decoder layers."""
        return self.config.num_hidden_layers

    @property
    def hidden_size(self) -> int:
        """The size of the text decoder's hidden states."""
        return self.config.hidden_size

    @property
    def vocab_size(self) -> int:
        """The vocabulary size, including any tokens that the adapter added."""
        return (self.adapter and self.adapter.vocab_size) or self.config.vocab_size

    @property
    def rope(self) -> dict[str, Any]:
        """The RoPE parameters of the full-attention layers. Empty with learned positions."""
        parameters = getattr(self.config, "rope_parameters", None) or {}
        return dict(parameters.get("full_attention", parameters))

    @property
    def supports_images(self) -> bool:
        """Whether specdec can run prompts with images on this target."""
        has_vision_tower = getattr(self.whole_config, "vision_config", None) is not None
        return self.whole_family.supports_images and has_vision_tower and not self.is_gguf

    @property
    def uses_mrope(self) -> bool:
        """Whether an image's tokens have a row and a column as positions, as in Qwen's M-RoPE."""
        return self.supports_images and self.whole_family.uses_mrope

    @property
    def has_dynamic_rope(self) -> bool:
        """Whether the RoPE frequencies change once a sequence outgrows the max model length."""
        return self.rope.get("rope_type") in ("dynamic", "longrope")

    @property
    def max_model_len(self) -> int:
        """The max model length: the most tokens, prompt and completion, that decode exactly."""
        if self.rope.get("rope_type") == "longrope":
            # Past this length transformers swaps frequencies and recomputes every key, which a
            # KV cache cannot follow.
            return self.rope["original_max_position_embeddings"]
        return self.config.max_position_embeddings

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Each layer's sliding window or attention chunk size, or None for full attention.

        They come from the config, as some families never pass them to the attention function.
        """
        if self.chunked:
            chunk_size = self.config.attention_chunk_size
            return tuple(chunk_size if "chunked" in kind else None for kind in self.layer_types)
        window = None
        # A stray key in config.json means nothing if the family's config class does not declare it.
        if hasattr(type(self.config), "sliding_window"):
            window = self.config.sliding_window or None
        return tuple(window if kind == "sliding_attention" else None for kind in self.layer_types)

    @property
    def chunked(self) -> bool:
        """Whether the attention windows are fixed chunks, as in Llama 4, and do not slide."""
        return "chunked_attention" in self.layer_types

    def matches_served_name(self, served: str) -> bool:
        """Return whether `served`, a server's name for its model, appears to mean this target.

        The server may hold a local copy or a GGUF file, so the owner or folder, the case and the
        format suffixes are ignored. A target with an adapter goes by the adapter's name.
        """
        name = self.adapter.name if self.adapter else self.name
        return _bare_model_name(served) == _bare_model_name(name)

    def unsupported_error(self, reason: str) -> SpecdecError:
        """Build the error that says that our decoder cannot run this target, with a remedy."""
        if first_release("vllm", self.architecture):
            remedy = (
                "vLLM can return its hidden states, so a head can still be trained: set "
                "data.features to server, and data.server to that vLLM's URL. Measure the head "
                "with `specdec eval --server`."
            )
        else:
            remedy = f"Choose a target of a supported family: {SUPPORTED_FAMILIES_TEXT}."
        model_type = self.whole_config.model_type
        return SpecdecError(
            f"The target {self.name} ({model_type}) is not supported: {reason}. {remedy}"
        )

    @property
    def unsupported_reason(self) -> str | None:
        """The reason, visible in the config, why our decoder cannot run the target, or None.

        It covers what the short comparison with transformers at load could miss or could not run.
        """
        config = self.causal_config
        if not is_known_to_transformers(config):
            if self.has_remote_code:
                return "it needs code from its repository, which specdec does not run"
            return "this release of transformers does not know its family"
        other_layers = set(getattr(self.config, "layer_types", None) or ()) - ATTENTION_LAYERS
        is_known_hybrid = self.family.recurrent_layer and other_layers <= RECURRENT_LAYERS
        if other_layers and not is_known_hybrid:
            return f"it has {' and '.join(sorted(other_layers))} layers"
        is_loadable = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or self.supports_images
        if not is_loadable and getattr(config, "vision_config", None):
            return "it is a multimodal model, and transformers cannot load its language model alone"
        if not is_loadable or config.is_encoder_decoder:
            return "it is not a decoder-only language model"
        if not getattr(self.config, "max_position_embeddings", None):
            return "it is not a transformer with rotary or learned positions"
        return None

    def require_supported(self) -> None:
        """Raise an error if the config shows that our decoder cannot run the target."""
        if reason := self.unsupported_reason:
            raise self.unsupported_error(reason)


def _bare_model_name(name: str) -> str:
    """Return the last component of a Hub id or path, in lower case and without format suffixes."""
    last_component = name.rstrip("/").rpartition("/")[2]
    return FORMAT_SUFFIXES.sub("", last_component.lower())
