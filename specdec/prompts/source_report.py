"""Tell the user how a source of prompts was read, and what was skipped."""

import logging

from specdec.errors import SpecdecError
from specdec.prompts.sources import SELF, PromptSet, PromptStream, is_builtin
from specdec.support.terminal import format_count

log = logging.getLogger(__name__)

REJECTED = "refused by the chat template or tokenizer"
"""The reason under which prompts that cannot be encoded are counted."""


def log_first_prompt(prompts: PromptSet, text: str) -> None:
    """Log a source's format and its first rendered prompt, shortened, for the user to check."""
    if len(text) >= 400:
        text = f"{text[:200]} ... {text[-150:]}"
    formats = f", read as {'; '.join(prompts.formats)}" if isinstance(prompts, PromptStream) else ""
    log.log(_log_level(prompts), "%s%s, begins: %r", prompts.name, formats, text)


def _log_level(prompts: PromptSet) -> int:
    """Return the level for news of a source. It is a detail unless the prompts are the user's."""
    sources = prompts.sources if isinstance(prompts, PromptStream) else [prompts.name]
    is_ours = all(name == SELF or is_builtin(name) for name in sources)
    return logging.DEBUG if is_ours else logging.INFO


def report_counts(
    prompts: PromptSet, num_encoded: int, too_long: str, remedy: str, first_error: str
) -> None:
    """Log how many prompts were used and skipped, or raise `SpecdecError` if none was usable.

    `too_long` is the skip reason of long prompts, and `remedy` the advice for them. `first_error`
    is the first message from the template or tokenizer, if they rejected a prompt.
    """
    name = prompts.name
    num_usable = num_encoded + prompts.resumed
    if not num_usable:
        advice = prompts.remedy() or first_error or remedy
        raise SpecdecError(
            f"{name} has no usable prompt; skipped: {prompts.skipped_text()}. {advice}"
        )
    count_text = format_count(num_usable, "prompt")
    log.log(_log_level(prompts), "%s: %s; skipped: %s.", name, count_text, prompts.skipped_text())
    num_too_long = prompts.skipped[too_long]
    if num_too_long:
        log.warning(
            "%d of %d prompts in %s are %s, and were left out. %s",
            num_too_long,
            num_usable + num_too_long,
            name,
            too_long,
            remedy,
        )
    if first_error:
        count = prompts.skipped[REJECTED]
        log.warning("%s: %d left out as %s. The first: %s", name, count, REJECTED, first_error)
