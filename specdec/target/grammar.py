"""Answers that follow a JSON schema, through llguidance: which of the target's tokens may come next."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeVar

import numpy as np

from specdec.errors import MissingExtra, SpecdecError, first_line
from specdec.limits import LONGEST_SCHEMA

Compiled = TypeVar("Compiled")
ANY_OBJECT = '{"type": "object"}'
KEPT_GRAMMARS, KEPT_LARGE_GRAMMARS, LARGE_SCHEMA = 128, 2, 2**14
"""How many compiled schemas are cached, how many large ones, and from how many characters one is large."""
FORCED_BYTES = 2048
"""A mask needs only the first token of a forced text, so no more than this is tokenised at each step."""
FORMS = 'Give {"type": "json_object"}, or {"type": "json_schema", "json_schema": {"schema": SCHEMA}}.'


class SchemaError(SpecdecError):
    """One request's schema cannot be compiled, or is past llguidance's limits at some point of the answer."""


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


def _cached(compile_schema: Callable[[str], Compiled]) -> Callable[[str], Compiled]:
    """Cache by the schema's text. Large schemas have a cache of their own, so that they cannot fill the memory."""
    small, large = (lru_cache(size)(compile_schema) for size in (KEPT_GRAMMARS, KEPT_LARGE_GRAMMARS))
    return lambda schema: (small if len(schema) < LARGE_SCHEMA else large)(schema)


@_cached
def _grammar(schema: str) -> str:
    """Any white space may stand between the values, as in vLLM."""
    matcher = _llguidance().LLMatcher
    try:
        grammar = matcher.grammar_from_json_schema(schema, defaults={"whitespace_flexible": True})
        fault = matcher.validate_grammar(grammar)
    except ValueError as error:
        fault = str(error)
    if fault:
        raise SchemaError(f"The schema cannot be enforced: {fault.splitlines()[0][:200]}. Mend or simplify it.")
    return grammar


class _PlainTextTokenizer:
    """A vocabulary for llguidance that spells a special token's text with ordinary tokens.

    llguidance tokenises the text that a schema forces. A constant such as "a</s>b" must not end the answer.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Any, tokenizer: Any) -> None:
        self._vocabulary, self.eos_token_id = vocabulary, vocabulary.eos_token
        self._spellings = {
            token: vocabulary.greedy_tokenize(entry.content)
            for token, entry in tokenizer.added_tokens_decoder.items()
            if vocabulary.is_special_token(token)
        }
        self.special_token_ids = list(self._spellings)
        known = set(tokenizer.get_vocab().values())  # The output layer may have spare rows.
        self.tokens = [vocabulary.decode_bytes([n]) if n in known else b"" for n in range(vocabulary.vocab_size)]

    def __call__(self, text: bytes) -> list[int]:
        tokens = self._vocabulary.tokenize_bytes(text[:FORCED_BYTES])
        return [plain for token in tokens for plain in self._spellings.get(token, (token,))]


class Grammars:
    """Compiles schemas for one vocabulary. An answer may end with one of the `stops` once its JSON is complete."""

    def __init__(self, tokenizer: Any, vocab_size: int, stops: Sequence[int]) -> None:
        if not (getattr(tokenizer, "is_fast", False) and stops):
            raise SpecdecError("A response_format needs a target with a tokenizer.json and a stop token.")
        llguidance, size = _llguidance(), max(vocab_size, len(tokenizer))
        stock = _llguidance("llguidance.hf").from_tokenizer(tokenizer, size, list(stops), slices=[])
        plain = llguidance.TokenizerWrapper(_PlainTextTokenizer(stock, tokenizer))
        self._vocabulary, self._stops = llguidance.LLTokenizer(plain, eos_token=list(stops)), frozenset(stops)
        every_token = np.arange(-(-size // 32) * 32)
        self._all_but_stops = np.packbits((every_token < size) & ~np.isin(every_token, stops), bitorder="little")
        self._at_start = _cached(self._compile)

    def _compile(self, schema: str) -> Any:
        matcher = _llguidance().LLMatcher(self._vocabulary, _grammar(schema), log_level=0)
        matcher.compute_bitmask()  # The first mask may be slow, or past a limit. Here it delays no other request.
        if matcher.is_error():
            raise _error_of(matcher)
        return matcher

    def matcher(self, schema: str) -> "Matcher":
        return Matcher(self._at_start(schema), self._stops, self._all_but_stops)


class Matcher:
    """Follows one answer through its grammar. After a `SchemaError` it is of no use until `restart`."""

    def __init__(self, start: Any, stops: frozenset[int], unchecked: np.ndarray) -> None:
        self._start, self.stops, self.unchecked = start, stops, unchecked
        """`unchecked` stands in for a mask that could not be computed: any token may be tried, but none that stops."""
        self._first_error: SchemaError | None = None

    @cached_property
    def _state(self) -> Any:
        """Copied only when the request starts to run, so that those that wait share one."""
        return self._start.deep_copy()

    def allowed(self) -> np.ndarray:
        """Return a bit for each token, in bytes, from the lowest bit up."""
        bits = np.frombuffer(self._state.compute_bitmask(), np.uint8, len(self.unchecked))
        self._require_sound()
        return bits

    def advance(self, token: int) -> None:
        """Take a token that is no stop token."""
        self._state.consume_token(token)
        self._require_sound()

    def step_back(self) -> None:
        self._state.rollback(1)

    def restart(self, tokens: Sequence[int]) -> None:
        """Go to the position after these tokens of the answer, from any state."""
        self._state = self._start.deep_copy()
        self._state.consume_tokens(list(tokens))

    def _require_sound(self) -> None:
        if self._state.is_error():
            # A later error only follows from the first: a token that was chosen without a mask is refused.
            self._first_error = self._first_error or _error_of(self._state)
            raise self._first_error


def is_allowed(bits: np.ndarray, token: int) -> bool:
    return bool(bits[token >> 3] >> (token & 7) & 1)


def forced_token(bits: np.ndarray) -> int | None:
    """The token, if just one is allowed."""
    if np.count_nonzero(bits) != 1:
        return None
    byte = int(bits[place := int(bits.argmax())])
    return 8 * place + byte.bit_length() - 1 if byte.bit_count() == 1 else None


def _error_of(state: Any) -> SchemaError:
    return SchemaError(f"A schema could not be followed: {state.get_error().splitlines()[0][:200]}. Simplify it.")
