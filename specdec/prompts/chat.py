"""Conversations to token ids and back, through the target's own tokenizer and chat template."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers import GenerationConfig

from specdec.errors import SpecdecError, first_line
from specdec.prompts.keys import conversation_key
from specdec.prompts.messages import REASONING, Message, Unusable
from specdec.prompts.rows import Prompt, raw_or_not
from specdec.prompts.sources import NO_ANSWER, PromptSet, PromptStream
from specdec.support.terminal import counted
from specdec.target.info import TargetInfo, load_tokenizer

log = logging.getLogger(__name__)

LONGEST_TOKEN = 256
"""In characters. Text that cannot fit even at this rate is skipped without being tokenized."""
RENDERING = {
    *("self", "conversation", "messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
}
"""Arguments of the rendering itself, which a row's template options must not reach."""
THINK, END_THINK = "<think>", "</think>"


class Encoded(NamedTuple):
    ids: list[int]
    category: str | None
    conversation: int
    """64 bits that all turns of one conversation share."""
    answer: list[int] | None
    """With `keep_answers`: as the target would have written it, the end-of-turn token included."""
    prompt: Prompt


class Chat:
    """`options` go to the template, as `enable_thinking` does. A target without a template gets the plain text."""

    def __init__(self, info: TargetInfo, options: Mapping[str, Any] | None = None) -> None:
        self._info, self.tokenizer = info, load_tokenizer(info)
        self.options = dict(options or {})
        self.has_template = bool(self.tokenizer.chat_template)
        # The first use turns off the tokenizer's own padding and truncation, which two threads cannot do at once.
        self.tokenizer.encode("")
        self._checked: set[str] = set()
        self._warn_of_unread(list(self.options))

    def _warn_of_unread(self, names: list[str]) -> None:
        for name in set(names) - self._checked:
            if name not in str(self.tokenizer.chat_template or ""):
                what = "the prompts' tools" if name == "tools" else f"the option '{name}'"
                log.warning("The chat template of %s never reads %s.", self._info.name, what)
        self._checked.update(names)

    def render(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None = None,
        options: Mapping[str, Any] | None = None,
        ask: bool = True,
    ) -> str:
        """A row's own `options` win over the shared ones, as a request's do over a server's."""
        own = {str(name): value for name, value in (options or {}).items() if name not in RENDERING}
        self._warn_of_unread([*own, *(["tools"] if tools else [])])
        if not self.has_template:
            return "\n\n".join(message["content"] for message in messages)
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=ask, tokenize=False, **self.options | own
            )
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise SpecdecError(
                f"The target's chat template refuses the conversation: {first_line(error)}. "
                "Change its roles, or the chat options, to suit."
            ) from error

    def text(self, prompt: Prompt) -> str:
        """What the target reads."""
        return self._split_raw(prompt)[0] if prompt.raw else self.render(prompt.messages, prompt.tools, prompt.options)

    def tokenize(self, text: str, raw: bool | None = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise SpecdecError("The prompt is not valid Unicode: it holds half a character. Retype it.") from error
        # A template writes its own BOS, and so may ready-made text.
        bos = self.tokenizer.bos_token
        bare = (raw or not self.has_template) and not (bos and text.startswith(bos))
        return self.tokenizer.encode(text, add_special_tokens=bare, verbose=False)

    def encode(self, prompt: Prompt) -> list[int]:
        return self.tokenize(self.text(prompt), prompt.raw)

    def encode_all(self, found: PromptSet, max_length: int, remedy: str) -> list[Encoded]:
        return list(self.stream(found, max_length, remedy))

    def stream(
        self, found: PromptSet, max_length: int, remedy: str, max_answer: int | None = None
    ) -> Iterator[Encoded]:
        """Skip and count what is longer than `max_length` tokens, or cannot be rendered. Kept answers are cut to
        `max_answer`. A `PromptStream`'s limit counts only the prompts that are left."""
        keep_answers = isinstance(found, PromptStream) and found.reading.keep_answers
        special = tuple(token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special)
        count = 0

        def convert(prompt: Prompt) -> Encoded:
            nonlocal remedy
            if prompt.raw is None and self._is_rendered(prompt.messages[-1]["content"], special):
                raise SpecdecError(f"holds the target's chat template already. {raw_or_not()}")
            try:
                text = self.text(prompt)
                if len(text) > max_length * LONGEST_TOKEN or len(ids := self.tokenize(text, prompt.raw)) > max_length:
                    raise Unusable(f"longer than {max_length} tokens")
                answer = self._answer_ids(prompt, text, ids) if keep_answers else None
            except SpecdecError as error:
                remedy = str(error)
                raise Unusable("refused by the chat template or tokenizer") from error
            if answer and max_answer and len(answer) > max_answer:
                found.cut[f"answer longer than {max_answer} tokens"] += 1
            return Encoded(ids, prompt.category, conversation_key(prompt), answer and answer[:max_answer], prompt)

        for count, encoded in enumerate(found.converted(convert), 1):
            if count == 1:
                shown = self.text(encoded.prompt)
                shown = shown if len(shown) < 400 else f"{shown[:200]} ... {shown[-150:]}"
                read_as = f", read as {'; '.join(found.formats)}" if isinstance(found, PromptStream) else ""
                log.info("%s%s, begins: %r", found.name, read_as, shown)
            yield encoded
        if not count:
            remedy = "Give rows that have answers, or do not keep them." if NO_ANSWER in found.skipped else remedy
            raise SpecdecError(f"{found.name} has no usable prompt; skipped: {found.skipped_text()}. {remedy}")
        log.info("%s: %s; skipped: %s.", found.name, counted(count, "prompt"), found.skipped_text())

    def _is_rendered(self, text: str, special: tuple[str, ...]) -> bool:
        return text.startswith(special) and bool(self._opening) and self._opening in text

    @cached_property
    def _opening(self) -> str:
        """What the template writes to open an assistant's turn."""
        with suppress(SpecdecError):
            asked, bare = (self.render([{"role": "user", "content": "?"}], ask=ask) for ask in (True, False))
            return asked.removeprefix(bare) if asked.startswith(bare) else ""
        return ""

    @cached_property
    def _stops(self) -> list[int]:
        """The tokens that end a turn, the tokenizer's own first."""
        ends = [self.tokenizer.eos_token_id, getattr(self._info.config, "eos_token_id", None)]
        with suppress(OSError):  # The file is optional.
            ends.append(
                GenerationConfig.from_pretrained(self._info.name, revision=self._info.hub_revision).eos_token_id
            )
        return [token for end in ends for token in (end if isinstance(end, list) else [end]) if token is not None]

    def _split_raw(self, prompt: Prompt) -> tuple[str, str]:
        """Ready-made text may hold its answer too, after the last opening of an assistant's turn."""
        text = prompt.messages[0]["content"]
        if self._opening and self._opening in text:
            before, opening, after = text.rpartition(self._opening)
            if any(stop in after for stop in self.tokenizer.convert_ids_to_tokens(self._stops)):
                return before + opening, after
        return text, ""

    def _answer_ids(self, prompt: Prompt, text: str, ids: list[int]) -> list[int]:
        if prompt.raw or not self.has_template:
            written = (prompt.raw and self._split_raw(prompt)[1]) or (prompt.answer or {}).get("content")
            if not written:
                raise Unusable(NO_ANSWER)
        else:
            written = self._answer_text(prompt, text)
        # Alone, the answer could gain a leading space; after the prompt, its start could merge with the prompt's end.
        whole = self.tokenize(text + written, prompt.raw)
        if whole[: len(ids)] != ids:
            whole = ids + self.tokenizer.encode(written, add_special_tokens=False, verbose=False)
        answer = whole[len(ids) :]
        end = next((index for index, token in enumerate(answer) if token in self._stops), None)
        return answer + self._stops[:1] if end is None else answer[: end + 1]

    def _answer_text(self, prompt: Prompt, text: str) -> str:
        """What follows `text` when the template renders the conversation with its answer."""
        assert prompt.answer is not None
        bare = {key: value for key, value in prompt.answer.items() if key not in REASONING}
        called = [str(call["function"].get("name")) for call in prompt.answer.get("tool_calls", ())]
        for answer in (prompt.answer, bare):
            whole = self.render([*prompt.messages, answer], prompt.tools, prompt.options, ask=False)
            # A template that knows no tools leaves the calls out.
            if whole.startswith(text) and all(name in whole[len(text) :] for name in called):
                return whole[len(text) :]
        # The template writes a finished turn otherwise than it opens one, as when it strips the thinking.
        content = prompt.answer["content"].strip()
        thought = next((prompt.answer[key] for key in REASONING if key in prompt.answer), None)
        visible = content.rpartition(END_THINK)[2].strip()
        if not called and visible and visible in whole:
            ending = whole.rpartition(visible)[2]
            if not text.rstrip().endswith(THINK):
                return visible + ending
            if END_THINK in content:
                return content.removeprefix(THINK).lstrip() + ending
            if thought:
                return f"{thought.strip()}\n{END_THINK}\n\n{content}{ending}"
        raise Unusable("an answer that the target could not have written under this template")

    def followed(self, earlier: Encoded, answer: Sequence[int]) -> Encoded:
        """The next of a prompt's `follow_ups`, asked after the target has given `answer`."""
        prompt = earlier.prompt
        turns = [
            {"role": "assistant", "content": self.decode(answer)},
            {"role": "user", "content": prompt.follow_ups[0]},
        ]
        prompt = replace(prompt, messages=prompt.messages + turns, follow_ups=prompt.follow_ups[1:], raw=False)
        return earlier._replace(ids=self.encode(prompt), prompt=prompt)

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text that `ids` add to the tokens `after`. Decoded alone, they could lose a leading space."""
        before, whole = (
            self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for tokens in ([*after], [*after, *ids])
        )
        return whole[len(before) :] if whole.startswith(before) else self.decode(ids)
