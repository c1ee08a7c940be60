"""What an engine would compute differently from us. Each rule returns None, or a fault with the releases that have it.

Verification hides all of these: the engine would give the right text, and accept fewer drafts than we measured.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from specdec.heads.config import HeadConfig, block_like
from specdec.target.engine_taps import first_release
from specdec.target.info import TargetInfo

FROM_SCRATCH = "Set head.init to random"
OTHER_KIND = "Set head.kind to eagle3"
OTHER_TARGET = "Choose another target.model"
SERVED_MULTIMODAL = ("qwen3_5", "qwen3_5_moe", "kimi_k25", "mistral3")
OWN_HEAD_SIZE_SINCE = "0.35"
"""From this release on, vLLM gives an MTP block the target's head size. Before, its heads divided the width."""


def ordered(release: str) -> tuple[int, ...]:
    """The major and the minor number. No rule differs between patch releases."""
    return tuple(map(int, release.split(".")[:2]))


class Fault(NamedTuple):
    reason: str
    remedy: str
    """Names the recipe key to change."""
    since: str = "0.0"
    """The engine's first release that has this fault."""
    before: str | None = None
    """Its first release that no longer has it."""
    keys: Mapping[str, Any] = {}
    """The recipe keys that would spare a new head this fault."""

    def holds_in(self, release: str) -> bool:
        return ordered(self.since) <= ordered(release) and (not self.before or ordered(release) < ordered(self.before))

    def __str__(self) -> str:
        return f"{self.reason}. {self.remedy}."


Rule = Callable[[HeadConfig, TargetInfo], Fault | None]


def tapped(*interfaces: str) -> Rule:
    """The engine hands out the target's taps, through one of these interfaces of `engine_taps`."""

    def rule(config: HeadConfig, info: TargetInfo) -> Fault | None:
        releases = filter(None, (first_release(each, info.architecture) for each in interfaces))
        reason = f"It has no such drafter for {info.whole_config.model_type} targets"
        return Fault(reason, OTHER_TARGET, before=min(releases, key=ordered, default=None))

    return rule


def never(reason: str, remedy: str, *families: str, since: str = "0.0") -> Rule:
    """A fault of every head on a route, or of those for targets of these `model_type`s."""
    fault = Fault(reason, remedy, since)
    return lambda _, info: fault if not families or info.config.model_type in families else None


def targets(*families: str, remedy: str = OTHER_TARGET, unwraps: bool = False) -> Rule:
    """The `model_type`s for which the engine can hand a head the states that it reads.

    A multimodal target counts as its language model only if the engine `unwraps` that, or is known to serve the whole.
    """

    def rule(config: HeadConfig, info: TargetInfo) -> Fault | None:
        whole = info.whole_config.model_type
        family = info.config.model_type if unwraps or whole in SERVED_MULTIMODAL else whole
        return None if family in families else Fault(f"It has no such drafter for {family} targets", remedy)

    return rule


def lacks(field: str, what: str, remedy: str = FROM_SCRATCH) -> Rule:
    """The engine ignores this field of the config."""
    return lambda config, _: Fault(f"It has no {what}", remedy) if getattr(config, field) else None


def lacks_switch(key: str, what: str) -> Rule:
    """The same, for a field that a recipe key switches off."""
    fault = Fault(f"It has no {what}", f"Set head.{key} to false", keys={f"head.{key}": False})
    return lambda config, _: fault if getattr(config, key) else None


PLAIN_BLOCK = (
    lacks("qk_norm", "query and key norms in a head"),
    lacks("sliding_window", "sliding window in a head's config", "Train a new head, with head.sliding_window null"),
)
PLAIN_RESIDUAL = lacks("norm_before_residual", "norm before the residual")
FIRST_SLOT_IS_ROOT = lacks("sample_from_anchor", "DFlash whose root drafts too")
TWO_WAY_BLOCK = (
    lacks("sliding_window", "window that is known to match a block head's"),
    lacks("is_causal", "causal block that is known to match ours"),
)
NO_BIAS = lacks("attention_bias", "attention bias in a head")
NO_31_NORMS = (lacks_switch("fc_norm", "norm for each tap"), lacks_switch("norm_output", "norm between draft steps"))
NO_QKV_BIAS = lacks("qkv_bias", "bias on an EAGLE-1 head's queries, keys and values")
WHOLE_VOCABULARY = {"head.draft_vocab": None}


