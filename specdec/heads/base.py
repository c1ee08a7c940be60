"""What every kind of head provides. A head knows nothing of caches, masks or losses."""

from abc import ABC, abstractmethod
from typing import Any, Self

import torch
from torch import Tensor, nn

from specdec.attention import Attend
from specdec.cache import LayerShape
from specdec.heads.config import HeadConfig


class Head(nn.Module, ABC):
    """Shapes: B rows, T positions, H width. One `forward` serves training and drafting."""

    d2t: Tensor
    """Offsets, as engines expect them: draft token i is target token i + d2t[i]."""
    t2d: Tensor
    """Whether each target token is in the draft vocabulary."""

    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.config = config
        self.lm_head = nn.Linear(config.hidden_size, config.draft_vocab_size, bias=False)
        self.register_buffer("d2t", torch.zeros(config.draft_vocab_size, dtype=torch.long))
        self.register_buffer("t2d", torch.arange(config.vocab_size) < config.draft_vocab_size)

    @abstractmethod
    def project(self, features: Tensor) -> Tensor:
        """The target's features to states [B, T, H]."""

    @abstractmethod
    def forward(
        self, embeddings: Tensor, states: Tensor, positions: Tensor, attend: Attend, keep: Tensor | None = None
    ) -> Tensor:
        """The next states, for all positions or only for those in `keep`; the others still give keys and values."""

    @abstractmethod
    def readout(self, output: Tensor) -> Tensor:
        """What the output layer reads, given what `forward` returned."""

    @abstractmethod
    def engine_keys(self) -> dict[str, Any]:
        """What config.json needs beyond the config's own fields, for an engine to compute what we do."""

    def logits(self, output: Tensor) -> Tensor:
        """Over the draft vocabulary."""
        return self.lm_head(self.readout(output))

    def target_ids(self) -> Tensor:
        return torch.arange(len(self.d2t), device=self.d2t.device) + self.d2t

    @torch.no_grad()
    def set_vocabulary(self, ids: Tensor, output_rows: Tensor) -> None:
        """Draft the ascending target tokens `ids`, starting from the target's output rows for them."""
        self.d2t.copy_(ids - torch.arange(len(ids), device=ids.device))
        self.t2d.zero_().index_fill_(0, ids.to(self.t2d.device), True)
        self.lm_head.weight.copy_(output_rows)

    def cache_shapes(self) -> list[LayerShape]:
        config = self.config
        return [LayerShape(config.num_key_value_heads, config.head_dim, config.head_dim)] * config.num_hidden_layers

    def cast(self, dtype: torch.dtype) -> Self:
        """Like `to(dtype)`, but RoPE frequencies stay float32: rounded ones would turn distant positions wrongly."""
        for parameter in self.parameters():
            parameter.data = parameter.data.to(dtype)
        return self
