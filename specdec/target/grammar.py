"""Answers that follow a JSON schema, through llguidance: which of the target's tokens may come next."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from specdec.errors import MissingExtra, SpecdecError, first_line
from specdec.limits import LONGEST_SCHEMA

ANY_OBJECT = '{"type": "object"}'
KEPT_GRAMMARS = 128
FORMS = 'Give {"type": "json_object"}, or {"type": "json_schema", "json_schema": {"schema": SCHEMA}}.'


def schema_of(response_format: Any) -> str | None:
    """The schema, as JSON text, that a `response_format` of OpenAI's API asks for. None stands for free text."""
    if not isinstance(response_format, Mapping) or (kind := response_format.get("type")) is None:
        raise SpecdecError(f"response-format is no object with a type. {FORMS}")
    if kind == "text":
        return None
    # The chat API nests the schema, and the Responses API and llama.cpp do not.
    holder = response_format.get("json_schema") or response_format
    schema = holder.get("schema") if isinstance(holder, Mapping) else None
    if kind not in ("json_object", "json_schema") or not isinstance(schema, Mapping | None):
        raise SpecdecError(f"response-format is of the type {kind!r}, or its schema is no object. {FORMS}")
    if schema is None and kind == "json_schema":
        raise SpecdecError(f"response-format has no schema. {FORMS}")
    try:
        text = ANY_OBJECT if schema is None else json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise SpecdecError(f"The schema is not JSON: {first_line(error)}. Give it as plain objects.") from error
    if len(text) > LONGEST_SCHEMA:
        raise SpecdecError(f"The schema has {len(text):,} characters. Use at most {LONGEST_SCHEMA:,}.")
    _grammar(text)
    return text


def _llguidance(module: str = "llguidance") -> Any:
    if find_spec("llguidance") is None:
        raise MissingExtra("A response_format needs llguidance. Install it with `pip install llguidance`.")
    return import_module(module)


@lru_cache(KEPT_GRAMMARS)
def _grammar(schema: str) -> str:
    """Any white space may stand between the values, as in vLLM."""
    matcher = _llguidance().LLMatcher
    try:
        grammar = matcher.grammar_from_json_schema(schema, defaults={"whitespace_flexible": True})
        fault = matcher.validate_grammar(grammar)
    except ValueError as error:
        fault = str(error)
    if fault:
        raise SpecdecError(f"The schema cannot be enforced: {fault.splitlines()[0][:200]}. Mend or simplify it.")
    return grammar


class Grammars:
    """Compiles schemas for one vocabulary. An answer may end with one of the `stops` once its JSON is complete."""

    def __init__(self, tokenizer: Any, vocab_size: int, stops: Sequence[int]) -> None:
        if not (getattr(tokenizer, "is_fast", False) and stops):
            raise SpecdecError("A response_format needs a target with a tokenizer.json and a stop token.")
        size, self._stops = max(vocab_size, len(tokenizer)), frozenset(stops)
        self._vocabulary = _llguidance("llguidance.hf").from_tokenizer(tokenizer, size, list(stops))
        self._at_start = lru_cache(KEPT_GRAMMARS)(self._compile)

    def _compile(self, schema: str) -> Any:
        matcher = _llguidance().LLMatcher(self._vocabulary, _grammar(schema), log_level=0)
        _require_sound(matcher)
        return matcher

    def matcher(self, schema: str) -> "Matcher":
        return Matcher(self._at_start(schema).deep_copy(), self._stops)


class Matcher:
    """Follows one answer through its grammar."""

    def __init__(self, state: Any, stops: frozenset[int]) -> None:
        self._state, self.stops = state, stops

    def allowed(self) -> np.ndarray:
        """A bit for each token, in bytes, from the lowest bit up."""
        bits = np.frombuffer(self._state.compute_bitmask(), np.uint8)
        _require_sound(self._state)
        return bits

    def advance(self, token: int) -> None:
        """Take a token that is allowed, and is no stop token."""
        self._state.consume_token(token)
        _require_sound(self._state)

    def step_back(self) -> None:
        self._state.rollback(1)


def is_allowed(bits: np.ndarray, token: int) -> bool:
    return bool(bits[token >> 3] >> (token & 7) & 1)


def forced_token(bits: np.ndarray) -> int | None:
    """The token, if just one is allowed."""
    if np.count_nonzero(bits) != 1:
        return None
    byte = int(bits[place := int(bits.argmax())])
    return 8 * place + byte.bit_length() - 1 if byte.bit_count() == 1 else None


def _require_sound(state: Any) -> None:
    if state.is_error():
        raise SpecdecError(f"A schema could not be followed: {state.get_error().splitlines()[0][:200]}. Simplify it.")
