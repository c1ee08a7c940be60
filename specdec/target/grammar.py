"""Structured outputs: use llguidance to find the tokens that a JSON schema allows next."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import numpy as np

from specdec.errors import SpecdecError, first_line
from specdec.limits import MAX_SCHEMA_LENGTH
from specdec.support.detokenizer import decode_verbatim
from specdec.support.extras import require_extra
from specdec.target.lark_rules import LarkRules
from specdec.target.output_format import ThoughtState, read_output_format

Compiled = TypeVar("Compiled")
ANY_OBJECT = '{"type": "object"}'
"""The schema of a `json_object` response format that gives none."""
LARGE_SCHEMA_LENGTH = 2**14
"""A schema of at least this many characters goes to the cache for large ones."""
MAX_CACHED_SCHEMAS = 128
MAX_CACHED_LARGE_SCHEMAS = 2
LINE_BREAKS = r"/\n\n?/?"
"""What a target may write between its thought and its answer, in Lark's syntax."""
MAX_FORCED_BYTES = 2048
"""How much of a forced text is tokenised at each step. A mask needs only its first token."""
FORMAT_ADVICE = (
    'Give {"type": "json_object"}, or {"type": "json_schema", "json_schema": {"schema": SCHEMA}}.'
)


class SchemaError(SpecdecError):
    """One request's schema cannot be compiled, or exceeds llguidance's limits during decoding."""


def parse_response_format(response_format: Any) -> str | None:
    """Validate an OpenAI `response_format`, and return its JSON schema as JSON text.

    Return None if it asks for free text. Raise an error if the schema cannot be enforced.
    """
    if not isinstance(response_format, Mapping) or response_format.get("type") is None:
        raise SpecdecError(f"response-format is not an object with a type. {FORMAT_ADVICE}")
    format_type = response_format["type"]
    if format_type == "text":
        return None
    # The chat API nests the schema, and the Responses API and llama.cpp do not.
    container = response_format.get("json_schema") or response_format
    schema = container.get("schema") if isinstance(container, Mapping) else None
    if format_type not in ("json_object", "json_schema") or not isinstance(schema, Mapping | None):
        raise SpecdecError(
            f"response-format is of the type {format_type!r}, or its schema is not an object. "
            f"{FORMAT_ADVICE}"
        )
    if schema is None and format_type == "json_schema":
        raise SpecdecError(f"response-format has no schema. {FORMAT_ADVICE}")
    try:
        text = ANY_OBJECT if schema is None else json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise SpecdecError(
            f"The schema is not JSON: {first_line(error)}. Give it as plain objects."
        ) from error
    if len(text) > MAX_SCHEMA_LENGTH:
        raise SpecdecError(
            f"The schema has {len(text):,} characters. Use at most {MAX_SCHEMA_LENGTH:,}."
        )
    _compile_grammar(text)
    return text


def _import_llguidance(module: str = "llguidance") -> Any:
    """Import llguidance or one of its modules, or raise an error that names the extra."""
    return require_extra(module, "json", "A response_format or a forced tool call")


def _cache_by_schema(compile_schema: Callable[[str], Compiled]) -> Callable[[str], Compiled]:
    """Wrap a function of a schema's text in an LRU cache.

    Large schemas have a separate, much shorter cache, so that they cannot fill the memory.
    """
    compile_small = lru_cache(MAX_CACHED_SCHEMAS)(compile_schema)
    compile_large = lru_cache(MAX_CACHED_LARGE_SCHEMAS)(compile_schema)

    def compile_cached(schema: str) -> Compiled:
        return compile_small(schema) if len(schema) < LARGE_SCHEMA_LENGTH else compile_large(schema)

    return compile_cached


@_cache_by_schema
def _compile_grammar(schema: str) -> str:
    """Convert a JSON schema to a validated llguidance grammar, or raise a `SchemaError`.

    As in vLLM, any white space may stand between the values.
    """
    matcher_class = _import_llguidance().LLMatcher
    try:
        defaults = {"whitespace_flexible": True}
        grammar = matcher_class.grammar_from_json_schema(schema, defaults=defaults)
        error_text = matcher_class.validate_grammar(grammar)
    except ValueError as error:
        error_text = str(error)
    if error_text:
        reason = error_text.splitlines()[0][:200]
        raise SchemaError(f"The schema cannot be enforced: {reason}. Fix or simplify it.")
    return grammar


