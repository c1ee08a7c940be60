"""The names of training-free drafters, such as `ngram:map-k,n=8`, checked before any weights load."""

import logging
import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from specdec.drafters import lookup_files
from specdec.drafters.ahead import AheadDrafter, Place
from specdec.drafters.draft_model import ModelDrafter, SkipDrafter, SparseDrafter
from specdec.drafters.interface import Drafter
from specdec.drafters.lookup import NGRAMS, SUFFIX, Lookup, Variant
from specdec.drafters.ngram_index import KEPT_PLACES
from specdec.drafters.synthetic import SyntheticDrafter
from specdec.drafters.token_map import match_tokens
from specdec.errors import SpecdecError
from specdec.limits import LONGEST_NGRAM, MOST_GUESSES
from specdec.ops.cpu_linear import round_linears
from specdec.ops.sparse_attention import LEAST_BUDGET
from specdec.support.hardware import dtype_name
from specdec.target.info import TargetInfo, inspect_target
from specdec.target.layer_skip import require_skippable
from specdec.target.load import load_target
from specdec.target.model import Target

log = logging.getLogger(__name__)

Proposer = Drafter[Any] | Lookup
Build = Callable[[Target], Proposer]
SKIPPED_SHARE = 0.25
SYNTHETIC = "synthetic"
LOOKUP_FILES = ("corpus", "cache")
AHEAD = ("guesses", "saguaro")


def kind_of(name: str) -> str:
    return name.partition(":")[0]


def words_of(name: str) -> list[str]:
    """What follows the kind: a variant or a model, and options."""
    return [word.strip() for word in name.partition(":")[2].split(",") if word.strip()]


def training_free(name: str, info: TargetInfo, place: Place | None = None) -> Build:
    """With a `place`, it is a draft model that drafts there while the target verifies."""
    words = words_of(name)
    try:
        return _model(words, info, place) if place else TRAINING_FREE[kind_of(name)](words, info)
    except _Misspelt as remedy:
        raise SpecdecError(f"The drafter '{name}' cannot be read. {remedy}") from None


class _Misspelt(Exception):
    pass


def _counts(words: list[str], **defaults: int) -> dict[str, int]:
    for word in words:
        key, _, value = (part.strip() for part in word.partition("="))
        if key not in defaults or not value.isdecimal() or len(value) > 18 or not int(value):
            known = " and ".join(f"{option}={default}" for option, default in defaults.items())
            raise _Misspelt(f"'{word}' is no option. It takes whole numbers from 1, as in {known}.")
        defaults[key] = int(value)
    return defaults


