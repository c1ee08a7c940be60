"""What every kind of head provides. A head knows nothing of caches, masks or losses."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.attention import Attend
from specdec.cache import LayerShape
from specdec.heads.config import HeadConfig
from specdec.target.model import Target


class Head(nn.Module, ABC):
    """One `forward` serves training and drafting. Shapes: B rows, T positions, H width.

    What it borrows from its target is held outside its state, so it is neither trained nor checkpointed.
    """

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
        """The norm before the output layer."""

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

    def embed(self, tokens: Tensor) -> Tensor:
        """Rows of the table without a family's scale, which is how engines feed a head."""
        return F.embedding(tokens, self.embedding)

    def readout(self, output: Tensor) -> Tensor:
        """What the output layer reads, given what `forward` returned."""
        return output

    def logits(self, output: Tensor) -> Tensor:
        return self.output_layer(self.readout(output))

    def output_weight(self) -> Tensor | None:
        """The output layer's matrix, or None if it is the target's."""
        return None

    def cache_shapes(self) -> dict[int, LayerShape]:
        config = self.config
        shape = LayerShape(config.num_key_value_heads, config.head_dim, config.head_dim)
        return dict.fromkeys(range(config.num_hidden_layers), shape)

    def cast(self, dtype: torch.dtype) -> Self:
        """Like `to(dtype)`, but RoPE frequencies stay float32: rounded ones would turn distant positions wrongly."""
        for parameter in self.parameters():
            parameter.data = parameter.data.to(dtype)
        return self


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
