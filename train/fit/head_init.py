"""Build the head that a recipe starts training from: a new one, or one with existing weights."""

import logging
from dataclasses import replace

import torch
from pydantic import ValidationError
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.heads.base import Head
from specdec.heads.config import HeadConfig, HeadProvenance, choose_aux_layers, provenance_for
from specdec.heads.io import HeadSource, find_head, find_native_head, new_head
from specdec.heads.kinds import load_head_class
from specdec.heads.tapped import TappedHead
from specdec.serving_engines.registry import default_engine
from specdec.target.info import TargetInfo
from specdec.target.model import Target
from specdec.train.data.draft_vocab import choose_vocabulary, unused_token
from specdec.train.data.settings import applied_thinking_share
from specdec.train.fit.checkpoint import StateFile
from specdec.train.objectives import objective_class
from specdec.train.objectives.base import OPTIONAL_KEYS
from specdec.train.recipe import HeadKeys, Recipe
from specdec.train.start.lineage import lineage_fields
from specdec.train.start.mapping import HeadMapping, can_be_mapped
from specdec.train.start.token_tables import KNOWN_TOKEN_COUNT, change_draft_vocabulary

log = logging.getLogger(__name__)

NEW_HEAD_LR = 1e-3
CONTINUED_HEAD_LR = 1e-4
MAX_INITIAL_LOGIT_STD = 1.5
CONFIG_FIELDS = {
    "layers": "num_hidden_layers",
    "taps": "eagle_aux_hidden_state_layer_ids",
    "draft_vocab": "draft_vocab_size",
    "mask_token": "mask_token_id",
    "intermediate_size": "intermediate_size",
    "fc_norm": "fc_norm",
    "norm_output": "norm_output",
    "markov_rank": "markov_rank",
    "sliding_window": "sliding_window",
}
"""The field of the head's config that each key of the recipe's `head` section sets."""


