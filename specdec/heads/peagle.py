"""P-EAGLE: a deeper EAGLE-3 that drafts every token in one pass, with learned placeholders for what it cannot know."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from specdec.heads.config import HeadConfig
from specdec.heads.eagle3 import Eagle3Head
from specdec.heads.tapped import EMBEDDING
from specdec.target.info import TargetInfo
from specdec.target.model import Target
from specdec.target.serving_files import load_chat_files

log = logging.getLogger(__name__)

MASK_EMBEDDING = "mask_embedding"
SPECFORGE = "PEagleDraftModel"


class PEagleConfig(HeadConfig):
    def left_to_target(self, info: TargetInfo, name: str) -> dict[str, Any]:
        """SpecForge saves no mask token. Unless told one, it takes the first of these that the tokenizer has."""
        if self.mask_token_id is not None:
            return super().left_to_target(info, name)
        tokenizer = load_chat_files(info).tokenizer
        usual = tokenizer.mask_token_id, len(tokenizer), tokenizer.pad_token_id, tokenizer.eos_token_id
        token = next((each for each in usual if each is not None and each < self.vocab_size), 0)
        log.warning(
            "%s names no mask token, so it gets SpecForge's default, %d. If it was trained with another, add "
            "mask_token_id to its config.json.",
            *(name, token),
        )
        return super().left_to_target(info, name) | {"mask_token_id": token}


class PEagleHead(Eagle3Head):
    """Only the mask token's embedding is trained. Engines take it from a whole table, so that is what is saved."""

    title = "P-EAGLE"
    drafter = objective = "parallel"
    config_class = PEagleConfig
    recipe_keys = (*Eagle3Head.recipe_keys, "mask_token")
    defaults: Mapping[str, Any] = {
        "head.layers": 4,
        "train.depth": 4,
        "train.depth_decay": 0.6,
        "train.keep_ratio": 0.5,
    }
    deepest = 10
    engines_draft_trees = False

    @classmethod
    def claims(cls, keys: Mapping[str, Any]) -> bool:
        return SPECFORGE in keys.get("architectures", ()) or ("mask_token_id" in keys and super().claims(keys))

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
