"""P-EAGLE: a deeper EAGLE-3 that drafts every token in one pass, with learned placeholders for what it cannot know."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from specdec.heads.config import HeadConfig
from specdec.heads.eagle3 import Eagle3Head
from specdec.heads.tapped import EMBEDDING
from specdec.target.model import Target

MASK_EMBEDDING = "mask_embedding"


class PEagleHead(Eagle3Head):
    """Only the mask token's embedding is trained. Engines take it from a whole table, so that is what is saved."""

    title = "P-EAGLE"
    drafter = objective = "parallel"
    recipe_keys = (*Eagle3Head.recipe_keys, "mask_token")
    defaults: Mapping[str, Any] = {
        "head.layers": 4,
        "train.depth": 4,
        "train.depth_decay": 0.6,
        "train.keep_ratio": 0.5,
    }
    deepest = 10

    @classmethod
    def claims(cls, keys: Mapping[str, Any]) -> bool:
        return "mask_token_id" in keys and super().claims(keys)

    def __init__(self, config: HeadConfig, target: Target) -> None:
        super().__init__(config, target)
        assert config.mask_token_id is not None
        self.mask_token = config.mask_token_id
        self.mask_hidden = nn.Parameter(torch.randn(1, 1, self.fc.in_features))
        # A token that never occurs may have an untrained row, so the start is a random one of the usual size.
        self.mask_embedding = nn.Parameter(torch.randn(config.hidden_size) * self.embedding[:1000].float().std().item())

    def embed(self, tokens: Tensor) -> Tensor:
        return torch.where((tokens == self.mask_token)[..., None], self.mask_embedding, super().embed(tokens))

    def _aliases(self) -> dict[str, str]:
        return {}  # Only vLLM runs these heads.

    def to_files(self) -> dict[str, Tensor]:
        tensors = super().to_files()
        table = self.embedding.to("cpu", copy=True)
        table[self.mask_token] = tensors.pop(MASK_EMBEDDING)
        return tensors | {EMBEDDING: table}

    def _load_state(self, saved: dict[str, Tensor]) -> None:
        table = saved[EMBEDDING] = saved[EMBEDDING].clone()
        saved[MASK_EMBEDDING] = table[self.mask_token].clone()
        table[self.mask_token] = self.embedding[self.mask_token]
        config = self.config
        super()._load_state(saved)
        self.config = config  # A whole table is always saved, so having one says nothing.