def shared_embedding(config: HeadConfig, info: TargetInfo) -> Fault | None:
    own = config.specdec.own_embedding
    return Fault("It would swap the head's own embedding table for the target's", FROM_SCRATCH) if own else None


def whole_vocabulary(config: HeadConfig, info: TargetInfo) -> Fault | None:
    if config.draft_vocab_size == config.vocab_size:
        return None
    return Fault(
        "Its selector reads the target's whole vocabulary", "Set head.draft_vocab to null", keys=WHOLE_VOCABULARY
    )


def shared_output(config: HeadConfig, info: TargetInfo) -> Fault | None:
    reason = "It reads a block head's logits from the target's whole output layer"
    if config.draft_vocab_size != config.vocab_size:
        return Fault(reason, "Set head.draft_vocab to null", keys=WHOLE_VOCABULARY)
    return (
        Fault(reason, "Set head.train_output to false and head.init to random") if config.specdec.own_output else None
    )


def layer_outputs(config: HeadConfig, info: TargetInfo) -> Fault | None:
    if config.taps[0] == 0:
        return Fault("It reads layers' outputs, and tap 0 is the embedding", "Start head.taps at 1 or above")
    return None


def deepseek_first_tap(config: HeadConfig, info: TargetInfo) -> Fault | None:
    """SGLang's classes for latent attention take the ids for layers' outputs only if the first is 1."""
    if getattr(info.config, "kv_lora_rank", None) and config.taps[0] != 2:
        return Fault("It would read each tap of this family one layer early", "Start head.taps at 2")
    return None


def layer_inputs(config: HeadConfig, info: TargetInfo) -> Fault | None:
    if info.layers in config.taps:
        return Fault("It reads layers' inputs, and the head reads the last one's output", FROM_SCRATCH)
    return None


def selector_fits(config: HeadConfig, info: TargetInfo) -> Fault | None:
    """llama.cpp passes the scores of every pair of candidates in a vector of the head's width."""
    most = (math.isqrt(4 * config.hidden_size + 1) - 1) // 2
    if getattr(config, "selector_top_k", 0) <= most:
        return None
    return Fault(f"At this width it has room for {most} candidates", f"Set selector_top_k to {most} in head.options")


def several_taps(config: HeadConfig, info: TargetInfo) -> Fault | None:
    if len(config.taps) == 1:
        return Fault("It skips the fusing layer when there is one tap", "Give head.taps two layers or more")
    return None


def three_taps(config: HeadConfig, info: TargetInfo) -> Fault | None:
    count = len(config.taps)
    return None if count == 3 else Fault(f"It reads three taps, not {count}", "Give head.taps three layers")


def one_layer(config: HeadConfig, info: TargetInfo) -> Fault | None:
    count = config.num_hidden_layers
    return None if count == 1 else Fault(f"It runs one layer, not {count}", "Set head.layers to 1")


def one_input_norm(config: HeadConfig, info: TargetInfo) -> Fault | None:
    both = config.fc_norm and config.norm_before_fc
    return Fault("It applies only one of the head's two input norms", FROM_SCRATCH) if both else None


def target_shaped_block(config: HeadConfig, info: TargetInfo) -> Fault | None:
    """vLLM builds an MTP block from the target's config, and not from the head's."""
    differences = {
        "quantisation": info.quantization is not None,
        "RoPE": info.rope != config.rope_parameters,
        "activation": getattr(info.config, "hidden_act", None) != "silu",
        "multimodal config": info.config is not info.whole_config,
        "MLP width": getattr(info.config, "intermediate_size", None) != config.intermediate_size,
    }
    different = [what for what, differs in differences.items() if differs]
    if not different:
        return None
    return Fault(f"It would give the MTP block the target's {' and '.join(different)}, unlike ours", OTHER_KIND)


def mtp_head_size(config: HeadConfig, info: TargetInfo) -> Fault | None:
    divides = config.head_dim * config.num_attention_heads == info.width
    own = config.head_dim == block_like(info)["head_dim"]
    reason = "It would give the MTP block another head size than ours"
    remedy = "Train a new head, with your release of vLLM in head.engines"
    if divides and own:
        return None
    return Fault(reason, remedy, OWN_HEAD_SIZE_SINCE if divides else "0.0", OWN_HEAD_SIZE_SINCE if own else None)
