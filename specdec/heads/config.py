"""A head's config. Its fields are the keys that serving engines read from config.json, plus a block of our own."""

import logging
from typing import Any

from pydantic import BaseModel, ConfigDict, PositiveInt

from specdec.errors import SpecdecError
from specdec.target.info import TargetInfo

log = logging.getLogger(__name__)


class Origin(BaseModel):
    """What a head was trained as, and for."""

    model_config = ConfigDict(frozen=True)

    kind: str
    target: str
    revision: str | None
    target_layers: PositiveInt
    depth: PositiveInt
    chat_options: dict[str, Any] = {}


class HeadConfig(BaseModel):
    model_config = ConfigDict(frozen=True)

    specdec: Origin
    eagle_aux_hidden_state_layer_ids: tuple[int, ...]
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    vocab_size: PositiveInt
    draft_vocab_size: PositiveInt
    max_position_embeddings: PositiveInt
    rope_parameters: dict[str, Any]
    rms_norm_eps: float
    fc_norm: bool
    norm_output: bool

    @property
    def taps(self) -> tuple[int, ...]:
        """The target layers whose *inputs* the head reads, ascending."""
        return self.eagle_aux_hidden_state_layer_ids

    def require_fit(self, info: TargetInfo, name: str) -> None:
        """Refuse a target that the head `name` cannot run on, and warn of one that it was not trained for."""
        origin = self.specdec
        sizes = {
            "hidden size": (self.hidden_size, info.width),
            "vocabulary size": (self.vocab_size, info.vocab_size),
            "layer count": (origin.target_layers, info.layers),
        }
        faults = [f"{what} {ours}, not {theirs}" for what, (ours, theirs) in sizes.items() if ours != theirs]
        if faults:
            raise SpecdecError(
                f"The head {name} does not fit the target {info.name}: it needs {'; '.join(faults)}. "
                f"Use it with {origin.target}, or train a head for this target."
            )
        if origin.revision != info.revision:
            log.warning(
                "The head %s was trained for %s at revision %s. The target %s has other weights or another revision, "
                "so fewer drafts may be accepted.",
                *(name, origin.target, origin.revision, info.name),
            )


def choose_taps(info: TargetInfo, wanted: tuple[int, ...] | None = None) -> tuple[int, ...]:
    """A low, a middle and a high layer, unless `wanted` names others."""
    layers = info.layers
    if wanted is None:
        # The engines' default collides below 7 layers.
        spread = (2, layers // 2, layers - 3) if layers >= 7 else (layers // 4, layers // 2, layers - 1)
        return tuple(sorted(set(spread)))
    if not wanted or list(wanted) != sorted(set(wanted)) or wanted[0] < 0 or wanted[-1] >= layers:
        raise SpecdecError(
            f"head.taps is {list(wanted)}, and the target has {layers} layers. "
            f"Give distinct layer numbers from 0 to {layers - 1}, in ascending order."
        )
    return wanted


def block_like(info: TargetInfo) -> dict[str, Any]:
    """The config fields of a Llama block with the target's sizes."""
    config, heads = info.config, info.config.num_attention_heads
    rope = {key: value for key, value in info.rope.items() if key != "partial_rotary_factor"}
    if not rope or info.rope_varies:
        rope = {"rope_type": "default", "rope_theta": rope.get("rope_theta", 10000.0)}
    return {
        "hidden_size": info.width,
        "intermediate_size": getattr(config, "intermediate_size", None) or 4 * info.width,
        "num_attention_heads": heads,
        "num_key_value_heads": getattr(config, "num_key_value_heads", None) or heads,
        "head_dim": getattr(config, "head_dim", None) or info.width // heads,
        "vocab_size": info.vocab_size,
        "max_position_embeddings": config.max_position_embeddings,
        "rope_parameters": rope,
        "rms_norm_eps": getattr(config, "rms_norm_eps", 1e-5),
    }