class HeadPlan:
    """The head that a recipe will train, worked out before any weights load.

    `kind` is its class, `config` its config and `lr` its peak learning rate. `start` is the head
    whose weights it continues from, or None for a new one. If that head does not fit the target,
    `mapping` says how it will be mapped, and `use_mapped` supplies the result.
    """

    def __init__(self, recipe: Recipe, info: TargetInfo) -> None:
        self.recipe = recipe
        self.kind = load_head_class(recipe.head.kind)
        _require_applicable_keys(self.kind, recipe)
        self.start, self.mapping = _find_starting_head(recipe.head, info)
        self._mapped: HeadSource | None = None
        window = self.start.config.sliding_window if self.start else recipe.head.sliding_window
        if recipe.train.long_context and window:
            raise SpecdecError(
                "A head with a sliding window never sees a long context. Remove train.long_context."
            )
        self.lr = recipe.train.lr or (CONTINUED_HEAD_LR if self.start else NEW_HEAD_LR)
        provenance = provenance_for(
            info,
            recipe.head.kind,
            recipe.train.depth,
            chat_options=recipe.data.chat_options,
            thinking_share=applied_thinking_share(recipe.data, info),
            own_output=recipe.head.train_output,
            **lineage_fields(recipe, self.start, mapped=bool(self.mapping)),
        )
        if self.start is None:
            config = _new_config(self.kind, recipe.head, info, provenance)
            self.config = _adjust_for_vllm(self.kind, config, recipe)
            return
        self.config = _continued_config(
            self.mapping.config if self.mapping else self.start.config, recipe.head, provenance
        )
        log.info(
            "%s %s. The head's shape comes from there, not from the recipe.",
            "Mapping and continuing" if self.mapping else "Continuing from",
            "the target's own MTP weights" if self.start.is_in_target else self.start.name,
        )

    @property
    def is_mapped(self) -> bool:
        """Whether training starts from a head that is mapped from another target."""
        return bool(self.mapping or self._mapped)

    def use_mapped(self, mapped: HeadSource) -> None:
        """Continue from `mapped`, which is the starting head after its mapping to this target."""
        self._mapped = mapped
        lineage = lineage_fields(self.recipe, self.start, mapped=True)
        provenance = self.config.with_provenance(**lineage).specdec
        self.config = _continued_config(mapped.config, self.recipe.head, provenance)

    def note_length(self, longest_prompt: int) -> None:
        """Record in the config the longest context, in tokens, that the head is ever trained on."""
        earlier_length = self.start.config.specdec.trained_length if self.start else None
        length = max(longest_prompt, self.recipe.train.long_context or 0, earlier_length or 0)
        self.config = self.config.with_provenance(trained_length=length)

    def build(self, target: Target, counts: Tensor) -> tuple[Head, Tensor]:
        """Create or load the head, and return it with the target's token ids that its loss covers.

        `counts` [V] says how often each token occurs in the training data. The most frequent ones
        become a new head's draft vocabulary. Until `use_mapped` is called, a head that is to be
        mapped has random weights, which serve to measure time and memory.
        """
        keys = self.recipe.head
        vocab_size = self.config.vocab_size
        draft_vocab_size = min(keys.draft_vocab or vocab_size, vocab_size)
        frequent_ids = choose_vocabulary(counts, draft_vocab_size, target.stop_tokens)
        weights = self._mapped if self.is_mapped else self.start
        if weights is None:
            if self.mapping:
                size = self.config.draft_vocab_size
                frequent_ids = choose_vocabulary(counts, size, target.stop_tokens)
            head = self._init_new_head(target, counts, frequent_ids)
        else:
            head = replace(weights, config=self.config).load(target)
            if not self.is_mapped and isinstance(head, TappedHead):
                self._admit_frequent_tokens(head, target, counts)
        output_weights = head.output_weights()
        if not output_weights:
            return head, frequent_ids
        output_weights[0].requires_grad_(keys.train_output)
        return head, head.target_ids()

    def _admit_frequent_tokens(self, head: TappedHead, target: Target, counts: Tensor) -> None:
        """Let the head of another target draft this one's tokens, in place of unused ones.

        A fine-tune often has markup of its own, which its base's head could otherwise never learn.
        """
        assert self.start is not None
        if self.start.config.specdec.has_same_target(target.info):
            return
        ids = StateFile(self.recipe).draft_vocabulary()
        if ids is None:
            scores = counts + KNOWN_TOKEN_COUNT * head.t2d
            ids = choose_vocabulary(scores, self.config.draft_vocab_size, ())
        change_draft_vocabulary(head, target, ids)

    def _init_new_head(self, target: Target, counts: Tensor, frequent_ids: Tensor) -> Head:
        """Return a head with random weights from `train.seed`, leaving the global RNG as it was."""
        config = self.config
        if config.mask_token_id is not None and self.recipe.head.mask_token is None:
            config = config.model_copy(update={"mask_token_id": unused_token(counts)})
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.recipe.train.seed)
            head = new_head(config, target)
            head.begin(frequent_ids)
            if self.mapping and isinstance(head, TappedHead):
                head.set_embedding(torch.randn(config.vocab_size, config.hidden_size))
        _scale_down_logits(head, target, frequent_ids)
        return head


def _find_starting_head(
    keys: HeadKeys, info: TargetInfo
) -> tuple[HeadSource | None, HeadMapping | None]:
    """Return the head to start from, if any, and its mapping if its sizes are another target's.

    That is the head in `head.init`, or the target's native one if that key is null.
    """
    if not keys.continues:
        return (find_native_head(info, keys.kind) if keys.init is None else None), None
    head = find_head(str(keys.init), keys.allow_pickle)
    if head.config.mismatches(info) and can_be_mapped(head):
        mapping = HeadMapping.of(head, info, keys)
        return mapping.source, mapping
    return head.fitted(info, to_train=True), None


