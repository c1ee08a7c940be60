"""Keep out prompts that only stand in for missing text, and answers that the target did not write and finish."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable

from specdec.prompts.images import MISSING, OUTSIDE, REMOTE
from specdec.prompts.logged_answers import FAILED, UNFINISHED
from specdec.prompts.messages import UnusableRow
from specdec.prompts.reading import Reading, option
from specdec.prompts.rows import CompletionOrigin, Prompt

log = logging.getLogger(__name__)

NameTest = Callable[[str], bool]
NO_ANSWER, PLACEHOLDER, OTHER_MODEL = "no answer to keep", "a placeholder", "answered by"
PLACEHOLDERS = re.compile(
    r"\s*(full benchmark data should be fetched from the source.*"
    r"|[\[<(*]+ ?((content|message|text|prompt) )?(deleted|removed|redacted|omitted|placeholder|withheld)"
    r"( by [\w ]+)? ?[\]>)*]+|redacted(-by-\w+)?|placeholder)\.?\s*",
    re.IGNORECASE | re.DOTALL,
)
MODEL_NAME = re.compile(r"\d|/")
"""Published models have a version, a size or an owner in their names, which an alias such as `default` lacks."""
WATCHED_TEXTS, MOST_AUTHORS = 32, 8


class Screen:
    def __init__(self, source: str, reading: Reading, is_target: NameTest | None) -> None:
        self._source, self._reading, self._is_target = source, reading, is_target
        self._others: set[str] = set()
        self._unconfirmed: set[str] = set()
        self._texts: dict[str, int] = {}
        self._count = 0

    def check(self, prompt: Prompt) -> None:
        """Raises `UnusableRow` for a prompt to skip."""
        last = prompt.messages[-1]
        if last["role"] == "user" and not prompt.images:
            if len(last["content"]) < 200 and PLACEHOLDERS.fullmatch(last["content"]):
                raise UnusableRow(PLACEHOLDER)
            if len(prompt.messages) == 1:
                self._watch(last["content"])
        if self._reading.keep_answers:
            if prompt.origin.fault:
                raise UnusableRow(prompt.origin.fault)
            answer = prompt.answer
            written = answer and (answer["content"].strip() or "tool_calls" in answer)
            if not (prompt.raw or written or prompt.origin.token_ids):
                raise UnusableRow(NO_ANSWER)
            self._require_author(prompt.origin)

    def _watch(self, text: str) -> None:
        """Count the commonest texts in fixed memory, by the method of Misra and Gries. A count is never too high."""
        self._count += 1
        self._texts[text] = self._texts.get(text, 0) + 1
        if len(self._texts) > WATCHED_TEXTS:
            self._texts = {each: count - 1 for each, count in self._texts.items() if count > 1}

    def _require_author(self, origin: CompletionOrigin) -> None:
        name, alias = origin.answered_by or origin.asked_of, self._reading.server_model
        if not name or (alias and alias in (origin.answered_by, origin.asked_of)):
            return
        if self._is_target and self._is_target(name):
            return
        if alias or (self._is_target and (origin.answered_by or MODEL_NAME.search(name))):
            if len(self._others) < MOST_AUTHORS:
                self._others.add(name)
            raise UnusableRow(f"{OTHER_MODEL} {name[:80] if name in self._others else 'yet other models'}")
        if len(self._unconfirmed) < MOST_AUTHORS:
            self._unconfirmed.add(name[:80])

    def finish(self) -> None:
        if self._unconfirmed:
            log.warning(
                "%s: answers of %s are kept, and nothing shows that the target wrote them. Name the target's with "
                "--server-model (in a recipe, data.server_model).",
                *(self._source, ", ".join(sorted(self._unconfirmed))),
            )
        for text, count in Counter(self._texts).most_common(1):
            if count >= max(3, self._count / 10):
                log.warning(
                    "%s: at least %d of %d prompts are the same text, %r. If that is a placeholder, fetch the real "
                    "ones or remove those rows.",
                    *(self._source, count, self._count, text[:80]),
                )


def remedy_for(reasons: Iterable[str]) -> str | None:
    reasons = list(reasons)
    if any(reason.startswith(OTHER_MODEL) for reason in reasons):
        return (
            "If that is the target under another name, give it as --server-model (in a recipe, data.server_model); "
            "otherwise leave out --keep-answers (data.keep_answers)."
        )
    if REMOTE in reasons:
        return f"To fetch those, use {option('remote_images', True)}."
    if {OUTSIDE, MISSING} & set(reasons):
        return f"Name the folder that has them, with {option('image_folder', 'FOLDER')}."
    if {NO_ANSWER, FAILED, UNFINISHED} & set(reasons):
        return "Give rows that have finished answers, or leave out --keep-answers (data.keep_answers)."
    return "Fetch the real prompts, as that data set's card says." if PLACEHOLDER in reasons else None
