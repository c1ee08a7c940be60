"""Write the config keys of the speculators layout, with which `vllm serve HEAD` needs no more.

vLLM takes the target, the method and the draft length from them. Because the config also has a
`model_type`, it still builds the head from the top-level keys, as the other engines do.
"""

from typing import Any

from specdec.heads.config import HeadConfig
from specdec.serving_engines.registry import default_engine
from specdec.target.info import TargetInfo

KINDS = ("eagle3", "peagle", "dflash", "dflash2", "dspark")
"""The kinds that the layout has. It calls them by the same names."""
LAYER_KEYS = (
    "model_type",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "hidden_act",
    "attention_bias",
    "rms_norm_eps",
    "rope_parameters",
    "max_position_embeddings",
    "sliding_window",
    "use_sliding_window",
    "layer_types",
    "vocab_size",
)
"""The keys of a head's config.json that describe its decoder layers."""


def serves_alone(config: HeadConfig, info: TargetInfo, draft_tokens: int | None) -> bool:
    """Return whether vLLM can serve a published head, whose config is `config`, by its id alone.

    That needs a target on the Hub, with no adapter to merge in.
    """
    provenance = config.specdec
    if provenance.kind not in KINDS or not provenance.target or provenance.adapter_digest:
        return False
    return bool(default_engine().supporting_releases(config, info, draft_tokens))


def speculators_keys(
    document: dict[str, Any], config: HeadConfig, info: TargetInfo, draft_tokens: int | None
) -> dict[str, Any]:
    """Return the keys to add to a head's config.json, `document`, or none if vLLM needs more."""
    if not serves_alone(config, info, draft_tokens):
        return {}
    provenance = config.specdec
    proposal = {"proposal_type": "greedy", "speculative_tokens": draft_tokens or provenance.depth}
    architectures = [info.architecture] if info.architecture else []
    return {
        "speculators_model_type": provenance.kind,
        "speculators_config": {
            "algorithm": provenance.kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {"name_or_path": provenance.target, "architectures": architectures},
        },
        "transformer_layer_config": {key: document[key] for key in LAYER_KEYS if key in document},
    }
