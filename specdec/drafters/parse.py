"""The names of training-free drafters, such as `ngram:map-k,n=8`, checked before any weights load."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from specdec.drafters import lookup_files
from specdec.drafters.draft_model import ModelDrafter, SkipDrafter
from specdec.drafters.interface import Drafter
from specdec.drafters.lookup import NGRAMS, SUFFIX, Lookup, Variant
from specdec.drafters.ngram_index import KEPT_PLACES
from specdec.drafters.synthetic import SyntheticDrafter
from specdec.drafters.token_map import match_tokens
from specdec.errors import SpecdecError
from specdec.limits import LONGEST_NGRAM
from specdec.ops.cpu_linear import round_linears
from specdec.support.hardware import dtype_name
from specdec.target.info import TargetInfo, inspect_target
from specdec.target.layer_skip import require_skippable
from specdec.target.load import load_target
from specdec.target.model import Target

Part = Drafter[Any] | Lookup
Build = Callable[[Target], Part]
SKIPPED_SHARE = 0.25
SYNTHETIC = "synthetic"
LOOKUP_FILES = ("corpus", "cache")


def kind_of(name: str) -> str:
    return name.partition(":")[0]


def training_free(name: str, info: TargetInfo) -> Build:
    words = [word.strip() for word in name.partition(":")[2].split(",") if word.strip()]
    try:
        return TRAINING_FREE[kind_of(name)](words, info)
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

    def build(target: Target) -> Part:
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


def _model(words: list[str], info: TargetInfo) -> Build:
    if not words or words[1:] not in ([], ["cross"]):
        raise _Misspelt("Write model:ID with a Hub id or a folder, or model:ID,cross for another vocabulary.")
    draft = inspect_target(words[0])
    tokens = match_tokens(info, draft, cross=len(words) > 1)

    def build(target: Target) -> Part:
        mode = "tuned" if target.tuned else "eager"
        model = load_target(draft, dtype_name(target.dtype), str(target.device), mode)
        if not target.exact_drafters:
            round_linears(model)
        return ModelDrafter(model, tokens)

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
    SYNTHETIC: _synthetic,
}
