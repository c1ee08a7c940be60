"""A recipe's head, before its first step."""

from collections.abc import Sequence

import torch

from specdec.heads.base import Head
from specdec.heads.config import HeadConfig, Origin, block_like, choose_taps
from specdec.heads.io import new_head
from specdec.target.info import TargetInfo
from specdec.target.model import Target

from .recipe import Recipe
from .shards import Sample
from .vocabulary import choose_vocabulary


def head_config(recipe: Recipe, info: TargetInfo) -> HeadConfig:
    keys, block = recipe.head, block_like(info)
    origin = Origin(
        kind=keys.kind,
        target=info.name,
        revision=info.revision,
        target_layers=info.layers,
        depth=recipe.train.depth,
        chat_options=recipe.data.chat_options,
    )
    if keys.intermediate_size:
        block["intermediate_size"] = keys.intermediate_size
    return HeadConfig(
        **block,
        specdec=origin,
        eagle_aux_hidden_state_layer_ids=choose_taps(info, keys.taps),
        num_hidden_layers=keys.layers,
        draft_vocab_size=min(keys.draft_vocab or info.vocab_size, info.vocab_size),
        fc_norm=keys.fc_norm,
        norm_output=keys.norm_output,
    )


def initial_head(recipe: Recipe, target: Target, samples: Sequence[Sample]) -> Head:
    """Random layers, under the target's own output rows for the tokens that are most frequent in `samples`."""
    config = head_config(recipe, target.info)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.train.seed)
        head = new_head(config)
    ids = choose_vocabulary(samples, config.vocab_size, config.draft_vocab_size, target.stop_tokens)
    head.set_vocabulary(ids, target.output.linear.weight[ids.to(target.device)])
    head.lm_head.requires_grad_(recipe.head.train_output)
    return head
