"""A recipe's head, before its first step: new, or continued from weights that exist."""

import logging
from dataclasses import replace

import torch
from pydantic import ValidationError
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.heads.base import Head
from specdec.heads.config import HeadConfig, HeadProvenance, choose_taps, origin_for
from specdec.heads.io import find_head, find_native_head, new_head
from specdec.heads.kinds import chosen_kind
from specdec.publish.engines import named_engines
from specdec.publish.rules import OWN_HEAD_SIZE_SINCE, ordered
from specdec.support.hardware import DTYPES, dtype_name
from specdec.target.info import TargetInfo
from specdec.target.model import Target
from specdec.train.fit.checkpoint import StateFile
from specdec.train.fit.draft_vocab import choose_vocabulary, unused_token
from specdec.train.objectives import objective_class
from specdec.train.objectives.base import OPTIONAL_KEYS
from specdec.train.recipe import DEFAULT_KIND, RANDOM, HeadKeys, Recipe

log = logging.getLogger(__name__)

NEW_LR, CONTINUED_LR = 1e-3, 1e-4
FIRST_LOGIT_SPREAD = 1.5
FIELDS = {
    "layers": "num_hidden_layers",
    "taps": "eagle_aux_hidden_state_layer_ids",
    "draft_vocab": "draft_vocab_size",
    "mask_token": "mask_token_id",
    **{key: key for key in ("intermediate_size", "fc_norm", "norm_output", "markov_rank", "sliding_window")},
}
"""The config field that each recipe key sets."""


def inherit(recipe: Recipe) -> Recipe:
    """A continued head keeps its kind, depth and type, unless the user sets them. A begun run keeps its own."""
    keys = recipe.head
    if keys.init in (None, RANDOM):
        return recipe
    start, begun = find_head(str(keys.init), keys.allow_pickle), StateFile(recipe).stored_settings()
    if keys.kind == DEFAULT_KIND and not recipe.is_set("head.kind"):
        recipe = recipe.choosing({"head.kind": start.config.specdec.kind})
    keys, train = recipe.head, recipe.train
    if "depth" not in train.model_fields_set:
        train = train.model_copy(update={"depth": begun.get("train.depth", start.config.specdec.depth)})
    if keys.dtype == "auto" or "dtype" not in keys.model_fields_set:
        saved = next((dtype_name(t.dtype) for t in start.read().values() if t.ndim == 2), None)
        keys = keys.model_copy(update={"dtype": begun.get("head.dtype", saved if saved in DTYPES else "auto")})
    return recipe.model_copy(update={"head": keys, "train": train})


class HeadPlan:
    """Finds the starting point and settles the shape, before any weights load."""

    def __init__(self, recipe: Recipe, info: TargetInfo) -> None:
        self.recipe, keys = recipe, recipe.head
        self.kind = chosen_kind(keys.kind)
        _require_fitting_keys(self.kind, recipe)
        self.start = find_native_head(info, keys.kind) if keys.init is None else None
        if keys.init not in (None, RANDOM):
            self.start = find_head(str(keys.init), keys.allow_pickle).fitted(info)
        if recipe.train.long_context and (self.start.config if self.start else keys).sliding_window:
            raise SpecdecError("A head with a sliding window never sees a long context. Remove train.long_context.")
        self.lr = recipe.train.lr or (CONTINUED_LR if self.start else NEW_LR)
        facts = {"chat_options": recipe.data.chat_options, "own_output": keys.train_output}
        origin = origin_for(info, keys.kind, recipe.train.depth, **facts)
        if self.start is None:
            self.config = _new_config(self.kind, keys, info, origin)
            if keys.kind == "mtp":
                self.config = self.config.model_copy(update={"head_dim": _mtp_head_size(self.config, recipe)})
            return
        found = self.start.config.specdec
        if found.kind != keys.kind:
            raise SpecdecError(f"head.init is of kind {found.kind}, not {keys.kind}. Set head.kind to {found.kind}.")
        source = "the target's own MTP weights" if keys.init is None else keys.init
        log.info("Continuing from %s. The head's shape and vocabulary come from there, not from the recipe.", source)
        config = self.start.config.model_copy(update={"specdec": origin})
        self.config = config.noting(native=found.native, own_output=keys.train_output or found.own_output)

    def note_length(self, longest_prompt: int) -> None:
        before = self.start.config.specdec.trained_length if self.start else None
        lengths = longest_prompt, self.recipe.train.long_context or 0, before or 0
        self.config = self.config.noting(trained_length=max(lengths))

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
                head.begin(frequent)
            _calm_logits(head, target, frequent)
        if not (own := head.output_weights()):
            return head, frequent
        own[0].requires_grad_(keys.train_output)
        return head, head.target_ids()


