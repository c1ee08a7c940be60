"""Turn an answer's tokens into text as they arrive."""

from collections.abc import Sequence

from specdec.prompts.chat import Chat


class Detokenizer:
    """The pieces that `add` returns make up the text that decoding the whole answer gives."""

    def __init__(self, chat: Chat, prompt_ids: Sequence[int]) -> None:
        self._chat = chat
        # A token's text depends on the one before it, so each is decoded together with the last that were shown.
        self._shown = list(prompt_ids[-1:])
        self._pending: list[int] = []

    def add(self, tokens: Sequence[int], last: bool) -> str:
        """Return the new text. It is empty while a character is incomplete, unless these tokens are the `last`."""
        self._pending += tokens
        text = self._chat.decode(self._pending, after=self._shown)
        # A character may span several tokens, and its first bytes decode as the replacement character.
        if not text or (text.endswith("\ufffd") and not last):
            return ""
        self._shown, self._pending = self._pending, []
        return text
