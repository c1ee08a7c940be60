"""Read a target's config without running remote code, even if transformers lacks its family."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.utils import cached_file

from specdec.target.families import get_family

SIZE_KEYS = (
    "hidden_size",
    "num_hidden_layers",
    "vocab_size",
    "num_attention_heads",
    "max_position_embeddings",
)
"""The config keys that every head needs from its target."""
OPTIONAL_KEYS = (
    "model_type",
    "architectures",
    "quantization_config",
    "eos_token_id",
    "tie_word_embeddings",
    "rms_norm_eps",
    "intermediate_size",
    "num_key_value_heads",
    "hc_mult",
    "attn_res_block_size",
)
"""The other keys that are kept from the config of a family that transformers does not know."""
MODELOPT = "hf_quant_config.json"
"""The file in which ModelOpt describes a checkpoint's quantisation."""


def read_config(
    name: str, revision: str | None, config_dict: Mapping[str, Any]
) -> PreTrainedConfig:
    """Build the config object of model `name`, whose config.json holds `config_dict`.

    A family that transformers does not know gets a plain `PreTrainedConfig` with its main sizes.
    """
    model_type = config_dict.get("model_type")
    if alias := get_family(model_type).loads_as:
        dropped_keys = ("model_type", "auto_map")
        fields = {key: value for key, value in config_dict.items() if key not in dropped_keys}
        config = CONFIG_MAPPING[alias].from_dict(fields)
    elif model_type is None or model_type in CONFIG_MAPPING:
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    else:
        config = _build_generic_config(config_dict)
    if "quant_method" not in (getattr(config, "quantization_config", None) or ()):
        _add_modelopt_settings(config, name, revision)
    return config


def is_known_to_transformers(config: PreTrainedConfig) -> bool:
    """Return whether transformers has classes for this config's model family."""
    return type(config) is not PreTrainedConfig


def _build_generic_config(config_dict: Mapping[str, Any]) -> PreTrainedConfig:
    """Build a plain config with only the keys that specdec reads, for an unknown family."""
    config = PreTrainedConfig()
    kept_keys = (*SIZE_KEYS, *OPTIONAL_KEYS)
    vars(config).update({key: config_dict[key] for key in kept_keys if key in config_dict})
    if text_config := config_dict.get("text_config"):
        config.text_config = _build_generic_config(text_config)
    return config


def _add_modelopt_settings(config: PreTrainedConfig, name: str, revision: str | None) -> None:
    """Set `config.quantization_config` from the model's hf_quant_config.json, if it has one.

    ModelOpt's older checkpoints declare their quantisation only in that file.
    """
    path = cached_file(
        name, MODELOPT, revision=revision, _raise_exceptions_for_missing_entries=False
    )
    if path:
        settings = json.loads(Path(path).read_bytes()).get("quantization") or {}
        config.quantization_config = settings | {"quant_method": "modelopt"}