class _PlainTextTokenizer:
    """A tokenizer for llguidance that spells a special token's text with ordinary tokens.

    llguidance tokenises the text that a schema forces. A constant such as "a</s>b" must not end
    the completion.
    """

    bos_token_id = None

    def __init__(self, ll_tokenizer: Any, hf_tokenizer: Any) -> None:
        self._ll_tokenizer = ll_tokenizer
        self.eos_token_id = ll_tokenizer.eos_token
        self._spellings = {
            token: ll_tokenizer.greedy_tokenize(added_token.content)
            for token, added_token in hf_tokenizer.added_tokens_decoder.items()
            if ll_tokenizer.is_special_token(token)
        }
        self.special_token_ids = list(self._spellings)
        # The output layer may have more rows than the tokenizer has tokens.
        defined_tokens = set(hf_tokenizer.get_vocab().values())
        self.tokens = [
            ll_tokenizer.decode_bytes([token]) if token in defined_tokens else b""
            for token in range(ll_tokenizer.vocab_size)
        ]

    def __call__(self, text: bytes) -> list[int]:
        """Tokenise the first `MAX_FORCED_BYTES` of `text`, without using any special token."""
        tokens = self._ll_tokenizer.tokenize_bytes(text[:MAX_FORCED_BYTES])
        return [plain for token in tokens for plain in self._spellings.get(token, (token,))]


class Grammars:
    """Compiles and caches JSON schemas for one vocabulary, and makes a `Matcher` per request.

    A completion may end with one of the stop tokens `stops` once its JSON is complete. A target
    that thinks does so freely, and the schema applies to what follows.
    """

    def __init__(self, tokenizer: Any, vocab_size: int, stops: Sequence[int]) -> None:
        if not (getattr(tokenizer, "is_fast", False) and stops):
            raise SpecdecError(
                "A response_format needs a target with a tokenizer.json and a stop token."
            )
        llguidance = _import_llguidance()
        from_tokenizer = _import_llguidance("llguidance.hf").from_tokenizer
        num_tokens = max(vocab_size, len(tokenizer))
        converted = from_tokenizer(tokenizer, num_tokens, list(stops), slices=[])
        plain_text = _PlainTextTokenizer(converted, tokenizer)
        wrapper = llguidance.TokenizerWrapper(plain_text)
        self._ll_tokenizer = llguidance.LLTokenizer(wrapper, eos_token=list(stops))
        self._tokenizer = tokenizer
        added_tokens = tokenizer.added_tokens_decoder
        self._special_ids = {
            added_tokens[token].content: token for token in plain_text.special_token_ids
        }
        self._thinking = read_output_format(tokenizer.chat_template).thinking
        self._stops = frozenset(stops)
        # llguidance pads its bitmasks to whole 32-bit words.
        token_ids = np.arange(math.ceil(num_tokens / 32) * 32)
        is_not_stop = (token_ids < num_tokens) & ~np.isin(token_ids, stops)
        self._all_but_stops = np.packbits(is_not_stop, bitorder="little")
        self._cached_start_state = _cache_by_schema(self._compile_start_state)

    def _compile_start_state(self, grammar: str) -> Any:
        """Build llguidance's matcher for `grammar`, positioned before the first token."""
        state = _import_llguidance().LLMatcher(self._ll_tokenizer, grammar, log_level=0)
        # The first mask may be slow, or exceed a limit. Here it delays no other request.
        state.compute_bitmask()
        if state.is_error():
            raise _to_schema_error(state)
        return state

    def matcher(self, schema: str, prompt_ids: Sequence[int]) -> "Matcher":
        """Return a new `Matcher` for a completion whose answer must follow this JSON schema."""
        state = self._thought_state(prompt_ids)
        if self._thinking is None or state == "closed":
            return self.grammar_matcher(_compile_grammar(schema))
        rules = self.new_rules()
        answer = f"{rules.literal(self._thinking.answer_start)} {rules.json(json.loads(schema))}"
        return self.grammar_matcher(rules.grammar(self._after_thought(rules, answer, state)))

    def grammar_matcher(self, grammar: str) -> "Matcher":
        """Return a new `Matcher` for a completion that must follow a grammar of llguidance's."""
        return Matcher(self._cached_start_state(grammar), self._stops, self._all_but_stops)

    def new_rules(self) -> LarkRules:
        """Return an empty set of rules for this vocabulary."""
        return LarkRules(self._special_ids)

    def answer_grammar(self, rules: LarkRules, answer: str, prompt_ids: Sequence[int]) -> str:
        """Return the grammar of a completion: any thought, then the expression `answer`."""
        start = self._after_thought(rules, answer, self._thought_state(prompt_ids))
        return rules.grammar(start, any_tokenization=True)

    def _thought_state(self, prompt_ids: Sequence[int]) -> ThoughtState:
        """Return whether a completion of this prompt begins in a thought, or may open one."""
        if self._thinking is None:
            return "closed"
        state = self._thinking.state_after(decode_verbatim(self._tokenizer, prompt_ids))
        return "closed" if state == "possible" and not self._thinking.is_certain else state

    def _after_thought(self, rules: LarkRules, answer: str, state: ThoughtState) -> str:
        """Return the expression for the thought that `state` allows, followed by `answer`."""
        thinking = self._thinking
        if thinking is None:
            return answer
        line_breaks = "" if thinking.after_end else LINE_BREAKS
        if state == "closed":
            return f"{line_breaks} {answer}"
        thought = f"{rules.text_until(thinking.end)} {rules.literal(thinking.after_end)}"
        if state == "possible":
            thought = f"({line_breaks} {rules.literal(thinking.start)} {thought})?"
        return f"{thought} {line_breaks} {answer}"


