"""Rules, shared between engines, that detect where an engine would compute a head differently.

Verification hides every such difference: the engine still produces the right text, and only
accepts fewer draft tokens than specdec measured. A rule that concerns one engine is in its module.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from specdec.heads.config import HeadConfig
from specdec.target.engine_taps import first_release
from specdec.target.families import get_family
from specdec.target.info import TargetInfo

# Common remedies.
FROM_SCRATCH = "Set head.init to random"
USE_EAGLE3 = "Set head.kind to eagle3"
USE_DFLASH = "Set head.kind to dflash"
OTHER_TARGET = "Choose another target.model"


def parse_release(release: str) -> tuple[int, ...]:
    """Return a release's major and minor numbers. No rule differs between patch releases."""
    return tuple(map(int, release.split(".")[:2]))


class Incompatibility(NamedTuple):
    """One way in which an engine would compute a head differently from specdec."""

    reason: str
    """A sentence without its full stop, in which "It" is the engine."""
    remedy: str
    """A sentence without its full stop, which names the recipe key to change."""
    since: str = "0.0"
    """The first release of the engine that is affected."""
    before: str | None = None
    """The first release that is no longer affected, if there is one."""
    keys: Mapping[str, Any] = {}
    """The recipe keys, with their values, under which a new head would be compatible."""

    def affects(self, release: str) -> bool:
        """Return whether this release of the engine has the incompatibility."""
        version = parse_release(release)
        if version < parse_release(self.since):
            return False
        return not self.before or version < parse_release(self.before)

    def __str__(self) -> str:
        return f"{self.reason}. {self.remedy}."


Rule = Callable[[HeadConfig, TargetInfo], Incompatibility | None]
"""A check of a head and its target, which returns None if they pass."""


def exposes_hidden_states(*interfaces: str) -> Rule:
    """Make a rule that the engine exposes the target architecture's auxiliary hidden states.

    `interfaces` are sections of engine_taps.yaml, any one of which is enough. The rule always
    returns an incompatibility, which ends at the first release that supports the architecture.
    """

    def rule(config: HeadConfig, info: TargetInfo) -> Incompatibility | None:
        releases = [first_release(interface, info.architecture) for interface in interfaces]
        earliest = min(filter(None, releases), key=parse_release, default=None)
        reason = f"It has no such drafter for {info.whole_config.model_type} targets"
        return Incompatibility(reason, OTHER_TARGET, before=earliest)

    return rule


def serves_family(route: str, remedy: str = OTHER_TARGET, unwraps: bool = False) -> Rule:
    """Make a rule that the target's family lists `route` under `served_by` in the family table.

    A multimodal target counts as its language model only if the engine `unwraps` that model, or
    if the table says that engines serve the two alike.
    """

    def rule(config: HeadConfig, info: TargetInfo) -> Incompatibility | None:
        as_text_model = unwraps or info.whole_family.served_as_text_model
        model_type = (info.config if as_text_model else info.whole_config).model_type
        if route in get_family(model_type).served_by:
            return None
        return Incompatibility(f"It has no such drafter for {model_type} targets", remedy)

    return rule


def rejects_all(reason: str, remedy: str, since: str = "0.0") -> Rule:
    """Make a rule that every head fails, from the release `since` on."""
    incompatibility = Incompatibility(reason, remedy, since)
    return lambda config, info: incompatibility


def ignores_field(field: str, feature: str, remedy: str = FROM_SCRATCH) -> Rule:
    """Make a rule that fails heads whose config sets `field`, a `feature` that the engine lacks."""
    incompatibility = Incompatibility(f"It has no {feature}", remedy)
    return lambda config, info: incompatibility if getattr(config, field) else None


