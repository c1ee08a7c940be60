"""Parse the names of training-free drafters, such as `ngram:map-k,n=8`, before any weights load."""

import logging
import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from specdec.drafters import lookup_files
from specdec.drafters.draft_device import DraftDevice
from specdec.drafters.draft_model import ModelDrafter, SkipDrafter, SparseDrafter
from specdec.drafters.interface import Drafter
from specdec.drafters.lookup import NGRAMS, SUFFIX, Lookup, LookupVariant
from specdec.drafters.names import drafter_arguments, drafter_kind
from specdec.drafters.ngram_index import MAX_OCCURRENCES
from specdec.drafters.ssd.drafter import SSDDrafter
from specdec.drafters.synthetic import SyntheticDrafter
from specdec.drafters.token_map import match_tokens
from specdec.errors import SpecdecError
from specdec.limits import MAX_GUESSES, MAX_NGRAM_LENGTH
from specdec.ops.cpu_linear import round_linears
from specdec.ops.native.shortlist import ShortlistLinear, can_shortlist
from specdec.ops.sparse_attention import MIN_BUDGET
from specdec.support.hardware import dtype_name
from specdec.target.describe import inspect_target
from specdec.target.info import TargetInfo
from specdec.target.layer_skip import require_skippable
from specdec.target.load import load_target
from specdec.target.model import Target

log = logging.getLogger(__name__)

Proposer = Drafter[Any] | Lookup
"""Whatever proposes draft tokens: a drafter on the device, or a lookup on the host."""
ProposerFactory = Callable[[Target], Proposer]
DEFAULT_SKIPPED_SHARE = 0.25
SYNTHETIC = "synthetic"
LOOKUP_FILE_OPTIONS = ("corpus", "cache")
SSD_OPTIONS = ("guesses", "saguaro")


class _DrafterSyntaxError(Exception):
    """A drafter's arguments are invalid. The message says how to write them."""


def training_free(
    name: str, info: TargetInfo, draft_device: DraftDevice | None = None
) -> ProposerFactory:
    """Parse a training-free drafter's name, and return the function that builds it for a target.

    With a `draft_device`, it must be a draft model, which drafts there while the target verifies.
    """
    arguments = drafter_arguments(name)
    try:
        if draft_device:
            return _parse_model(arguments, info, draft_device)
        return TRAINING_FREE[drafter_kind(name)](arguments, info)
    except _DrafterSyntaxError as remedy:
        raise SpecdecError(f"The drafter '{name}' cannot be read. {remedy}") from None


def warn_of_small_budget(budget: int) -> None:
    """Warn if a sparse-attention budget is below the tokens that are always attended to."""
    if budget < MIN_BUDGET:
        log.warning(
            "Sparse attention always sees the first block and the latest two, which is %d tokens.",
            MIN_BUDGET,
        )


def _split_option(argument: str) -> tuple[str, str]:
    """Split `key=value` into its key and value, without surrounding spaces."""
    key, _, value = argument.partition("=")
    return key.strip(), value.strip()


def _parse_int_options(arguments: list[str], **defaults: int) -> dict[str, int]:
    """Return `defaults` updated by `key=N` arguments. Other keys, and N below 1, are errors."""
    options = dict(defaults)
    for argument in arguments:
        key, value = _split_option(argument)
        if key not in options or not value.isdecimal() or len(value) > 18 or not int(value):
            examples = " and ".join(f"{option}={number}" for option, number in options.items())
            raise _DrafterSyntaxError(
                f"'{argument}' is no option. It takes whole numbers from 1, as in {examples}."
            )
        options[key] = int(value)
    return options


def _float_or_nan(text: str) -> float:
    """Parse a float. Invalid text gives NaN, which fails every range check."""
    try:
        return float(text)
    except ValueError:
        return math.nan


