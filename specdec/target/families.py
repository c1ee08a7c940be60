"""The table of model families: every fact that specdec keys by a config's `model_type`.

To add a family, add a row to `FAMILIES`. A decoder-only model that needs nothing special runs
without one. A multimodal model has two `model_type`s, and so up to two rows: one for the whole
model (`TargetInfo.whole_family`) and one for its text decoder (`TargetInfo.family`).
"""

from collections.abc import Set
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Family:
    """What is particular to one `model_type`. The defaults describe a family without a row."""

    # Facts about a text decoder.
    fused_layout: Literal["llama", "gemma"] | None = None
    """The layer layout with which `FusedBody` runs it. With None, transformers' layers run."""
    softcaps_attention: bool = False
    """Whether fused layers apply `attn_logit_softcapping`. Gemma 3 has the key but ignores it."""
    recurrent_layer: Literal["short_convolution", "gated_delta_net"] | None = None
    """The kind of recurrent layer that a hybrid model has between its attention layers."""
    uses_harmony: bool = False
    """Whether its chat template is gpt-oss's Harmony, which calls reasoning `thinking`."""
    has_assistant: bool = False
    """Whether Gemma 4's assistant head can draft from its KV cache."""
    served_by: Set[str] = frozenset()
    """The routes, each as "<engine> <route>", on which a serving engine runs a head for it.

    Routes that an engine decides by architecture are listed in engine_taps.yaml instead.
    """
    miscomputed_by: Set[str] = frozenset()
    """The routes on which an engine accepts this family, but computes other drafts than ours."""

    # Facts about the whole checkpoint.
    loads_as: str | None = None
    """The `model_type` under which transformers has the code that its repositories bring."""
    loads_text_model_alone: bool = False
    """Whether this multimodal model's language model is loaded as a family of its own."""
    supports_images: bool = False
    """Whether specdec can prefill prompts with images."""
    uses_mrope: bool = False
    """Whether an image's tokens have a row and a column as positions, as in Qwen's M-RoPE."""
    bidirectional_images: bool = False
    """Whether an image's tokens attend to each other in every layer, whatever the config says."""
    uses_pixtral_processor: bool = False
    """Whether its processor is Pixtral's, which needs help to load without torchvision."""
    served_as_text_model: bool = False
    """Whether every engine runs the same heads for this multimodal model as for its decoder."""
    tool_parser: str | None = None
    """vLLM's tool-call parser, where the markers in the chat template do not identify it.

    vLLM renders these families' prompts in code, or their template has another family's markers.
    """


# Groups of routes for `served_by`.
_MTP = frozenset({"vllm mtp", "sglang mtp"})
_EAGLE1 = frozenset({"vllm eagle1", "sglang eagle1"})
_NATIVE_MTP = frozenset({"vllm native", "sglang native"})
_TRTLLM_EAGLE3 = frozenset({"trtllm eagle3"})
_TRTLLM = _TRTLLM_EAGLE3 | {"trtllm native"}
_LLAMACPP = frozenset({"llamacpp hidden states"})
"""llama.cpp exposes auxiliary hidden states, which EAGLE-3, DFlash and DSpark heads read."""
_DENSE_ROUTES = _MTP | _EAGLE1
_COMMON_ROUTES = _TRTLLM_EAGLE3 | _LLAMACPP
_QWEN_HYBRID_ROUTES = _NATIVE_MTP | _TRTLLM | _LLAMACPP | {"llamacpp native"}

