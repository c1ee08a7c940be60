"""A head's config. Its fields are the keys that serving engines read from config.json, plus a block of our own."""

import logging
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from specdec.errors import SpecdecError
from specdec.limits import MOST_DRAFT_TOKENS, MOST_HEAD_LAYERS, WIDEST_MLP
from specdec.ops.varlen import WIDEST_HEAD
from specdec.target.info import TargetInfo
from specdec.target.model import FINAL

log = logging.getLogger(__name__)

UNSTATED_DEPTH = 3
USUAL_HEAD = 128
"""For a target whose own heads are wider than attention kernels take, such as DeepSeek-V4."""
PORTABLE_ROPE = ("linear", "llama3", "yarn")
"""Scalings that do not depend on the length, and that turn a whole head."""


class HeadProvenance(BaseModel):
    """What a head was trained as, and for. A published head may not say."""

    model_config = ConfigDict(frozen=True)

    kind: str
    depth: Annotated[PositiveInt, Field(le=MOST_DRAFT_TOKENS)]
    target: str | None = None
    revision: str | None = None
    target_layers: PositiveInt | None = None
    adapter: str | None = None
    adapter_digest: str | None = None
    quantization: str | None = None
    native: Literal["mimo", "qwen", "deepseek"] | None = None
    """The layout, for MTP weights that belong in the target's own checkpoint."""
    chat_options: dict[str, Any] = {}
    trained_length: PositiveInt | None = None
    """The longest prompt that it was trained on, or its `train.long_context`, in tokens."""
    own_embedding: bool = False
    """Whether the head came with an embedding table that is not its target's."""
    own_output: bool | None = None
    """Whether its output layer is other than the target's rows. None until a published head's weights are read."""

    def has_same_target(self, info: TargetInfo) -> bool:
        """Whether the weights, adapter and quantisation agree. A published head knows its target by name at most."""
        weights = info.has_weights(self.revision, self.target) if self.revision else self.target in (None, info.name)
        adapter_digest = info.adapter.digest if info.adapter else None
        return weights and (self.adapter_digest, self.quantization) == (adapter_digest, info.quantization)

    def describe_target(self) -> str:
        extras = [f"revision {self.revision[:8]}"] if self.revision else []
        extras += [f"adapter {self.adapter}"] if self.adapter else []
        extras += [f"quantised with {self.quantization}"] if self.quantization else []
        name = self.target or "an unnamed target"
        return f"{name} ({', '.join(extras)})" if extras else name


class HeadConfig(BaseModel):
    model_config = ConfigDict(frozen=True)

    specdec: HeadProvenance
    eagle_aux_hidden_state_layer_ids: tuple[int, ...] | None = None
    hidden_size: PositiveInt
    intermediate_size: Annotated[PositiveInt, Field(le=WIDEST_MLP)]
    num_hidden_layers: Annotated[PositiveInt, Field(le=MOST_HEAD_LAYERS)]
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    vocab_size: PositiveInt
    draft_vocab_size: PositiveInt
    max_position_embeddings: PositiveInt
    rope_parameters: dict[str, Any]
    rms_norm_eps: float
    attention_bias: bool = False
    qkv_bias: bool = False
    """Qwen2's pattern: no bias on the output projection."""
    qk_norm: bool = False
    sliding_window: PositiveInt | None = None
    layer_types: tuple[str, ...] | None = None
    fc_norm: bool = False
    norm_output: bool = False
    norm_before_fc: bool = False
    norm_before_residual: bool = False
    mask_token_id: NonNegativeInt | None = None

    @model_validator(mode="after")
    def _require_known_mask_token(self) -> Self:
        if (self.mask_token_id or 0) >= self.vocab_size:
            raise ValueError("mask_token_id is outside the vocabulary")
        return self

    def noting(self, **facts: Any) -> Self:
        """With these fields of its origin changed."""
        return self.model_copy(update={"specdec": self.specdec.model_copy(update=facts)})

    @property
    def taps(self) -> tuple[int, ...]:
        """The target layers whose *inputs* the head reads, ascending; or its final state alone.

        The number after the last layer's stands for that layer's output, before the final norm.
        """
        return self.eagle_aux_hidden_state_layer_ids or (FINAL,)

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.layer_types and self.layer_types[layer] == "sliding_attention" else None

    def fitted(self, info: TargetInfo, name: str) -> Self:
        """This config with its taps settled for a target. Refuses one that the head `name` cannot run on."""
        origin, given = self.specdec, origin_for(info, self.specdec.kind, 1)
        sizes = {
            "hidden size": (self.hidden_size, info.width),
            "vocabulary size": (self.vocab_size, info.vocab_size),
            "layer count": (origin.target_layers or info.layers, info.layers),
        }
        faults = [f"{what} {ours}, not {theirs}" for what, (ours, theirs) in sizes.items() if ours != theirs]
        if max(self.taps) > info.layers:
            faults.append(f"the input of layer {max(self.taps)}, and the target's last is {info.layers - 1}")
        if faults:
            raise SpecdecError(
                f"The head {name} does not fit the target {info.name}: it needs {'; '.join(faults)}. "
                f"Use it with {origin.target or 'its own target'}, or train a head for this target."
            )
        if not origin.has_same_target(info):
            log.warning(
                "The head %s was trained for %s. The target is %s, so fewer drafts may be accepted.",
                *(name, origin.describe_target(), given.describe_target()),
            )
        return self.model_copy(update=self.left_to_target(info, name))

    def left_to_target(self, info: TargetInfo, name: str) -> dict[str, Any]:
        """The fields that follow from the target. Only another trainer's head leaves its taps to engines' default."""
        stated = self.specdec.target_layers or self.eagle_aux_hidden_state_layer_ids
        return {} if stated else {"eagle_aux_hidden_state_layer_ids": choose_taps(info)}


def origin_for(info: TargetInfo, kind: str, depth: int, **more: Any) -> HeadProvenance:
    return HeadProvenance(
        **more,
        kind=kind,
        depth=depth,
        target=info.name,
        revision=info.revision,
        target_layers=info.layers,
        adapter=info.adapter.name if info.adapter else None,
        adapter_digest=info.adapter.digest if info.adapter else None,
        quantization=info.quantization,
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
    """The config fields of one Llama block with the target's sizes."""
    # Gemma 4's sizes differ from layer to layer.
    config = info.config.per_layer_config[0] if getattr(info.config, "is_heterogeneous", False) else info.config
    heads, rope = config.num_attention_heads, info.rope
    if rope.get("rope_type") not in PORTABLE_ROPE:
        rope = {"rope_type": "default", "rope_theta": rope.get("rope_theta", 10000.0)}
    head_dim = getattr(config, "head_dim", None) or info.width // heads
    return {
        "hidden_size": info.width,
        "intermediate_size": getattr(config, "intermediate_size", None) or 4 * info.width,
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": getattr(config, "num_key_value_heads", None) or heads,
        "head_dim": head_dim if head_dim <= WIDEST_HEAD else USUAL_HEAD,
        "vocab_size": info.vocab_size,
        "draft_vocab_size": info.vocab_size,
        "max_position_embeddings": config.max_position_embeddings,
        "rope_parameters": {k: v for k, v in rope.items() if k != "partial_rotary_factor" and "mrope" not in k},
        "rms_norm_eps": getattr(config, "rms_norm_eps", 1e-5),
    }