def _parse_lookup(
    variant: LookupVariant, arguments: list[str], info: TargetInfo
) -> ProposerFactory:
    """Check a lookup's options, read its corpus and cache files, and return its factory."""
    user_options = dict(map(_split_option, arguments))
    paths = {
        key: Path(user_options[key]).expanduser()
        for key in LOOKUP_FILE_OPTIONS
        if key in user_options
    }
    if paths and not variant.remembers:
        raise _DrafterSyntaxError(
            "Only suffix, ngram:mod and ngram:cache look beyond a request, so use one of those."
        )
    defaults = {"n": variant.n, "m": variant.m}
    if variant.extra_option:
        defaults[variant.extra_option] = 1
    int_arguments = [argument for argument in arguments if _split_option(argument)[0] not in paths]
    options = _parse_int_options(int_arguments, **defaults)
    if max(options.values()) > MAX_NGRAM_LENGTH or options.get("n-min", 0) > options["m"]:
        raise _DrafterSyntaxError(
            f"Use an n and an m of at most {MAX_NGRAM_LENGTH}, and no n-min above m."
        )
    if options.get("min-hits", 0) > MAX_OCCURRENCES:
        raise _DrafterSyntaxError(
            f"Use a min-hits of at most {MAX_OCCURRENCES}, as only so many occurrences of a key "
            "are kept."
        )
    corpus = lookup_files.read_corpus(paths["corpus"]) if "corpus" in paths else None
    saved_tokens = lookup_files.read_saved(paths["cache"], info) if "cache" in paths else []

    def build(target: Target) -> Proposer:
        lookup = variant.build(options["n"], options["m"])
        if variant.extra_option and variant.extra_option in user_options:
            lookup.tuning = {variant.extra_option: options[variant.extra_option]}
        if corpus is not None:
            lookup_files.preload_corpus(lookup, target, corpus)
        if "cache" in paths:
            lookup_files.attach_cache_file(lookup, paths["cache"], saved_tokens, info)
        return lookup

    return build


def _parse_ngram(arguments: list[str], info: TargetInfo) -> ProposerFactory:
    """Parse `ngram[:VARIANT][,options]`, whose default variant is `longest`, into a factory."""
    if not arguments or "=" in arguments[0]:
        arguments = ["longest", *arguments]
    variant, *options = arguments
    if variant not in NGRAMS:
        raise _DrafterSyntaxError(f"The variants are {', '.join(NGRAMS)}.")
    return _parse_lookup(NGRAMS[variant], options, info)


def _parse_model(
    arguments: list[str], info: TargetInfo, draft_device: DraftDevice | None = None
) -> ProposerFactory:
    """Parse `model:ID[,cross]`, check the draft model's vocabulary, and return its factory.

    With a `draft_device` it builds an SSD drafter, which also takes `guesses` and `saguaro`.
    """
    ssd_options = {}
    flags = []
    for argument in arguments[1:]:
        key, _, value = argument.partition("=")
        if key in SSD_OPTIONS:
            ssd_options[key] = _float_or_nan(value)
        else:
            flags.append(argument)
    guesses = ssd_options.get("guesses")
    saguaro = ssd_options.get("saguaro", 1)
    in_range = 0 < saguaro <= 1 and guesses in (None, *range(1, MAX_GUESSES + 1))
    if (ssd_options and not draft_device) or not in_range:
        raise _DrafterSyntaxError(
            f"With --draft-device, it takes guesses from 1 to {MAX_GUESSES}, "
            "and saguaro above 0 up to 1."
        )
    if not arguments or flags not in ([], ["cross"]):
        raise _DrafterSyntaxError(
            "Write model:ID with a Hub id or a folder, or model:ID,cross for another vocabulary."
        )
    draft_info = inspect_target(arguments[0])
    token_map = match_tokens(info, draft_info, cross=bool(flags))

    def build(target: Target) -> Proposer:
        model = _load_draft_model(draft_info, target, draft_device)
        if draft_device is None:
            return ModelDrafter(model, token_map)
        if model.hybrid:
            raise SpecdecError(
                "A draft model with recurrent layers cannot branch. Leave out --draft-device."
            )
        return SSDDrafter(model, token_map, draft_device.threads, int(guesses or 0), saguaro)

    return build