FAMILIES: dict[str, Family] = {
    # Llama, Mistral and their relatives
    "llama": Family(fused_layout="llama", served_by=_DENSE_ROUTES | _COMMON_ROUTES),
    "mistral": Family(fused_layout="llama", served_by=_DENSE_ROUTES | _LLAMACPP),
    "mistral3": Family(
        loads_text_model_alone=True,
        supports_images=True,
        uses_pixtral_processor=True,
        served_as_text_model=True,
    ),
    "smollm3": Family(fused_layout="llama"),
    "mixtral": Family(served_by=_EAGLE1),
    "phi3": Family(served_by=_DENSE_ROUTES),
    "granite": Family(served_by=_LLAMACPP),
    "gpt_oss": Family(fused_layout="llama", uses_harmony=True, served_by=_COMMON_ROUTES),
    # Qwen. MiMo loads as qwen2, which therefore has the native MTP routes.
    "mimo": Family(loads_as="qwen2"),
    "qwen2": Family(fused_layout="llama", served_by=_DENSE_ROUTES | _NATIVE_MTP),
    "qwen2_5_vl": Family(supports_images=True, uses_mrope=True),
    "qwen2_5_vl_text": Family(fused_layout="llama"),
    "qwen3": Family(fused_layout="llama", served_by=_DENSE_ROUTES | _COMMON_ROUTES),
    "qwen3_moe": Family(fused_layout="llama", served_by=_DENSE_ROUTES | _COMMON_ROUTES),
    "qwen3_vl": Family(supports_images=True, uses_mrope=True),
    "qwen3_vl_text": Family(fused_layout="llama"),
    "qwen3_vl_moe": Family(supports_images=True, uses_mrope=True),
    "qwen3_vl_moe_text": Family(fused_layout="llama"),
    "qwen3_next": Family(recurrent_layer="gated_delta_net", served_by=_QWEN_HYBRID_ROUTES),
    "qwen3_5": Family(supports_images=True, uses_mrope=True, served_as_text_model=True),
    "qwen3_5_text": Family(recurrent_layer="gated_delta_net", served_by=_QWEN_HYBRID_ROUTES),
    "qwen3_5_moe": Family(supports_images=True, uses_mrope=True, served_as_text_model=True),
    "qwen3_5_moe_text": Family(recurrent_layer="gated_delta_net", served_by=_QWEN_HYBRID_ROUTES),
    # Gemma
    "gemma2": Family(fused_layout="gemma", softcaps_attention=True),
    "gemma3": Family(supports_images=True, bidirectional_images=True),
    "gemma3_text": Family(fused_layout="gemma", miscomputed_by={"sglang eagle3"}),
    "gemma4": Family(supports_images=True),
    "gemma4_text": Family(
        has_assistant=True, served_by=_LLAMACPP, miscomputed_by={"sglang dspark"}
    ),
    "gemma4_unified_text": Family(has_assistant=True),
    # DeepSeek, Kimi, GLM and MiniMax
    "deepseek_v3": Family(served_by=_NATIVE_MTP | _TRTLLM),
    "deepseek_v32": Family(tool_parser="deepseek_v32"),
    "deepseek_v4": Family(tool_parser="deepseek_v4"),
    "kimi_k2": Family(loads_as="deepseek_v3"),
    "kimi_k25": Family(served_as_text_model=True),
    "kimi_k3": Family(tool_parser="kimi_k3"),
    "glm4_moe": Family(served_by=_NATIVE_MTP),
    "glm4_moe_lite": Family(served_by=_NATIVE_MTP),
    "minimax_m3_vl": Family(tool_parser="minimax_m3"),
    # LFM2
    "lfm2": Family(recurrent_layer="short_convolution", served_by=_LLAMACPP),
    "lfm2_moe": Family(recurrent_layer="short_convolution"),
    # SmolVLM
    "idefics3": Family(supports_images=True),
    "smolvlm": Family(supports_images=True),
}

SUPPORTED_FAMILIES_TEXT = (
    "Llama 2 to 4, Mistral, Qwen2 to 3.6, Gemma 2 to 4, Phi, gpt-oss, DeepSeek-V3, MiMo, LFM2, "
    "SmolVLM, Qwen-VL or GPT-2"
)
"""The families that error messages suggest."""


def get_family(model_type: str | None) -> Family:
    """Return the table's row for `model_type`, or a row of defaults if it has none."""
    return FAMILIES.get(model_type or "") or Family()