def _mtp_head_size(config: HeadConfig, recipe: Recipe) -> int:
    """The one that the user's release of vLLM will give the block. A run that has begun keeps its own."""
    if saved := StateFile(recipe).saved_shape("body.block.self_attn.q_proj.weight"):
        return saved[0] // config.num_attention_heads
    half, remainder = divmod(config.hidden_size, 2 * config.num_attention_heads)  # RoPE needs an even size.
    older = ordered(named_engines(recipe.head.engines)["vllm"].release) < ordered(OWN_HEAD_SIZE_SINCE)
    return 2 * half if older and not remainder else config.head_dim


@torch.no_grad()
def _calm_logits(head: Head, target: Target, ids: Tensor) -> None:
    """Under long output rows a random head is confidently wrong, and its first steps go into unlearning that."""
    if head.final_norm() is None:
        return
    spread = target.output.linear.weight[ids.to(target.device)].float().norm(dim=-1).mean().item()
    head.final_norm().weight.mul_(FIRST_LOGIT_SPREAD / max(spread, FIRST_LOGIT_SPREAD))


def _require_fitting_keys(kind: type[Head], recipe: Recipe) -> None:
    # Where a head has no vocabulary of its own, `draft_vocab` still narrows the loss.
    for key in {*FIELDS, "train_output"} - {*kind.recipe_keys, "draft_vocab"}:
        if getattr(recipe.head, key) != HeadKeys.model_fields[key].default:
            raise SpecdecError(f"head.{key} does not apply to {kind.title}. Remove it.")
    for key in OPTIONAL_KEYS:
        if getattr(recipe.train, key) and key not in objective_class(kind).optional_keys:
            raise SpecdecError(f"train.{key} does not apply to {kind.title}. Remove it.")
    if recipe.train.depth > (kind.deepest or recipe.train.depth):
        raise SpecdecError(f"{kind.title} drafts at most {kind.deepest} tokens. Lower train.depth.")
    known = kind.config_class.model_fields.keys() - HeadConfig.model_fields.keys() - set(FIELDS.values())
    if unknown := recipe.head.options.keys() - known:
        remedy = f"It takes {', '.join(sorted(known))}" if known else "Remove it"
        raise SpecdecError(f"head.options has {min(unknown)}, which is not an option of {kind.title}. {remedy}.")


def _new_config(kind: type[Head], keys: HeadKeys, info: TargetInfo, origin: HeadProvenance) -> HeadConfig:
    if (keys.mask_token or 0) >= info.vocab_size:
        raise SpecdecError(f"head.mask_token is outside the vocabulary. Use a token below {info.vocab_size}.")
    values = dict(keys) | {
        "taps": None if keys.taps is None else choose_taps(info, keys.taps),
        "draft_vocab": min(keys.draft_vocab or info.vocab_size, info.vocab_size),
        # Unless the recipe names one, `build` replaces this with a token that the samples lack.
        "mask_token": keys.mask_token or 0,
    }
    given = {field: values[key] for key, field in FIELDS.items() if key in kind.recipe_keys and values[key] is not None}
    if "sliding_window" in given:
        given["layer_types"] = ("sliding_attention",) * keys.layers
    try:
        return kind.config_class.model_validate({**kind.shape(info), **given, **keys.options, "specdec": origin})
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"])) or "config"
        raise SpecdecError(f"{kind.title} cannot take its {field}. {fault['msg']}. Set it in head.options.") from error