def _number(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        return math.nan


def _lookup(variant: Variant, words: list[str], info: TargetInfo) -> Build:
    given = {key.strip(): value.strip() for key, _, value in (word.partition("=") for word in words)}
    files = {key: Path(given[key]).expanduser() for key in LOOKUP_FILES if key in given}
    if files and not variant.remembers:
        raise _Misspelt("Only suffix, ngram:mod and ngram:cache look beyond a request, so use one of those.")
    counts = [word for word in words if word.partition("=")[0].strip() not in files]
    options = _counts(counts, n=variant.n, m=variant.m, **({variant.tuned_by: 1} if variant.tuned_by else {}))
    if max(options.values()) > LONGEST_NGRAM or options.get("n-min", 0) > options["m"]:
        raise _Misspelt(f"Use an n and an m of at most {LONGEST_NGRAM}, and no n-min above m.")
    if options.get("min-hits", 0) > KEPT_PLACES:
        raise _Misspelt(f"Use a min-hits of at most {KEPT_PLACES}, as so many places of a key are kept.")
    corpus = lookup_files.read_corpus(files["corpus"]) if "corpus" in files else None
    saved = lookup_files.read_saved(files["cache"], info) if "cache" in files else []

    def build(target: Target) -> Proposer:
        lookup = variant.build(options["n"], options["m"])
        lookup.tuning = {key: value for key, value in options.items() if key == variant.tuned_by and key in given}
        if corpus is not None:
            lookup_files.preload(lookup, target, corpus)
        if "cache" in files:
            lookup_files.keep_in(lookup, files["cache"], saved, info)
        return lookup

    return build


def _ngram(words: list[str], info: TargetInfo) -> Build:
    variant, *options = words if words and "=" not in words[0] else ["longest", *words]
    if variant not in NGRAMS:
        raise _Misspelt(f"The variants are {', '.join(NGRAMS)}.")
    return _lookup(NGRAMS[variant], options, info)


def _model(words: list[str], info: TargetInfo, place: Place | None = None) -> Build:
    ahead = {key: _number(value) for key, _, value in (word.partition("=") for word in words[1:]) if key in AHEAD}
    words = words[:1] + [word for word in words[1:] if word.partition("=")[0] not in AHEAD]
    guesses, saguaro = ahead.get("guesses"), ahead.get("saguaro", 1)
    if (ahead and not place) or not 0 < saguaro <= 1 or guesses not in (None, *range(1, MOST_GUESSES + 1)):
        raise _Misspelt(f"With --draft-device, it takes guesses from 1 to {MOST_GUESSES}, and saguaro above 0 up to 1.")
    if not words or words[1:] not in ([], ["cross"]):
        raise _Misspelt("Write model:ID with a Hub id or a folder, or model:ID,cross for another vocabulary.")
    draft = inspect_target(words[0])
    tokens = match_tokens(info, draft, cross=len(words) > 1)

    def build(target: Target) -> Proposer:
        mode = "tuned" if target.tuned else "eager"
        device = place.device if place else target.device
        if place and device == target.device and device.type != "cpu":
            raise SpecdecError(f"The target is on {device} too. Give another GPU or cpu as the draft device.")
        model = load_target(
            draft, dtype_name(target.dtype) if device.type == target.device.type else "auto", str(device), mode
        )
        if not target.exact_drafters:
            round_linears(model)
        if place is None:
            return ModelDrafter(model, tokens)
        if model.hybrid:
            raise SpecdecError("A draft model with recurrent layers cannot branch. Leave out --draft-device.")
        return AheadDrafter(model, tokens, place.threads, int(guesses or 0), saguaro)

    return build


def _skip(words: list[str], info: TargetInfo) -> Build:
    layers, share = info.layers, _number(words[0]) if words else SKIPPED_SHARE
    if len(words) <= 1 and 0 < share < 1:
        # The first and the last layer are those that a model can least do without.
        count = min(max(1, round(share * layers)), layers - 2)
        skipped = [1 + (2 * index + 1) * (layers - 2) // (2 * count) for index in range(count)]
    elif all(word.isdecimal() and int(word) < layers for word in words):
        skipped = list(map(int, words))
    else:
        raise _Misspelt(f"Give a share, as in skip:0.3, or layers from 0 to {layers - 1}, as in skip:1,3.")
    require_skippable(info)
    return lambda target: SkipDrafter(target, skipped)


def _sparse(words: list[str], info: TargetInfo) -> Build:
    if len(words) != 1 or not words[0].isdecimal() or len(words[0]) > 9 or not int(words[0]):
        raise _Misspelt("Give the tokens of the context that it attends to, as in sparse:1024.")
    warn_of_small_budget(int(words[0]))
    return lambda target: SparseDrafter(target, int(words[0]))


def warn_of_small_budget(budget: int) -> None:
    if budget < LEAST_BUDGET:
        log.warning(
            "Sparse attention always sees the first block and the latest two, which is %d tokens.", LEAST_BUDGET
        )


def _synthetic(words: list[str], info: TargetInfo) -> Build:
    lengths = [_number(word.partition("=")[2]) for word in words if word.partition("=")[0].strip() == "length"]
    rates = [_number(word) for word in words if "=" not in word]
    falling = all(0 <= later <= earlier for earlier, later in pairwise([1, *rates]))
    if len(lengths) + bool(rates) != 1 or not falling or not all(1 <= length < math.inf for length in lengths):
        raise _Misspelt(
            "Give each token's chance of acceptance, from 0 to 1, as in synthetic:0.7; the falling share of rounds "
            "that reach each position, as in synthetic:0.8,0.6,0.3; or an accept length, as in synthetic:length=2.5."
        )
    options = _counts([word for word in words if "=" in word and not word.startswith("length")], vocab=32000)
    rate = rates[0] if len(rates) == 1 else rates
    return lambda target: SyntheticDrafter(target, rate, options["vocab"], *lengths)


TRAINING_FREE: dict[str, Callable[[list[str], TargetInfo], Build]] = {
    "ngram": _ngram,
    "suffix": partial(_lookup, SUFFIX),
    "model": _model,
    "skip": _skip,
    "sparse": _sparse,
    SYNTHETIC: _synthetic,
}
