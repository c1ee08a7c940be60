"""The P-EAGLE head: a deeper EAGLE-3 that drafts all tokens in one forward pass."""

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
SPECFORGE_ARCHITECTURE = "PEagleDraftModel"


class PEagleConfig(HeadConfig):
    """The config of a P-EAGLE head."""

    def fields_from_target(self, info: TargetInfo, name: str) -> dict[str, Any]:
        """Return the fields derived from the target, with a mask token if the config has none.

        SpecForge saves no mask token, so its default is repeated here, with a warning.
        """
        fields = super().fields_from_target(info, name)
        if self.mask_token_id is not None:
            return fields
        mask_token = self._specforge_mask_token(info)
        log.warning(
            "%s names no mask token, so it gets SpecForge's default, %d. If it was trained with "
            "another, add mask_token_id to its config.json.",
            name,
            mask_token,
        )
        return fields | {"mask_token_id": mask_token}

    def _specforge_mask_token(self, info: TargetInfo) -> int:
        """Return the mask token that SpecForge picks by default from the target's tokenizer."""
        tokenizer = load_chat_files(info).tokenizer
        candidates = (
            tokenizer.mask_token_id,
            len(tokenizer),
            tokenizer.pad_token_id,
            tokenizer.eos_token_id,
        )
        for token in candidates:
            if token is not None and token < self.vocab_size:
                return token
        return 0


class PEagleHead(Eagle3Head):
    """An EAGLE-3 head that reads learned placeholders for the tokens and states it cannot know yet.

    Only the mask token's embedding is trained. Serving engines look it up in a full embedding
    table, so a full table is saved.
    """

    title = "P-EAGLE"
    drafter = "parallel"
    objective = "parallel"
    config_class = PEagleConfig
    recipe_keys = (*Eagle3Head.recipe_keys, "mask_token")
    defaults: Mapping[str, Any] = {
        "head.layers": 4,
        "train.depth": 4,
        "train.depth_decay": 0.6,
        "train.keep_ratio": 0.5,
    }
    max_depth = 10
    engines_draft_trees = False

    @classmethod
    def matches_published(cls, published: Mapping[str, Any]) -> bool:
        """Return whether a config is SpecForge's P-EAGLE, or an EAGLE-3 one with a mask token."""
        if SPECFORGE_ARCHITECTURE in published.get("architectures", ()):
            return True
        return "mask_token_id" in published and super().matches_published(published)

    def __init__(self, config: HeadConfig, target: Target) -> None:
        super().__init__(config, target)
        assert config.mask_token_id is not None
        self.mask_token = config.mask_token_id
        self.mask_hidden = nn.Parameter(torch.randn(1, 1, self.fc.in_features))
        # A token that never occurs may have an untrained row, so start from a typical random one.
        embedding_std = self.embedding[:1000].float().std().item()
        self.mask_embedding = nn.Parameter(torch.randn(config.hidden_size) * embedding_std)

    def embed(self, tokens: Tensor) -> Tensor:
        """Look up token embeddings, with the head's learned one for the mask token."""
        is_mask = (tokens == self.mask_token)[..., None]
        return torch.where(is_mask, self.mask_embedding, super().embed(tokens))

    def _tensor_aliases(self) -> dict[str, str]:
        """Return no second names for tensors, since only vLLM runs these heads."""
        return {}

    def to_files(self) -> dict[str, Tensor]:
        """Return the tensors to save, with the mask embedding as a row of a full table."""
        tensors = super().to_files()
        table = self.embedding.to("cpu", copy=True)
        table[self.mask_token] = tensors.pop(MASK_EMBEDDING)
        return tensors | {EMBEDDING: table}

    def _load_state(self, saved: dict[str, Tensor]) -> None:
        """Load checked tensors, taking the mask embedding out of the saved embedding table."""
        table = saved[EMBEDDING].clone()
        saved[MASK_EMBEDDING] = table[self.mask_token].clone()
        table[self.mask_token] = self.embedding[self.mask_token]
        saved[EMBEDDING] = table
        config = self.config
        super()._load_state(saved)
        # A full table is always saved, so `own_embedding` says nothing about this kind.
        self.config = config
