"""A head's config: the keys that serving engines read from config.json, and a `specdec` section."""

import logging
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from specdec.errors import SpecdecError
from specdec.limits import MAX_DRAFT_TOKENS, MAX_HEAD_LAYERS, MAX_INTERMEDIATE_SIZE
from specdec.ops.varlen import WIDEST_HEAD
from specdec.target.info import TargetInfo
from specdec.target.model import FINAL

log = logging.getLogger(__name__)

DEFAULT_DEPTH = 3
"""The draft length assumed for a head whose config states none."""
FALLBACK_HEAD_DIM = 128
"""Used where the target's `head_dim` is too large for attention kernels, as in DeepSeek-V4."""
PORTABLE_ROPE = ("linear", "llama3", "yarn")
"""The RoPE types that a head inherits. They do not depend on the sequence length, and they rotate
all of an attention head's dimensions."""
AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
"""The config key of the target layers whose inputs are the head's auxiliary hidden states."""


class StartingHead(BaseModel):
    """An earlier head whose weights a head started from, as its model card credits it."""

    model_config = ConfigDict(frozen=True)

    name: str
    """Its Hub id, or a description. It is never a local path, since configs are published."""
    license: str | None = None
    data_credit: str | None = None
    mapped: bool = False
    """Whether it was mapped from the hidden states of another target."""
    user_prompts: bool | None = None
    """Whether it learned from a user's own prompts, which may be private. None if not recorded."""


class HeadProvenance(BaseModel):
    """A head's kind, trained depth and target. A published head may leave the target unstated."""

    model_config = ConfigDict(frozen=True)

    kind: str
    depth: Annotated[PositiveInt, Field(le=MAX_DRAFT_TOKENS)]
    target: str | None = None
    revision: str | None = None
    target_layers: PositiveInt | None = None
    adapter: str | None = None
    adapter_digest: str | None = None
    quantization: str | None = None
    native: Literal["mimo", "qwen", "deepseek"] | None = None
    """The tensor layout, for MTP weights that belong in the target's checkpoint."""
    chat_options: dict[str, Any] = {}
    thinking_share: Annotated[float, Field(ge=0, le=1)] | None = None
    """The fraction of its training prompts that were given thinking on, the others having it off.
    None if they kept the mode of `chat_options`."""
    trained_length: PositiveInt | None = None
    """The longest prompt that the head was trained on, or its `train.long_context`, in tokens."""
    own_embedding: bool = False
    """Whether the head came with an embedding table that differs from its target's."""
    own_output: bool | None = None
    """Whether the head's output layer differs from the target's rows. For a published head it is
    None until the weights are read."""
    started_from: tuple[StartingHead, ...] | None = None
    """The heads that this one descends from, the nearest first."""
    user_prompts: bool | None = None
    """Whether it, or a head that it descends from, learned from a user's own prompts, which may be
    private. None if that was not recorded."""

    def has_same_target(self, info: TargetInfo) -> bool:
        """Return whether `info` has the weights, adapter and quantisation that were trained for.

        A published head is compared by its target's name, and matches any if it names none.
        """
        if self.revision:
            same_weights = info.has_weights(self.revision, self.target)
        else:
            same_weights = self.target in (None, info.name)
        adapter_digest = info.adapter.digest if info.adapter else None
        same_adapter = self.adapter_digest == adapter_digest
        return same_weights and same_adapter and self.quantization == info.quantization

    def describe_target(self) -> str:
        """Return the target's name with its revision, adapter and quantisation, for messages."""
        details = []
        if self.revision:
            details.append(f"revision {self.revision[:8]}")
        if self.adapter:
            details.append(f"adapter {self.adapter}")
        if self.quantization:
            details.append(f"quantised with {self.quantization}")
        name = self.target or "an unnamed target"
        return f"{name} ({', '.join(details)})" if details else name


