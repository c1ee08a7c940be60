"""Read the configs of heads that other trainers wrote: EAGLE, SpecForge, AngelSlim and speculators."""

from collections.abc import Mapping
from typing import Any

from specdec.errors import SpecdecError

TAPS = "eagle_aux_hidden_state_layer_ids"
MASK_TOKEN_KEYS = ("mask_token_id", "pard_token", "ptd_token_id")
SHARED_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "vocab_size", "draft_vocab_size", "max_position_embeddings", "rms_norm_eps", "attention_bias"),
    *("fc_norm", "norm_output", "norm_before_fc", "norm_before_residual", TAPS),
)
UNSTATED_DEPTH = 3


def translate_config(document: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The fields of a `HeadConfig`, read as vLLM and SGLang read them."""
    stated = document.get("speculators_model_type")
    block = document.get("transformer_layer_config") or {}
    nested = document.get("eagle_config") or {}
    keys = {key: value for part in (nested, block, document) for key, value in part.items() if value is not None}
    architecture = "".join(keys.get("architectures", ()))
    mask_token = next((keys[key] for key in MASK_TOKEN_KEYS if key in keys), None)
    fault = _unsupported(keys, stated, architecture)
    if fault:
        raise SpecdecError(f"The head {name} cannot be used: {fault}. Give an EAGLE-3 or P-EAGLE head.")
    fields = {key: keys[key] for key in SHARED_KEYS if key in keys}
    if TAPS in fields:
        # The nested list counts layer outputs. Engines join the states in ascending order, whatever the list's.
        fields[TAPS] = sorted(document.get(TAPS) or [tap + 1 for tap in fields[TAPS]])
    heads, served = keys.get("num_attention_heads") or 1, keys.get("speculators_config") or {}
    proposal = (served.get("proposal_methods") or [{}])[0]
    sliding = "sliding_attention" in keys.get("layer_types", ())
    return {
        "num_key_value_heads": heads,
        "head_dim": keys.get("hidden_size", 0) // heads,
        "draft_vocab_size": keys.get("vocab_size"),
        "rms_norm_eps": 1e-6,
        "norm_before_residual": stated == "eagle3",
        **fields,
        "rope_parameters": _rope(keys),
        # A plain config is often the target's own, so its model_type says nothing about the block.
        "qk_norm": block.get("model_type") == "qwen3" or architecture.startswith("Eagle3Qwen3"),
        "sliding_window": keys.get("sliding_window") if sliding else None,
        "layer_types": keys["layer_types"] if sliding else None,
        "mask_token_id": mask_token,
        "specdec": {
            "kind": stated or ("eagle3" if mask_token is None else "peagle"),
            "target": (served.get("verifier") or {}).get("name_or_path"),
            "depth": proposal.get("speculative_tokens") or keys.get("num_depths") or UNSTATED_DEPTH,
        },
    }


def _unsupported(keys: Mapping[str, Any], stated: str | None, architecture: str) -> str | None:
    if stated not in (None, "eagle3", "peagle"):
        return f"it is of kind {stated}"
    if stated is None and "draft_vocab_size" not in keys and "eagle3" not in architecture.lower():
        return "its config is not that of an EAGLE-3 head"
    if keys.get("use_aux_hidden_state") is False:
        return "it reads the final state in place of fused layers"
    if keys.get("hidden_act", "silu") != "silu":
        return f"its activation is {keys['hidden_act']}"
    if keys.get("target_hidden_size", keys.get("hidden_size")) != keys.get("hidden_size"):
        return "it is not as wide as its target"
    if _rope(keys).get("partial_rotary_factor", 1) != 1:
        return "its RoPE turns only part of each head"
    return None


def _rope(keys: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 4 wrote `rope_theta` and `rope_scaling`; transformers 5 writes `rope_parameters`."""
    rope = {"rope_theta": keys.get("rope_theta", 10000.0), **keys.get("rope_scaling", {})}
    rope |= keys.get("rope_parameters", {})
    return {"rope_type": rope.pop("type", "default"), **rope}
