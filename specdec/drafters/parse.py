"""The names of training-free drafters, such as `ngram:map-k,n=8`, checked before any weights load."""

import math
from collections.abc import Callable
from typing import Any

from specdec.drafters.draft_model import ModelDrafter, SkipDrafter
from specdec.drafters.interface import Drafter
from specdec.drafters.lookup import NGRAMS, SUFFIX, Lookup, Variant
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


def _lookup(variant: Variant, words: list[str]) -> Build:
    options = _counts(words, n=variant.n, m=variant.m)
    if max(options.values()) > LONGEST_NGRAM:
        raise _Misspelt(f"Use an n and an m of at most {LONGEST_NGRAM}.")
    return lambda _: variant.build(**options)


def _ngram(words: list[str], info: TargetInfo) -> Build:
    variant, *options = words if words and "=" not in words[0] else ["longest", *words]
    if variant not in NGRAMS:
        raise _Misspelt(f"The variants are {', '.join(NGRAMS)}.")
    return _lookup(NGRAMS[variant], options)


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
    if not words or not 0 <= (rate := _number(words[0])) <= 1:
        raise _Misspelt("Give each token's chance of acceptance, from 0 to 1, as in synthetic:0.7.")
    options = _counts(words[1:], vocab=32000)
    return lambda target: SyntheticDrafter(target, rate, **options)


TRAINING_FREE: dict[str, Callable[[list[str], TargetInfo], Build]] = {
    "ngram": _ngram,
    "suffix": lambda words, _: _lookup(SUFFIX, words),
    "model": _model,
    "skip": _skip,
    SYNTHETIC: _synthetic,
}
