"""Turn an answer's tokens into text, as they arrive or all at once."""

from collections.abc import Sequence
from typing import Any

REPLACEMENT = "\ufffd"
TAIL = 8
"""So many tokens hold any whole character, and show whether a longer run ends with one."""


class Detokenizer:
    """The pieces that `add` returns make up the text that `decode` gives for the whole answer, up to a `stop`."""

    def __init__(
        self, tokenizer: Any, prompt_ids: Sequence[int], stop: Sequence[str] = (), special: bool = False
    ) -> None:
        """`special` keeps the special tokens in the text."""
        self._tokenizer, self._stop, self._special, self._held = tokenizer, stop, special, ""
        self.stopped_by: str | None = None
        # A token's text depends on the one before it, so each is decoded together with the last that were shown.
        self._shown = list(prompt_ids[-1:])
        self._pending: list[int] = []

    def add(self, tokens: Sequence[int], last: bool) -> str:
        """Return the new text. It is empty while a character is incomplete, unless these tokens are the `last`."""
        self._pending += tokens
        # A long run without text, of special tokens or stray bytes, is decoded whole only once it ends.
        long_run = len(self._pending) > TAIL + len(tokens) and not last
        if long_run and not _is_complete(self._text_of(self._pending[-TAIL:], self._pending[-TAIL - 1 : -TAIL])):
            return ""
        text = self._text_of(self._pending, self._shown)
        if text and (last or long_run or _is_complete(text)):
            self._shown, self._pending = self._pending, []
        else:
            text = ""
        return self._before_stop(self._held + text, last) if self._stop else text

    def _text_of(self, tokens: Sequence[int], after: Sequence[int]) -> str:
        return _added_text(self._tokenizer, tokens, after, self._special)

    def _before_stop(self, text: str, last: bool) -> str:
        """The stop string that ends first wins. Text that may be the start of one is held back."""
        if found := [each for each in self._stop if each in text]:
            self.stopped_by, self._held = min(found, key=lambda each: text.index(each) + len(each)), ""
            return text.partition(self.stopped_by)[0]
        starts = range(max(0, len(text) - max(map(len, self._stop))), 0 if last else len(text))
        cut = next((at for at in starts if any(each.startswith(text[at:]) for each in self._stop)), len(text))
        self._held = text[cut:]
        return text[:cut]


def _is_complete(text: str) -> bool:
    """A character may span several tokens, and its first bytes decode as the replacement character."""
    return bool(text) and not text.endswith(REPLACEMENT)


def decode(tokenizer: Any, ids: Sequence[int], after: Sequence[int] = ()) -> str:
    """The text that `ids` add to the tokens `after`. Decoded alone, they could lose a leading space."""
    text = _added_text(tokenizer, ids, after)
    if REPLACEMENT not in text:
        return text
    # With byte fallback, one incomplete character spoils the whole run of bytes that it is in.
    detokenizer = Detokenizer(tokenizer, after)
    return "".join(detokenizer.add([token], count == len(ids)) for count, token in enumerate(ids, 1))


def _added_text(tokenizer: Any, ids: Sequence[int], after: Sequence[int], special: bool = False) -> str:
    before, whole = (
        tokenizer.decode(tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False)
        for tokens in ([*after], [*after, *ids])
    )
    return whole[len(before) :] if whole.startswith(before) else _added_text(tokenizer, ids, (), special)
