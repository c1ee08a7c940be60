"""Turn a completion's tokens into text, incrementally or all at once."""

from collections.abc import Sequence
from typing import Any

REPLACEMENT_CHARACTER = "\ufffd"
TAIL_TOKENS = 8
"""Enough tokens to hold any whole character, and so to show if a longer run ends with one."""


class Detokenizer:
    """An incremental detokenizer for one completion, which also detects stop strings.

    Joined, the pieces that `add` returns equal the text that `decode` gives for the whole
    completion, up to the first stop string.

    `tokenizers.decoders.DecodeStream` cannot replace this class. It decodes all pending tokens
    again at every step, so a long run of invalid bytes costs quadratic time. It also has no way to
    flush, so it would lose the text of a completion that ends inside a character.
    """

    def __init__(self, tokenizer: Any, prompt_ids: Sequence[int], stop: Sequence[str] = ()) -> None:
        """Start a completion of `prompt_ids` that ends at any of the `stop` strings."""
        self._tokenizer = tokenizer
        self._stop_strings = stop
        # A token's text depends on the token before it, so the last emitted ones are kept.
        self._context_ids = list(prompt_ids[-1:])
        self._pending_ids: list[int] = []
        self._held_text = ""
        self.stopped_by: str | None = None
        """The stop string that was found, if any."""

    def add(self, tokens: Sequence[int], last: bool) -> str:
        """Append `tokens` to the completion, and return the text that is ready to be emitted.

        An incomplete character and the possible start of a stop string are held back, unless these
        tokens are the `last`.
        """
        self._pending_ids += tokens
        # A long run without text, of special tokens or invalid bytes, is decoded in full only once
        # it ends. That keeps the cost linear.
        in_long_run = len(self._pending_ids) > TAIL_TOKENS + len(tokens) and not last
        if in_long_run and not self._tail_is_complete():
            return ""
        text = self._decode(self._pending_ids, self._context_ids)
        if text and (last or in_long_run or _is_complete(text)):
            self._context_ids = self._pending_ids
            self._pending_ids = []
        else:
            text = ""
        if self._stop_strings:
            return self._apply_stop_strings(self._held_text + text, last)
        return text

    def _tail_is_complete(self) -> bool:
        """Return whether the last few pending tokens decode to text that ends a character."""
        tail_ids = self._pending_ids[-TAIL_TOKENS:]
        preceding_ids = self._pending_ids[-TAIL_TOKENS - 1 : -TAIL_TOKENS]
        return _is_complete(self._decode(tail_ids, preceding_ids))

    def _decode(self, token_ids: Sequence[int], context_ids: Sequence[int]) -> str:
        """Return the text that `token_ids` add when they follow `context_ids`."""
        return _added_text(self._tokenizer, token_ids, context_ids)

    def _apply_stop_strings(self, text: str, last: bool) -> str:
        """Return `text` up to the stop string that ends first, and record that in `stopped_by`.

        If there is none, a suffix that may begin one is held back for the next call, unless this
        text is the `last`.
        """
        matches = [stop for stop in self._stop_strings if stop in text]
        if matches:
            self.stopped_by = min(matches, key=lambda stop: text.index(stop) + len(stop))
            self._held_text = ""
            return text.partition(self.stopped_by)[0]
        end = len(text) if last else self._partial_stop_start(text)
        self._held_text = text[end:]
        return text[:end]

    def _partial_stop_start(self, text: str) -> int:
        """Return where the longest suffix that begins a stop string starts, or `len(text)`."""
        longest_stop = max(map(len, self._stop_strings))
        for start in range(max(0, len(text) - longest_stop), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stop_strings):
                return start
        return len(text)


def _is_complete(text: str) -> bool:
    """Return whether `text` is non-empty and ends with a whole character.

    A character may span several tokens, and its first bytes decode as the replacement character.
    """
    return bool(text) and not text.endswith(REPLACEMENT_CHARACTER)


def decode(tokenizer: Any, ids: Sequence[int], after: Sequence[int] = ()) -> str:
    """Decode `ids` as the continuation of the tokens `after`, leaving out special tokens.

    Only the added text is returned. Decoded without that context, it could lose a leading space.
    """
    text = _added_text(tokenizer, ids, after)
    if REPLACEMENT_CHARACTER not in text:
        return text
    # With byte fallback, one incomplete character spoils the whole run of bytes that it is in.
    detokenizer = Detokenizer(tokenizer, after)
    pieces = [
        detokenizer.add([token], last=count == len(ids)) for count, token in enumerate(ids, 1)
    ]
    return "".join(pieces)


def decode_verbatim(tokenizer: Any, ids: Sequence[int]) -> str:
    """Decode `ids` with their special tokens, as a chat template would write them."""
    return tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)


def _added_text(tokenizer: Any, ids: Sequence[int], after: Sequence[int]) -> str:
    """Decode `after + ids`, and return what follows the text of `after`.

    If adding `ids` changes that earlier text, they are decoded alone instead.
    """
    options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    prefix = tokenizer.decode([*after], **options)
    text = tokenizer.decode([*after, *ids], **options)
    if text.startswith(prefix):
        return text[len(prefix) :]
    return _added_text(tokenizer, ids, ())