def _load_draft_model(info: TargetInfo, target: Target, draft_device: DraftDevice | None) -> Target:
    """Load a draft model in the target's mode, on `draft_device` or else the target's device."""
    device = draft_device.device if draft_device else target.device
    if draft_device and device == target.device and device.type != "cpu":
        raise SpecdecError(
            f"The target is on {device} too. Give another GPU or cpu as the draft device."
        )
    dtype = dtype_name(target.dtype) if device.type == target.device.type else "auto"
    mode = "tuned" if target.tuned else "eager"
    model = load_target(info, dtype, str(device), mode)
    if not target.exact_drafters:
        round_linears(model)
        if can_shortlist(model.output.linear):
            model.output.linear = ShortlistLinear(model.output.linear)
    return model


def _parse_skip(arguments: list[str], info: TargetInfo) -> ProposerFactory:
    """Parse `skip[:SHARE]` or `skip:1,3` into a factory for the target without those layers."""
    num_layers = info.layers
    share = _float_or_nan(arguments[0]) if arguments else DEFAULT_SKIPPED_SHARE
    if len(arguments) <= 1 and 0 < share < 1:
        # Space the skipped layers evenly, and keep the first and the last, which matter most.
        inner_layers = num_layers - 2
        count = min(max(1, round(share * num_layers)), inner_layers)
        skipped = [1 + (2 * index + 1) * inner_layers // (2 * count) for index in range(count)]
    elif all(argument.isdecimal() and int(argument) < num_layers for argument in arguments):
        skipped = list(map(int, arguments))
    else:
        raise _DrafterSyntaxError(
            f"Give a share, as in skip:0.3, or layers from 0 to {num_layers - 1}, as in skip:1,3."
        )
    require_skippable(info)
    return lambda target: SkipDrafter(target, skipped)


def _parse_sparse(arguments: list[str], info: TargetInfo) -> ProposerFactory:
    """Parse `sparse:N` into a factory for the target with a sparse-attention budget of N tokens."""
    text = arguments[0] if len(arguments) == 1 else ""
    if not text.isdecimal() or len(text) > 9 or not int(text):
        raise _DrafterSyntaxError(
            "Give the tokens of the context that it attends to, as in sparse:1024."
        )
    budget = int(text)
    warn_of_small_budget(budget)
    return lambda target: SparseDrafter(target, budget)


def _parse_synthetic(arguments: list[str], info: TargetInfo) -> ProposerFactory:
    """Parse `synthetic:` with a rate, per-position rates or an accept length into a factory."""
    lengths = [
        _float_or_nan(value) for key, value in map(_split_option, arguments) if key == "length"
    ]
    rates = [_float_or_nan(argument) for argument in arguments if "=" not in argument]
    has_one_form = len(lengths) + bool(rates) == 1
    rates_fall = all(0 <= later <= earlier for earlier, later in pairwise([1, *rates]))
    if not (has_one_form and rates_fall and all(1 <= length < math.inf for length in lengths)):
        raise _DrafterSyntaxError(
            "Give each token's chance of acceptance, from 0 to 1, as in synthetic:0.7; the falling "
            "share of rounds that reach each position, as in synthetic:0.8,0.6,0.3; or an accept "
            "length, as in synthetic:length=2.5."
        )
    int_arguments = [
        argument for argument in arguments if "=" in argument and not argument.startswith("length")
    ]
    vocab_size = _parse_int_options(int_arguments, vocab=32000)["vocab"]
    rate = rates[0] if len(rates) == 1 else rates
    return lambda target: SyntheticDrafter(target, rate, vocab_size, *lengths)


TRAINING_FREE: dict[str, Callable[[list[str], TargetInfo], ProposerFactory]] = {
    "ngram": _parse_ngram,
    "suffix": partial(_parse_lookup, SUFFIX),
    "model": _parse_model,
    "skip": _parse_skip,
    "sparse": _parse_sparse,
    SYNTHETIC: _parse_synthetic,
}
"""The argument parser of each kind of training-free drafter."""