def _require_applicable_keys(kind: type[Head], recipe: Recipe) -> None:
    """Raise if the recipe uses a key, a depth or an option that this kind of head does not take."""
    # For a head with no vocabulary of its own, `draft_vocab` still narrows the loss.
    applicable_keys = {*kind.recipe_keys, "draft_vocab"}
    for key in {*CONFIG_FIELDS, "train_output"} - applicable_keys:
        if getattr(recipe.head, key) != HeadKeys.model_fields[key].default:
            raise SpecdecError(f"head.{key} does not apply to {kind.title}. Remove it.")
    for key in OPTIONAL_KEYS:
        if getattr(recipe.train, key) and key not in objective_class(kind).optional_keys:
            raise SpecdecError(f"train.{key} does not apply to {kind.title}. Remove it.")
    if kind.max_depth and recipe.train.depth > kind.max_depth:
        raise SpecdecError(
            f"{kind.title} drafts at most {kind.max_depth} tokens. Lower train.depth."
        )
    extra_fields = kind.config_class.model_fields.keys() - HeadConfig.model_fields.keys()
    options = extra_fields - set(CONFIG_FIELDS.values())
    if unknown := recipe.head.options.keys() - options:
        remedy = f"It takes {', '.join(sorted(options))}" if options else "Remove it"
        raise SpecdecError(
            f"head.options has {min(unknown)}, which is not an option of {kind.title}. {remedy}."
        )


def _new_config(
    kind: type[Head], keys: HeadKeys, info: TargetInfo, provenance: HeadProvenance
) -> HeadConfig:
    """Return a new head's config: the kind's shape for this target, changed by the recipe."""
    if (keys.mask_token or 0) >= info.vocab_size:
        raise SpecdecError(
            f"head.mask_token is outside the vocabulary. Use a token below {info.vocab_size}."
        )
    values = dict(keys) | {
        "taps": None if keys.taps is None else choose_aux_layers(info, keys.taps),
        "draft_vocab": min(keys.draft_vocab or info.vocab_size, info.vocab_size),
        # Unless the recipe names one, `build` replaces this with a token that the samples lack.
        "mask_token": keys.mask_token or 0,
    }
    fields = {
        field: values[key]
        for key, field in CONFIG_FIELDS.items()
        if key in kind.recipe_keys and values[key] is not None
    }
    if "sliding_window" in fields:
        fields["layer_types"] = ("sliding_attention",) * keys.layers
    try:
        return kind.config_class.model_validate(
            {**kind.shape(info), **fields, **keys.options, "specdec": provenance}
        )
    except ValidationError as error:
        first_error = error.errors()[0]
        field = ".".join(map(str, first_error["loc"])) or "config"
        raise SpecdecError(
            f"{kind.title} cannot take its {field}. {first_error['msg']}. Set it in head.options."
        ) from error


def _adjust_for_vllm(kind: type[Head], config: HeadConfig, recipe: Recipe) -> HeadConfig:
    """Return a new head's config with any sizes that the recipe's release of vLLM dictates."""
    derives_head_dim = not default_engine(recipe.head.engines).mtp_uses_target_head_dim
    return kind.adjust_new_config(config, StateFile(recipe).saved_shape, derives_head_dim)


def _continued_config(start: HeadConfig, keys: HeadKeys, provenance: HeadProvenance) -> HeadConfig:
    """Return the config `start` of a head, with this run's provenance. The kinds must agree."""
    earlier = start.specdec
    if earlier.kind != keys.kind:
        raise SpecdecError(
            f"head.init is of kind {earlier.kind}, not {keys.kind}. "
            f"Set head.kind to {earlier.kind}."
        )
    return start.model_copy(update={"specdec": provenance}).with_provenance(
        native=earlier.native,
        own_embedding=earlier.own_embedding,
        own_output=keys.train_output or earlier.own_output,
    )


@torch.no_grad()
def _scale_down_logits(head: Head, target: Target, token_ids: Tensor) -> None:
    """Shrink a new head's final norm, so that its logits over `token_ids` start out small.

    If the target's output rows have large norms, a random head is confidently wrong, and spends its
    first steps unlearning that.
    """
    if head.final_norm() is None:
        return
    output_rows = target.output.linear.weight[token_ids.to(target.device)]
    logit_std = output_rows.float().norm(dim=-1).mean().item()
    head.final_norm().weight.mul_(MAX_INITIAL_LOGIT_STD / max(logit_std, MAX_INITIAL_LOGIT_STD))