class HeadConfig(BaseModel):
    """The config fields that all kinds of head share, named as in config.json."""

    model_config = ConfigDict(frozen=True)

    specdec: HeadProvenance
    eagle_aux_hidden_state_layer_ids: tuple[int, ...] | None = None
    hidden_size: PositiveInt
    target_hidden_size: PositiveInt | None = None
    """The target's hidden size, if it is not the head's. Such a head has its own embedding table
    and output layer."""
    intermediate_size: Annotated[PositiveInt, Field(le=MAX_INTERMEDIATE_SIZE)]
    num_hidden_layers: Annotated[PositiveInt, Field(le=MAX_HEAD_LAYERS)]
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
    """Biases on the query, key and value projections but not on the output's, as in Qwen2."""
    qk_norm: bool = False
    sliding_window: PositiveInt | None = None
    layer_types: tuple[str, ...] | None = None
    fc_norm: bool = False
    norm_output: bool = False
    norm_before_fc: bool = False
    norm_before_residual: bool = False
    mask_token_id: NonNegativeInt | None = None

    @model_validator(mode="after")
    def _require_mask_token_in_vocabulary(self) -> Self:
        """Raise an error if the mask token's id is outside the target's vocabulary."""
        if (self.mask_token_id or 0) >= self.vocab_size:
            raise ValueError("mask_token_id is outside the vocabulary")
        return self

    def with_provenance(self, **changes: Any) -> Self:
        """Return a copy in which these fields of the provenance, `specdec`, are replaced."""
        return self.model_copy(update={"specdec": self.specdec.model_copy(update=changes)})

    @property
    def taps(self) -> tuple[int, ...]:
        """The target layers whose *inputs* are the head's auxiliary hidden states, ascending.

        It is `(FINAL,)` for a head that reads only the target's final hidden state. The index one
        past the last layer stands for that layer's output, before the final norm.
        """
        return self.eagle_aux_hidden_state_layer_ids or (FINAL,)

    @property
    def aux_hidden_size(self) -> int:
        """The size of each auxiliary hidden state, which is the target's hidden size."""
        return self.target_hidden_size or self.hidden_size

    def window(self, layer: int) -> int | None:
        """Return the sliding window of one of the head's layers, or None for full attention."""
        if self.layer_types and self.layer_types[layer] == "sliding_attention":
            return self.sliding_window
        return None

    def mismatches(self, info: TargetInfo) -> list[str]:
        """Return a phrase for each size that the head needs and the target `info` does not have."""
        head_and_target_sizes = {
            "hidden size": (self.aux_hidden_size, info.hidden_size),
            "vocabulary size": (self.vocab_size, info.vocab_size),
            "layer count": (self.specdec.target_layers or info.layers, info.layers),
        }
        mismatches = [
            f"{label} {head_size}, not {target_size}"
            for label, (head_size, target_size) in head_and_target_sizes.items()
            if head_size != target_size
        ]
        if max(self.taps) > info.layers:
            mismatches.append(
                f"the input of layer {max(self.taps)}, and the target's last is {info.layers - 1}"
            )
        return mismatches

    def fitted(self, info: TargetInfo, name: str, to_train: bool = False) -> Self:
        """Check that the head can run on the target `info`, and return the config to use with it.

        The result has the fields that depend on the target filled in. Mismatched sizes raise
        `SpecdecError`, and other weights of the same size only warn, unless the head is fitted
        `to_train` on them. `name` is the head's name.
        """
        provenance = self.specdec
        if mismatches := self.mismatches(info):
            raise SpecdecError(
                f"The head {name} does not fit the target {info.name}: it needs "
                f"{'; '.join(mismatches)}. Use it with {provenance.target or 'its own target'}, "
                "or train a head for this target."
            )
        if not (to_train or provenance.has_same_target(info)):
            log.warning(
                "The head %s was trained for %s. The target is %s, so fewer drafts may be "
                "accepted.",
                name,
                provenance.describe_target(),
                provenance_for(info, provenance.kind, 1).describe_target(),
            )
        return self.model_copy(update=self.fields_from_target(info, name))

    def fields_from_target(self, info: TargetInfo, name: str) -> dict[str, Any]:
        """Return the config fields that the head `name` leaves to be derived from its target.

        Only another trainer's head may omit its auxiliary layers. It gets the engines' default.
        """
        if self.specdec.target_layers or self.eagle_aux_hidden_state_layer_ids:
            return {}
        return {AUX_LAYERS_KEY: choose_aux_layers(info)}


def provenance_for(info: TargetInfo, kind: str, depth: int, **fields: Any) -> HeadProvenance:
    """Return the provenance of a head trained for the target `info`, with extra `fields`."""
    return HeadProvenance(
        **fields,
        kind=kind,
        depth=depth,
        target=info.name,
        revision=info.revision,
        target_layers=info.layers,
        adapter=info.adapter.name if info.adapter else None,
        adapter_digest=info.adapter.digest if info.adapter else None,
        quantization=info.quantization,
    )


def choose_aux_layers(
    info: TargetInfo, requested: tuple[int, ...] | None = None
) -> tuple[int, ...]:
    """Return the target layers to take auxiliary hidden states from.

    They are `requested`, after a check that they exist and ascend, or by default a low, a middle
    and a high layer.
    """
    num_layers = info.layers
    if requested is None:
        if num_layers >= 7:
            return 2, num_layers // 2, num_layers - 3
        # Below 7 layers, the serving engines' default above would repeat a layer.
        return tuple(sorted({num_layers // 4, num_layers // 2, num_layers - 1}))
    is_ascending = list(requested) == sorted(set(requested))
    if not requested or not is_ascending or requested[0] < 0 or requested[-1] >= num_layers:
        raise SpecdecError(
            f"head.taps is {list(requested)}, and the target has {num_layers} layers. "
            f"Give distinct layer numbers from 0 to {num_layers - 1}, in ascending order."
        )
    return requested


def llama_layer_fields(info: TargetInfo) -> dict[str, Any]:
    """Return the config fields of a head with one Llama decoder layer of the target's sizes."""
    config = info.config
    if getattr(config, "is_heterogeneous", False):  # Gemma 4's sizes differ from layer to layer.
        config = config.per_layer_config[0]
    rope = info.rope
    if rope.get("rope_type") not in PORTABLE_ROPE:
        rope = {"rope_type": "default", "rope_theta": rope.get("rope_theta", 10000.0)}
    rope_parameters = {
        key: value
        for key, value in rope.items()
        if key != "partial_rotary_factor" and "mrope" not in key
    }
    num_heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or info.hidden_size // num_heads
    return {
        "hidden_size": info.hidden_size,
        "intermediate_size": getattr(config, "intermediate_size", None) or 4 * info.hidden_size,
        "num_hidden_layers": 1,
        "num_attention_heads": num_heads,
        "num_key_value_heads": getattr(config, "num_key_value_heads", None) or num_heads,
        "head_dim": head_dim if head_dim <= WIDEST_HEAD else FALLBACK_HEAD_DIM,
        "vocab_size": info.vocab_size,
        "draft_vocab_size": info.vocab_size,
        "max_position_embeddings": config.max_position_embeddings,
        "rope_parameters": rope_parameters,
        "rms_norm_eps": getattr(config, "rms_norm_eps", 1e-5),
    }
