"""Conversations to token ids and back, through the target's own tokenizer and chat template."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers import AutoTokenizer

from specdec.errors import SpecdecError, first_line
from specdec.prompts.rows import Message, Prompt
from specdec.prompts.sources import PromptSet
from specdec.target.info import TargetInfo, explaining_load_errors

log = logging.getLogger(__name__)


class Encoded(NamedTuple):
    ids: list[int]
    category: str | None


class Chat:
    """`options` go to the template, as `enable_thinking` does. A target without a template gets the plain text."""

    def __init__(self, info: TargetInfo, options: Mapping[str, Any] | None = None) -> None:
        revision = None if Path(info.name).is_dir() else info.revision
        with explaining_load_errors(info.name):
            self.tokenizer = AutoTokenizer.from_pretrained(
                info.name, revision=revision, config=info.whole_config, trust_remote_code=False
            )
        if not self.tokenizer.encode("a", add_special_tokens=False):
            raise SpecdecError(f"The target {info.name} has no tokenizer files. Save its tokenizer beside it.")
        self.options = dict(options or {})
        self.has_template = bool(self.tokenizer.chat_template)
        for option in self.options:
            if option not in str(self.tokenizer.chat_template or ""):
                log.warning("The chat template of %s never reads the option '%s'.", info.name, option)

    def render(self, messages: list[Message], tools: list[dict[str, Any]] | None = None) -> str:
        if not self.has_template:
            return "\n\n".join(message["content"] for message in messages)
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=True, tokenize=False, **self.options
            )
        except (TemplateError, TypeError) as error:
            raise SpecdecError(
                f"The target's chat template refuses the conversation: {first_line(error)}. "
                "Change its roles, or the chat options, to suit."
            ) from error

    def tokenize(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise SpecdecError("The prompt is not valid Unicode: it holds half a character. Retype it.") from error
        # A template writes its own BOS.
        return self.tokenizer.encode(text, add_special_tokens=not self.has_template, verbose=False)

    def encode(self, prompt: Prompt) -> list[int]:
        return self.tokenize(self.render(prompt.messages, prompt.tools))

    def encode_all(self, found: PromptSet, max_length: int, remedy: str) -> list[Encoded]:
        """Skip and count what is longer than `max_length` tokens, or cannot be rendered."""
        encoded, refusal = [], ""
        for prompt in found.prompts:
            try:
                ids = self.encode(prompt)
            except SpecdecError as error:
                found.skipped["refused by the chat template or tokenizer"] += 1
                refusal = str(error)
                continue
            if len(ids) > max_length:
                found.skipped[f"longer than {max_length} tokens"] += 1
            else:
                encoded.append(Encoded(ids, prompt.category))
        if not encoded:
            raise SpecdecError(
                f"{found.name} has no usable prompt; skipped: {found.skipped_text()}. {refusal or remedy}"
            )
        log.info("%s: %d prompts; skipped: %s.", found.name, len(encoded), found.skipped_text())
        return encoded

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text that `ids` add to the tokens `after`. Decoded alone, they could lose a leading space."""
        before, whole = (
            self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for tokens in ([*after], [*after, *ids])
        )
        return whole[len(before) :] if whole.startswith(before) else self.decode(ids)
