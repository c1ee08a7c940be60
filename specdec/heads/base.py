"""What every kind of head provides. A head knows nothing of caches, masks or losses."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.heads.config import HeadConfig
from specdec.ops.attention import Attend
from specdec.ops.kv_cache import LayerShape
from specdec.target.info import TargetInfo
from specdec.target.model import Target

CONFIG = "config.json"


class Head(nn.Module, ABC):
    """One `forward` serves training and drafting. Shapes: B rows, T positions, H width.

    What it borrows from its target is held outside its state, so it is neither trained nor checkpointed.
    The class attributes and class methods describe the kind.
    """

    title: str
    drafter: Any
    """How it drafts: a name in `specdec.drafters.load.DRAFTERS`, or a `HeadDrafter` class."""
    objective: Any
    """How it trains: a name in `specdec.train.objectives.OBJECTIVES`, or an `Objective` class."""
    config_class: type[HeadConfig] = HeadConfig
    recipe_keys: tuple[str, ...] = ()
    """The `head.*` keys that shape it. A recipe that changes another is refused."""
    defaults: Mapping[str, Any] = {}
    """Dotted recipe keys whose defaults differ for this kind."""
    deepest: int | None = None
    """The largest `train.depth`."""
    vocabulary_tensors: tuple[str, ...] = ()
    """Every tensor that depends on the draft vocabulary. Naming them lets a run change that vocabulary midway."""
    engines_draft_trees: bool = False
    """Whether the serving engines that draft trees can do so with this kind."""

    @classmethod
    @abstractmethod
    def shape(cls, info: TargetInfo) -> dict[str, Any]:
        """The config fields of a new head for this target, before the recipe changes any."""

    @classmethod
    def shipped(cls, info: TargetInfo) -> tuple[HeadConfig, Callable[[], dict[str, Tensor]]] | None:
        """A head of this kind inside the target's own checkpoint: its config, and what reads its tensors."""
        return None

    @classmethod
    def claims(cls, keys: Mapping[str, Any]) -> bool:
        """Whether another trainer's config, which states no kind, is of this one."""
        return False

    @classmethod
    def published_fields(cls, keys: Mapping[str, Any]) -> dict[str, Any]:
        """The config fields of this kind in another trainer's config, and its `depth` if it has one.

        Raises `NotImplementedError`, with the reason, for a head that we would compute differently.
        """
        raise NotImplementedError(f"specdec reads only its own {cls.title} heads")

    @classmethod
    def completed(cls, config: Any, name: str, read: Callable[[], dict[str, Tensor]]) -> HeadConfig:
        """The config of the head `name`, with whatever only its tensors or its other files say."""
        return config

    @classmethod
    def planned_keys(cls, draft_tokens: int, on_cpu: bool) -> dict[str, Any]:
        """Return the dotted recipe keys that `specdec train MODEL` sets for a new head.

        `draft_tokens` is the draft length that the head will be evaluated with.
        """
        return {}

    @classmethod
    def extra_activation_bytes(cls, config: HeadConfig, dtype_size: int) -> int:
        """Return the activation memory per row and layer beyond that of a Llama decoder layer.

        `dtype_size` is the size in bytes of the dtype that matrix products run in.
        """
        return 0

    @classmethod
    def adjust_new_config(
        cls,
        config: HeadConfig,
        saved_shape: Callable[[str], Sequence[int] | None],
        vllm_derives_head_dim: bool,
    ) -> HeadConfig:
        """Return a new head's config, changed in any size that the user's vLLM release dictates.

        `saved_shape(name)` is a tensor's shape in the checkpoint of a run that is being resumed,
        or None. `vllm_derives_head_dim` says that the release ignores the target's `head_dim`, and
        divides the hidden size by the number of attention heads.
        """
        return config

    def __init__(self, config: HeadConfig, target: Target) -> None:
        super().__init__()
        self.config = config
        self.embedding = target.embedding

    @abstractmethod
    def project(self, features: Tensor) -> Tensor:
        """The target's features to states [B, T, H]."""

    @abstractmethod
    def forward(
        self, tokens: Tensor, states: Tensor, positions: Tensor, attend: Attend, keep: Tensor | None = None
    ) -> Tensor:
        """The next states, for all positions or only for those in `keep`; the others still give keys and values."""

    @abstractmethod
    def output_layer(self, x: Tensor) -> Tensor:
        """Logits over the draft vocabulary, given a `readout`."""

    @abstractmethod
    def final_norm(self) -> Any:
        """The norm before the output layer, or None."""

    @abstractmethod
    def target_ids(self) -> Tensor:
        """The draft vocabulary, as ascending target tokens."""

    @abstractmethod
    def engine_keys(self) -> dict[str, Any]:
        """What config.json needs beyond the config's own fields, for an engine to compute what we do."""

    @abstractmethod
    def to_files(self) -> dict[str, Tensor]:
        """The tensors to save, under the names that engines expect."""

    @abstractmethod
    def from_files(self, tensors: Mapping[str, Tensor]) -> None:
        """Load saved tensors. Raises `TensorMismatch` unless they are exactly the right ones."""

    def documents(self, dtype: str) -> dict[str, dict[str, Any]]:
        """The JSON files to save, by name. The type and RoPE are also in the keys that transformers 4 reads."""
        rope = self.config.rope_parameters
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        fields = {
            **self.engine_keys(),
            **self.config.model_dump(mode="json", exclude_none=True),
            **{"hidden_act": "silu", "tie_word_embeddings": False, "dtype": dtype, "torch_dtype": dtype},
            **{"rope_theta": rope["rope_theta"], "rope_scaling": None if rope["rope_type"] == "default" else scaling},
        }
        return {CONFIG: fields}

    def embed(self, tokens: Tensor) -> Tensor:
        """Rows of the table without a family's scale, which is how engines feed a head."""
        return F.embedding(tokens, self.embedding)

    def begin(self, ids: Tensor) -> None:
        """Called once on a new head, before training, with the ascending tokens that its loss will cover."""

    def readout(self, output: Tensor, previous: Tensor | None = None) -> Tensor:
        """What the output layer reads, given what `forward` returned. A block head also gets the tokens before."""
        return output

    def confidence(self, readout: Tensor) -> Tensor | None:
        """The logit of each draft's chance of being accepted if those before it are, for a head that estimates it."""
        return None

    def calibrate(self, pairs: Tensor) -> None:
        """Take the scale and the shift of `confidence` for each depth, [depth, 2], that validation has fitted."""

    def calibrated(self, confidence: Tensor, depth: int) -> Tensor:
        """`confidence` in the drafts of one depth, counted from 0, with its scale and shift."""
        return confidence

    def logits(self, output: Tensor) -> Tensor:
        return self.output_layer(self.readout(output))

    def output_weights(self) -> list[Tensor]:
        """The output layer's matrix, in parts that read the readout side by side; none if it is the target's.

        The first part starts as the target's rows, and trains only with `head.train_output`.
        """
        return []

    def cache_shapes(self) -> dict[int, LayerShape]:
        config = self.config
        shape = LayerShape(config.num_key_value_heads, config.head_dim, config.head_dim)
        return dict.fromkeys(range(config.num_hidden_layers), shape)

    def cast(self, dtype: torch.dtype) -> Self:
        """Like `to(dtype)`, but RoPE frequencies stay float32: rounded ones would turn distant positions wrongly."""
        for parameter in self.parameters():
            parameter.data = parameter.data.to(dtype)
        return self


def plan_unrolled_training(draft_tokens: int, on_cpu: bool) -> dict[str, Any]:
    """Return the planned recipe keys of a head that is unrolled once per draft token.

    A GPU trains one step deeper than the head will draft. A CPU trains the deeper steps on only a
    fraction of the anchors.
    """
    if on_cpu:
        return {"train.depth": draft_tokens, "train.keep_ratio": 0.5, "train.keep_floor": 0.1}
    return {"train.depth": draft_tokens + 1}


class TensorMismatch(Exception):
    """Saved tensors are not those of the head that their config describes."""


def require_match(tensors: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    """A missing tensor must be an error: a random one in its place would only draft badly."""
    faults = {
        "missing": expected.keys() - tensors.keys(),
        "unknown": tensors.keys() - expected.keys(),
        "misshapen": {name for name in tensors.keys() & expected.keys() if tensors[name].shape != expected[name].shape},
    }
    if any(faults.values()):
        lists = (f"{fault} tensors {', '.join(sorted(names)[:12])}" for fault, names in faults.items() if names)
        raise TensorMismatch("; ".join(lists))
