"""Turn the options that a user states into the engine's `RequestParams`."""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from specdec.engine.requests import RequestParams
from specdec.sampling_params import (
    AUTO,
    KEYWORD_OPTIONS,
    SamplingParams,
    option_names,
    unknown_option_error,
)
from specdec.target.grammar import parse_response_format

SAMPLER_OPTIONS = option_names("sampler")
PENALTY_OPTIONS = option_names("penalties")
DEFAULT_MAX_NEW_TOKENS = 256
MAX_LOGIT_BIAS = 100
"""A logit bias is clamped to this magnitude, as in vLLM."""


def make_params(max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS, **options: Any) -> RequestParams:
    """Validate options, named as in `SamplingParams`, and return them as `RequestParams`."""
    defaults = RequestParams(DEFAULT_MAX_NEW_TOKENS)
    return with_options(defaults, {"max_new_tokens": max_new_tokens, **options})


def with_options(settings: RequestParams, options: Mapping[str, Any]) -> RequestParams:
    """Return a copy of `settings` with `options`, named as in `SamplingParams`, applied.

    An option of None is ignored, except that a `seed` of None asks for a random seed. Raises a
    `SpecdecError` for an unknown option or a wrong value.
    """
    unknown = options.keys() - set(KEYWORD_OPTIONS)
    if unknown:
        raise unknown_option_error(min(unknown))
    changes = SamplingParams.parse(options).stated()
    if "seed" in options and options["seed"] is None:
        changes["seed"] = secrets.randbits(63)
    if changes.get("draft_tokens") == AUTO:
        changes["draft_tokens"] = None
    if "logit_bias" in changes:
        changes["logit_bias"] = _logit_bias_pairs(changes["logit_bias"])
    if "response_format" in changes:
        changes["schema"] = parse_response_format(changes.pop("response_format"))
    sampling = {name: changes.pop(name) for name in SAMPLER_OPTIONS if name in changes}
    penalties = {name: changes.pop(name) for name in PENALTY_OPTIONS if name in changes}
    return replace(
        settings,
        sampling=replace(settings.sampling, **sampling),
        adjustments=replace(settings.adjustments, **penalties),
        **changes,
    )


def _logit_bias_pairs(logit_bias: Mapping[str, float]) -> tuple[tuple[int, float], ...]:
    """Convert a JSON logit bias to (token id, clamped bias) pairs, leaving out biases of 0."""
    by_token_id = {int(token): bias for token, bias in logit_bias.items()}
    return tuple(
        (token_id, max(-MAX_LOGIT_BIAS, min(bias, MAX_LOGIT_BIAS)))
        for token_id, bias in by_token_id.items()
        if bias
    )
