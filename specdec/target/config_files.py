"""Read a target's config, also for a family that transformers does not know, and without its repository's code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.utils import cached_file

ALIASES = {"mimo": "qwen2", "kimi_k2": "deepseek_v3"}
"""Families whose repositories bring their own code for what transformers has under another name."""
SIZES = ("hidden_size", "num_hidden_layers", "vocab_size", "num_attention_heads", "max_position_embeddings")
"""What every head needs to know of its target."""
OTHER_KEYS = (
    *("model_type", "architectures", "quantization_config", "eos_token_id", "tie_word_embeddings", "rms_norm_eps"),
    *("intermediate_size", "num_key_value_heads", "hc_mult", "attn_res_block_size"),
)
MODELOPT = "hf_quant_config.json"


def read_config(name: str, revision: str | None, document: Mapping[str, Any]) -> PreTrainedConfig:
    """`document` is what its config.json holds."""
    family = document.get("model_type")
    if family in ALIASES:
        fields = {key: value for key, value in document.items() if key not in ("model_type", "auto_map")}
        config = CONFIG_MAPPING[ALIASES[family]].from_dict(fields)
    elif family is None or family in CONFIG_MAPPING:
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    else:
        config = _sizes_alone(document)
    if "quant_method" not in (getattr(config, "quantization_config", None) or ()):
        _add_modelopt_settings(config, name, revision)
    return config


def is_known(config: PreTrainedConfig) -> bool:
    """Whether transformers has the family's classes."""
    return type(config) is not PreTrainedConfig


def _sizes_alone(document: Mapping[str, Any]) -> PreTrainedConfig:
    config = PreTrainedConfig()
    vars(config).update({key: document[key] for key in (*SIZES, *OTHER_KEYS) if key in document})
    if text := document.get("text_config"):
        config.text_config = _sizes_alone(text)
    return config


def _add_modelopt_settings(config: PreTrainedConfig, name: str, revision: str | None) -> None:
    """ModelOpt's older checkpoints declare their quantisation only in a file of its own."""
    if found := cached_file(name, MODELOPT, revision=revision, _raise_exceptions_for_missing_entries=False):
        settings = json.loads(Path(found).read_bytes()).get("quantization") or {}
        config.quantization_config = settings | {"quant_method": "modelopt"}
