"""A recipe's head, before its first step: new, or continued from weights that exist."""

import logging
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.heads.base import Head
from specdec.heads.config import HeadConfig, block_like, choose_taps, mtp_block_like, origin_for
from specdec.heads.eagle3 import Eagle3Head
from specdec.heads.io import find_head, find_native_head, new_head
from specdec.target.info import TargetInfo
from specdec.target.model import Target

from .recipe import DEEPEST_PARALLEL_DRAFT, RANDOM, Recipe
from .vocabulary import choose_vocabulary, unused_token

log = logging.getLogger(__name__)

NEW_LR, CONTINUED_LR = 1e-3, 1e-4
FIRST_LOGIT_SPREAD = 1.5


class HeadPlan:
    """Finds the starting point and settles the shape, before any weights load."""

    def __init__(self, recipe: Recipe, info: TargetInfo) -> None:
        self.recipe, keys = recipe, recipe.head
        self.start = find_native_head(info) if keys.kind == "mtp" and keys.init is None else None
        if keys.init not in (None, RANDOM):
            self.start = find_head(str(keys.init), keys.allow_pickle).fitted(info)
        self.lr = recipe.train.lr or (CONTINUED_LR if self.start else NEW_LR)
        origin = origin_for(info, keys.kind, recipe.train.depth, chat_options=recipe.data.chat_options)
        if self.start is None:
            self.config = HeadConfig(**_new_shape(recipe, info), specdec=origin)
            return
        found = self.start.config.specdec
        if found.kind != keys.kind:
            raise SpecdecError(f"head.init is of kind {found.kind}, not {keys.kind}. Set head.kind to {found.kind}.")
        source = "the target's own MTP weights" if keys.init is None else keys.init
        log.info("Continuing from %s. The head's shape and vocabulary come from there, not from the recipe.", source)
        origin = origin.model_copy(update={"native": found.native})
        self.config = self.start.config.model_copy(update={"specdec": origin})

    def note_length(self, longest_prompt: int) -> None:
        before = self.start.config.specdec.trained_length if self.start else None
        origin = self.config.specdec.model_copy(update={"trained_length": max(longest_prompt, before or 0)})
        self.config = self.config.model_copy(update={"specdec": origin})

    def build(self, target: Target, counts: Tensor) -> tuple[Head, Tensor]:
        """The head, and the tokens that its loss covers, given how often each token occurs."""
        keys, config = self.recipe.head, self.config
        size = min(keys.draft_vocab or config.vocab_size, config.vocab_size)
        frequent = choose_vocabulary(counts, size, target.stop_tokens)
        if self.start is not None:
            head = replace(self.start, config=config).load(target)
        else:
            if config.mask_token_id is not None and keys.mask_token is None:
                config = config.model_copy(update={"mask_token_id": unused_token(counts)})
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(self.recipe.train.seed)
                head = new_head(config, target)
            _calm_logits(head, target, frequent)
        if not isinstance(head, Eagle3Head):
            return head, frequent
        if self.start is None:
            head.set_vocabulary(frequent)
        head.lm_head.requires_grad_(keys.train_output)
        return head, head.target_ids()


@torch.no_grad()
def _calm_logits(head: Head, target: Target, ids: Tensor) -> None:
    """Under long output rows a random head is confidently wrong, and its first steps go into unlearning that."""
    spread = target.output.linear.weight[ids.to(target.device)].float().norm(dim=-1).mean().item()
    head.final_norm().weight.mul_(min(1.0, FIRST_LOGIT_SPREAD / spread))


def _new_shape(recipe: Recipe, info: TargetInfo) -> dict[str, Any]:
    keys = recipe.head
    if keys.kind == "mtp":
        fixed = {"layers": 1, "taps": None, "intermediate_size": None, "train_output": False}
        if changed := [key for key, value in fixed.items() if getattr(keys, key) != value]:
            raise SpecdecError(f"head.{changed[0]} does not apply to MTP, whose shape follows the target's. Remove it.")
        return mtp_block_like(info)
    if keys.kind == "peagle" and recipe.train.depth > DEEPEST_PARALLEL_DRAFT:
        raise SpecdecError(f"P-EAGLE drafts at most {DEEPEST_PARALLEL_DRAFT} tokens. Lower train.depth.")
    if (keys.mask_token or 0) >= info.vocab_size:
        raise SpecdecError(f"head.mask_token is outside the vocabulary. Use a token below {info.vocab_size}.")
    block = block_like(info)
    return block | {
        "intermediate_size": keys.intermediate_size or block["intermediate_size"],
        "eagle_aux_hidden_state_layer_ids": choose_taps(info, keys.taps),
        "num_hidden_layers": keys.layers,
        "draft_vocab_size": min(keys.draft_vocab or info.vocab_size, info.vocab_size),
        "fc_norm": keys.fc_norm,
        "norm_output": keys.norm_output,
        # Unless the recipe names one, `build` replaces this with a token that the samples lack.
        "mask_token_id": (keys.mask_token or 0) if keys.kind == "peagle" else None,
    }