class Matcher:
    """Tracks one completion's position in its grammar, and says which tokens may come next.

    After a `SchemaError` it is unusable until `restart`.
    """

    def __init__(self, start: Any, stops: frozenset[int], unchecked: np.ndarray) -> None:
        self._start = start
        self.stops = stops
        self.unchecked = unchecked
        """The bitmask to use where none could be computed. It allows all but the stop tokens."""
        self._first_error: SchemaError | None = None

    @cached_property
    def _state(self) -> Any:
        """This request's llguidance matcher, copied on first use so that waiting ones share one."""
        return self._start.deep_copy()

    def allowed(self) -> np.ndarray:
        """Return the bitmask of the tokens that may come next, as uint8 with the low bit first."""
        bits = np.frombuffer(self._state.compute_bitmask(), np.uint8, len(self.unchecked))
        self._raise_if_failed()
        return bits

    def advance(self, token: int) -> None:
        """Move past `token`, which must not be a stop token."""
        self._state.consume_token(token)
        self._raise_if_failed()

    def step_back(self) -> None:
        """Undo the last `advance`."""
        self._state.rollback(1)

    def restart(self, tokens: Sequence[int]) -> None:
        """Reset to the position after the completion's `tokens`, even after an error."""
        self._state = self._start.deep_copy()
        self._state.consume_tokens(list(tokens))

    def _raise_if_failed(self) -> None:
        """Raise this request's first `SchemaError` if llguidance is in an error state."""
        if self._state.is_error():
            # A later error only follows from the first: a token sampled without a mask is rejected.
            self._first_error = self._first_error or _to_schema_error(self._state)
            raise self._first_error


def is_allowed(bits: np.ndarray, token: int) -> bool:
    """Return whether a bitmask from `Matcher.allowed` allows `token`."""
    return bool(bits[token >> 3] >> (token & 7) & 1)


def forced_token(bits: np.ndarray) -> int | None:
    """Return the only token that a bitmask allows, or None unless it allows exactly one."""
    if np.count_nonzero(bits) != 1:
        return None
    byte_index = int(bits.argmax())
    byte = int(bits[byte_index])
    return 8 * byte_index + byte.bit_length() - 1 if byte.bit_count() == 1 else None


def _to_schema_error(state: Any) -> SchemaError:
    """Build a `SchemaError` from the message of a failed llguidance matcher."""
    reason = state.get_error().splitlines()[0][:200]
    return SchemaError(f"A schema could not be followed: {reason}. Simplify it.")
