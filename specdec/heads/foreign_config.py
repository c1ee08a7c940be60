"""Read the configs of heads that other trainers wrote: EAGLE, SpecForge, AngelSlim, z-lab, DeepSpec and speculators."""

from collections.abc import Mapping
from typing import Any

from specdec.errors import SpecdecError
from specdec.heads.assistant import AssistantHead
from specdec.heads.config import UNSTATED_DEPTH
from specdec.heads.kinds import KINDS

NESTED = ("eagle_config", "transformer_layer_config", "dflash_config")
MASK_TOKEN_KEYS = ("mask_token_id", "pard_token", "ptd_token_id")
SHARED_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "vocab_size", "draft_vocab_size", "max_position_embeddings", "rms_norm_eps", "attention_bias"),
    "mask_token_id",
)


def translate_config(document: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The fields of a head's config, read as vLLM and SGLang read them."""
    if AssistantHead.claims(document):
        return {**document, "specdec": {"kind": "assistant", "depth": UNSTATED_DEPTH}}
    parts = [*(document.get(part) or {} for part in NESTED), document]
    keys = {key: value for part in parts for key, value in part.items() if value is not None}
    if named := [key for key in MASK_TOKEN_KEYS if key in keys]:
        keys["mask_token_id"] = keys[named[0]]
    try:
        kind = _kind(keys)
        _require_plain_block(keys)
        own = KINDS[kind].published_fields(keys)
    except NotImplementedError as fault:
        raise SpecdecError(
            f"The head {name} cannot be used: {fault}. Give an EAGLE, P-EAGLE, DFlash, DFlash 2 or DSpark head, or a "
            "Gemma 4 assistant."
        ) from fault
    heads, served = keys.get("num_attention_heads") or 1, keys.get("speculators_config") or {}
    proposed = (served.get("proposal_methods") or [{}])[0].get("speculative_tokens")
    depth = own.pop("depth", proposed or keys.get("num_depths") or keys.get("ttt_length") or UNSTATED_DEPTH)
    sliding = "sliding_attention" in keys.get("layer_types", ())
    return {
        "num_key_value_heads": heads,
        "head_dim": keys.get("hidden_size", 0) // heads,
        "draft_vocab_size": keys.get("vocab_size"),
        "rms_norm_eps": 1e-6,
        **{key: keys[key] for key in SHARED_KEYS if key in keys},
        "rope_parameters": _rope(keys),
        "sliding_window": keys.get("sliding_window") if sliding else None,
        "layer_types": keys["layer_types"] if sliding else None,
        **own,
        "specdec": {"kind": kind, "target": (served.get("verifier") or {}).get("name_or_path"), "depth": depth},
    }


def _kind(keys: Mapping[str, Any]) -> str:
    # A kind comes after the one that it extends, whose marks it also bears.
    claimed = (kind for kind in reversed(KINDS) if KINDS[kind].claims(keys))
    kind = keys.get("speculators_model_type") or next(claimed, None)
    if kind not in KINDS:
        raise NotImplementedError(f"it is of kind {kind}" if kind else "its config is not that of a draft head")
    return kind


def _require_plain_block(keys: Mapping[str, Any]) -> None:
    if keys.get("use_aux_hidden_state") is False:
        raise NotImplementedError("it reads the final state in place of fused layers")
    if keys.get("hidden_act", "silu") != "silu":
        raise NotImplementedError(f"its activation is {keys['hidden_act']}")
    if keys.get("target_hidden_size", keys.get("hidden_size")) != keys.get("hidden_size"):
        raise NotImplementedError("it is not as wide as its target")
    if _rope(keys).get("partial_rotary_factor", 1) != 1:
        raise NotImplementedError("its RoPE turns only part of each head")


def _rope(keys: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 4 wrote `rope_theta` and `rope_scaling`; transformers 5 writes `rope_parameters`."""
    rope = {"rope_theta": keys.get("rope_theta", 10000.0), **keys.get("rope_scaling", {})}
    rope |= keys.get("rope_parameters", {})
    rope = {"rope_type": rope.pop("type", "default"), **rope}
    if rope["rope_type"] == "dynamic" and "alpha" in rope:  # Hunyuan's scaling is a fixed change of the base.
        size = keys.get("head_dim") or keys.get("hidden_size", 0) // (keys.get("num_attention_heads") or 1)
        return {"rope_type": "default", "rope_theta": rope["rope_theta"] * rope["alpha"] ** (size / (size - 2))}
    # A head's positions are the same on each of M-RoPE's axes, which makes it the plain kind.
    plain = {key: value for key, value in rope.items() if "mrope" not in key}
    return plain | {"rope_type": "default"} if rope["rope_type"] == "mrope" else plain