PLAIN_BLOCK = (
    ignores_field("qk_norm", "query and key norms in a head"),
    ignores_field(
        "sliding_window",
        "sliding window in a head's config",
        "Train a new head, with head.sliding_window null",
    ),
)
"""The head's decoder layer must be a plain Llama layer."""
BIDIRECTIONAL_BLOCK = (
    ignores_field("sliding_window", "window that is known to match a block head's"),
    ignores_field("is_causal", "causal block that is known to match ours"),
)
"""A block head's attention must be bidirectional, and have no window."""
FIRST_SLOT_IS_ROOT = ignores_field("sample_from_anchor", "DFlash whose root drafts too")
NO_ATTENTION_BIAS = ignores_field("attention_bias", "attention bias in a head")
NO_QKV_BIAS = ignores_field("qkv_bias", "bias on an EAGLE-1 head's queries, keys and values")


def has_target_width(config: HeadConfig, info: TargetInfo) -> Incompatibility | None:
    """Fail a head whose hidden size is not its target's."""
    if not config.target_hidden_size:
        return None
    return Incompatibility("It needs such a head to be as wide as its target", FROM_SCRATCH)


def shares_embedding(config: HeadConfig, info: TargetInfo) -> Incompatibility | None:
    """Fail a head that has its own embedding table instead of the target's."""
    if incompatibility := has_target_width(config, info):
        return incompatibility
    if not config.specdec.own_embedding:
        return None
    reason = "It would swap the head's own embedding table for the target's"
    return Incompatibility(reason, FROM_SCRATCH)


def shares_embedding_of_equal_width(config: HeadConfig, info: TargetInfo) -> Incompatibility | None:
    """Fail a head with its own embedding table, unless it is not as wide as its target.

    SGLang and TensorRT-LLM go by the widths alone in choosing whose table an EAGLE-3 head gets.
    """
    return None if config.target_hidden_size else shares_embedding(config, info)


def fusion_changes_width(config: HeadConfig, info: TargetInfo) -> Incompatibility | None:
    """Fail a head that is exactly as wide as its several auxiliary hidden states together."""
    if not config.target_hidden_size:
        return None
    if len(config.taps) * config.target_hidden_size != config.hidden_size:
        return None
    reason = "It skips the fusion layer if a head is as wide as its concatenated inputs"
    return Incompatibility(reason, FROM_SCRATCH)


def selector_has_full_vocab(config: HeadConfig, info: TargetInfo) -> Incompatibility | None:
    """Fail a DFlash 2 head that has a reduced draft vocabulary."""
    return _check_full_vocab(config, "Its selector reads the target's whole vocabulary")


def shares_lm_head(config: HeadConfig, info: TargetInfo) -> Incompatibility | None:
    """Fail a block head that has a reduced draft vocabulary, or an LM head of its own."""
    reason = "It reads a block head's logits from the target's whole output layer"
    if incompatibility := _check_full_vocab(config, reason):
        return incompatibility
    if config.specdec.own_output:
        return Incompatibility(reason, "Set head.train_output to false and head.init to random")
    return None


def _check_full_vocab(config: HeadConfig, reason: str) -> Incompatibility | None:
    """Return an incompatibility with this `reason` if the head has a reduced draft vocabulary."""
    if config.draft_vocab_size == config.vocab_size:
        return None
    return Incompatibility(reason, "Set head.draft_vocab to null", keys={"head.draft_vocab": None})


def reads_layer_outputs(config: HeadConfig, info: TargetInfo) -> Incompatibility | None:
    """Fail a head that reads the target's embeddings, which are not the output of any layer."""
    if config.taps[0] != 0:
        return None
    reason = "It captures the outputs of layers, and 0 in head.taps is the embedding"
    return Incompatibility(reason, "Start head.taps at 1 or above")


def reads_several_layers(config: HeadConfig, info: TargetInfo) -> Incompatibility | None:
    """Fail a head that reads the auxiliary hidden states of only one layer."""
    if len(config.taps) != 1:
        return None
    reason = "It skips the fusion layer if a head reads the hidden states of only one layer"
    return Incompatibility(reason, "Give head.taps two layers or more")


PLAIN_EAGLE3 = (
    *PLAIN_BLOCK,
    ignores_field("norm_before_residual", "norm before the residual"),
    shares_embedding_of_equal_width,
    fusion_changes_width,
    reads_several_layers,
    reads_layer_outputs,
)
"""The head must have none of the EAGLE-3 extensions that only vLLM implements."""
