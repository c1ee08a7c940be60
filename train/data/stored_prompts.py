"""Recognise a run's prompts when its sources are read again, without rendering them."""

import logging

from specdec.prompts.chat import Chat
from specdec.prompts.keys import conversation_key, request_key
from specdec.prompts.messages import UnusableRow
from specdec.prompts.rows import Prompt
from specdec.train.data.corpus import Corpus

log = logging.getLogger(__name__)


class OtherPrompts(Exception):
    """The sources are not those of the run."""


class StoredPrompts:
    """Follows the sources through the stored prompts, in order."""

    def __init__(self, corpus: Corpus, chat: Chat, with_answers: bool, filled: bool) -> None:
        """A run that `self` has `filled` out also holds prompts of no source, which have no request key."""
        index = corpus.index()
        index = {name: values[index["request"] != 0] for name, values in index.items()} if filled else index
        self._folder, self._chat, self._with_answers = corpus.folder, chat, with_answers
        self._requests, self._conversations = index["request"], index["conversation"]
        self._skipped_then = corpus.fields.get("skipped_rows", sum(corpus.fields["skipped"].values()))
        self._next = self._left_out = 0

    def is_next(self, prompt: Prompt) -> bool:
        if self._next == len(self._requests):
            return False
        if key := int(self._requests[self._next]):
            return key == request_key(self._chat.override_tools(prompt), self._with_answers)
        # A run without request keys knows each prompt by its first user turn.
        return int(self._conversations[self._next]) == conversation_key(prompt)

    def advance(self) -> None:
        self._next += 1

    def require_new(self, skipped: int) -> None:
        """A prompt that the run once skipped may be usable now. It stays out, so that the samples stay the same."""
        if skipped < self._skipped_then:
            self._left_out += 1
            raise UnusableRow("in the place of a row that this run skipped")
        self._require_all_found()

    def finish(self) -> None:
        self._require_all_found()
        if self._left_out:
            log.warning(
                "%d usable prompts stand where this run skipped rows when it began, so they stay out. "
                "A new run would train on them.",
                self._left_out,
            )

    def _require_all_found(self) -> None:
        if self._next < len(self._requests):
            raise OtherPrompts(
                f"{self._folder} was made with other settings: data.prompts no longer begins with the "
                f"{len(self._requests)} prompts that it holds; number {self._next + 1} differs. Restore them and "
                "data.limit, which may rise but not fall, or start a new run with another --output. There, "
                "data.samples can take over this run's answers."
            )
