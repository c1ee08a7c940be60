"""What an engine would compute differently from us. Each rule returns a fault, or None.

Verification hides all of these: the engine would give the right text, and accept fewer drafts than we measured.
"""

from collections.abc import Callable
from typing import NamedTuple

from specdec.heads.config import HeadConfig
from specdec.target.info import TargetInfo

FROM_SCRATCH = "Set head.init to random"
OTHER_KIND = "Set head.kind to eagle3"


class Fault(NamedTuple):
    reason: str
    remedy: str
    """Names the recipe key to change."""

    def __str__(self) -> str:
        return f"{self.reason}. {self.remedy}."


Rule = Callable[[HeadConfig, TargetInfo], Fault | None]


def targets(*families: str, remedy: str = "Choose another target.model") -> Rule:
    """The `model_type`s for which the engine can hand a head the states that it reads."""

    def rule(config: HeadConfig, info: TargetInfo) -> Fault | None:
        family = info.config.model_type
        return None if family in families else Fault(f"It has no such drafter for {family} targets", remedy)

    return rule


def lacks(field: str, what: str, remedy: str = FROM_SCRATCH) -> Rule:
    """The engine ignores this field of the config."""
    return lambda config, _: Fault(f"It has no {what}", remedy) if getattr(config, field) else None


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
NO_31_NORMS = (
    lacks("fc_norm", "norm for each tap", "Set head.fc_norm to false"),
    lacks("norm_output", "norm between draft steps", "Set head.norm_output to false"),
)


def shared_embedding(config: HeadConfig, info: TargetInfo) -> Fault | None:
    own = config.specdec.own_embedding
    return Fault("It would swap the head's own embedding table for the target's", FROM_SCRATCH) if own else None


def whole_vocabulary(config: HeadConfig, info: TargetInfo) -> Fault | None:
    if config.draft_vocab_size == config.vocab_size:
        return None
    return Fault("Its selector reads the target's whole vocabulary", "Set head.draft_vocab to null")


def shared_output(config: HeadConfig, info: TargetInfo) -> Fault | None:
    reason = "It reads a block head's logits from the target's whole output layer"
    if config.draft_vocab_size != config.vocab_size:
        return Fault(reason, "Set head.draft_vocab to null")
    return (
        Fault(reason, "Set head.train_output to false and head.init to random") if config.specdec.own_output else None
    )


def layer_outputs(config: HeadConfig, info: TargetInfo) -> Fault | None:
    if config.taps[0] == 0:
        return Fault("It reads layers' outputs, and tap 0 is the embedding", "Start head.taps at 1 or above")
    return None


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
        "head size": config.head_dim * config.num_attention_heads != info.width,
        "MLP width": getattr(info.config, "intermediate_size", None) != config.intermediate_size,
    }
    different = [what for what, differs in differences.items() if differs]
    if not different:
        return None
    return Fault(f"It would give the MTP block the target's {' and '.join(different)}, unlike ours", OTHER_KIND)
