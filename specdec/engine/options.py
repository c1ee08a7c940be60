"""From the options of a request, as Python, flags, recipes and logs name them, to the engine's `RequestParams`."""

import math
import reprlib
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from specdec.engine.requests import AUTO, RequestParams
from specdec.errors import SpecdecError
from specdec.limits import MOST_STOP_TOKENS
from specdec.target.grammar import schema_of

SAMPLING = ("temperature", "top_k", "top_p", "min_p")
ADJUSTMENTS = ("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias")
SHAPING = (*SAMPLING, *ADJUSTMENTS, "max_new_tokens", "stop", "stop_tokens", "response_format")
"""The options that decide what an answer is. The others only decide how it is computed."""
OPTIONS = (*SHAPING, "seed", "draft_tokens", "draft_rule", "draft_p_min", "draft_n_min", "tree_nodes", "batch_size")
STRONGEST_BIAS = 100
"""As in vLLM, a stronger logit bias counts as this."""


def make_params(max_new_tokens: int = 256, **options: Any) -> RequestParams:
    return with_options(RequestParams(as_python(max_new_tokens)), options)


def with_options(settings: RequestParams, options: Mapping[str, Any]) -> RequestParams:
    """Check the `options`, and apply them. None stands for one that is not given, but a `seed` of None is random."""
    if unknown := options.keys() - set(OPTIONS):
        raise SpecdecError(f"There is no option '{min(unknown)}'. The options are: {', '.join(OPTIONS)}.")
    given = {name: as_python(value) for name, value in options.items() if value is not None}
    given |= {name: read(given[name]) for name, read in READERS.items() if name in given}
    if options.get("seed", 0) is None:
        given["seed"] = secrets.randbits(63)
    if "response_format" in given:
        given["schema"] = schema_of(given.pop("response_format"))
    sampling, adjustments = ({key: given.pop(key) for key in keys if key in given} for keys in (SAMPLING, ADJUSTMENTS))
    given["sampling"] = replace(settings.sampling, **sampling)
    return replace(settings, adjustments=replace(settings.adjustments, **adjustments), **given)


def as_python(value: Any) -> Any:
    """A NumPy or torch value as Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


def _stop_tokens(tokens: Any) -> tuple[Any, ...]:
    if isinstance(tokens, str) or not isinstance(tokens, Iterable):
        raise SpecdecError(f"stop_tokens is {tokens!r}. Give a list of token ids, which are whole numbers.")
    return tuple(map(as_python, islice(tokens, MOST_STOP_TOKENS + 1)))  # One too many is enough to be refused.


def _stop_strings(stop: Any) -> tuple[Any, ...]:
    return tuple(stop) if isinstance(stop, list | tuple) else (stop,)


def _logit_bias(bias: Any) -> tuple[tuple[int, float], ...]:
    """JSON has the token ids as text."""
    fault = SpecdecError(f'logit-bias is {reprlib.repr(bias)}. Map token ids to numbers, as in {{"42": -5}}.')
    try:
        pairs = {int(str(as_python(token))): float(value) for token, value in bias.items()}
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise fault from error
    if any(token < 0 or math.isnan(value) for token, value in pairs.items()):
        raise fault
    return tuple((token, max(-STRONGEST_BIAS, min(value, STRONGEST_BIAS))) for token, value in pairs.items() if value)


READERS = {
    "draft_tokens": lambda length: None if length == AUTO else length,
    "stop_tokens": _stop_tokens,
    "stop": _stop_strings,
    "logit_bias": _logit_bias,
}
