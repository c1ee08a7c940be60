"""Conversations to token ids and back, through the target's own tokenizer and chat template."""

import copy
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

from specdec.errors import SpecdecError
from specdec.prompts.image_tokens import image_prompt
from specdec.prompts.keys import conversation_key
from specdec.prompts.messages import REASONING, Message, UnusableRow, read_tools
from specdec.prompts.rows import LAST_TURN_ONLY, Prompt, raw_or_not
from specdec.prompts.screening import NO_ANSWER
from specdec.prompts.served import OptionResolver
from specdec.prompts.sources import PromptSet, PromptStream
from specdec.prompts.template import Template
from specdec.support.detokenizer import decode
from specdec.support.terminal import counted
from specdec.target.image_processor import ImageProcessor
from specdec.target.info import TargetInfo
from specdec.target.serving_files import load_chat_files, stop_tokens

log = logging.getLogger(__name__)

PIECE_CHARACTERS, CUT_TOKENS = 2**16, 64
"""A long text's tokens are first counted in pieces of this size. Each cut may add up to so many."""
REFUSED = "refused by the chat template or tokenizer"
THINK, END_THINK = "<think>", "</think>"


class TooLong(SpecdecError):
    def __init__(self, most_tokens: int) -> None:
        super().__init__(f"The prompt is far longer than the {most_tokens} tokens that fit. Shorten it.")


class EncodedPrompt(NamedTuple):
    ids: list[int]
    category: str | None
    conversation: int
    """64 bits that all turns of one conversation share."""
    answer: list[int] | None
    """With `keep_answers`: as the target would have written it, the end-of-turn token included."""
    prompt: Prompt
    options: dict[str, Any]
    """What its row and the target's generation config add to the settings."""


class Chat:
    """`options` go to the template, as `enable_thinking` does. A target without a template gets the plain text."""

    def __init__(self, info: TargetInfo, options: Mapping[str, Any] | None = None) -> None:
        self._tools: list[dict[str, Any]] | None = None
        self._info, self.files = info, load_chat_files(info)
        self.tokenizer = self.files.tokenizer
        self.options = dict(options or {})
        self.has_template = bool(self.tokenizer.chat_template)
        self._template = Template(info, self.files, self.options)
        self._image_processor = ImageProcessor(info)

    def with_tools(self, tools: Any) -> "Chat":
        """A chat in which these, unless they are None, take the place of the tools of every prompt of a source."""
        other = copy.copy(self)
        try:
            other._tools = (
                None if tools is None else read_tools(list(tools) if isinstance(tools, tuple) else tools) or []
            )
        except UnusableRow as reason:
            raise SpecdecError(f"The {reason}. Give them as OpenAI's chat API takes them.") from reason
        return other

    def as_asked(self, prompt: Prompt) -> Prompt:
        """Give a prompt the tools that take the place of its own, if there are any."""
        return prompt if self._tools is None else replace(prompt, tools=self._tools or None)

    def render(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None = None,
        options: Mapping[str, Any] | None = None,
        ask: bool = True,
    ) -> str:
        """The conversation's text. With `ask`, it ends with the opening of the assistant's turn."""
        request = {"add_generation_prompt": ask}
        return self._template.render(Prompt(messages, tools=tools, options=dict(options or {}), request=request))

    def text(self, prompt: Prompt) -> str:
        """What the target reads."""
        return self._split_raw(prompt)[0] if prompt.raw else self._template.render(prompt)

    def tokenize(self, text: str, raw: bool | None = False, special: bool | None = None) -> list[int]:
        """`special` says whether the tokenizer adds its own tokens, such as BOS. None leaves that to the text."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise SpecdecError("The prompt is not valid Unicode: it holds half a character. Retype it.") from error
        if special is None:
            # A template writes its own BOS, and so may ready-made text.
            bos = self.tokenizer.bos_token
            special = (raw or not self.has_template) and not (bos and text.startswith(bos))
        return self.tokenizer.encode(text, add_special_tokens=bool(special), verbose=False)

    def require_short(self, text: str, most_tokens: int) -> str:
        """Return the text, unless it has far more than `most_tokens`. The cost follows that limit, and not the text."""
        if len(self._enough_of(text, most_tokens)) < len(text):
            raise TooLong(most_tokens)
        return text

    def _enough_of(self, text: str, tokens: int, from_end: bool = False) -> str:
        """Return a part of the text, at its start or its end, that has more than so many tokens, or else all of it."""
        if len(text) <= tokens:
            return text
        counted_tokens = 0
        for taken in range(PIECE_CHARACTERS, len(text), PIECE_CHARACTERS):
            start = len(text) - taken if from_end else taken - PIECE_CHARACTERS
            counted_tokens += len(self.tokenize(text[start : start + PIECE_CHARACTERS], special=False)) - CUT_TOKENS
            if counted_tokens > tokens:
                return text[-taken:] if from_end else text[:taken]
        return text

    def encode(self, prompt: Prompt) -> list[int]:
        """Return a prompt's token ids. One that is far longer than the target's context is refused."""
        ids = self._ids(prompt, self.text(prompt), self._info.context)
        self._dropped(prompt)
        return ids

    def _ids(self, prompt: Prompt, text: str, most_tokens: int) -> list[int]:
        request = prompt.request
        tokenize = partial(self.tokenize, raw=prompt.raw, special=request.get("add_special_tokens"))
        if prompt.images:
            text = self.require_short(text, most_tokens)
            return image_prompt(prompt, text, self._image_processor, self.options, tokenize)
        kept = request.get("truncate_prompt_tokens")
        kept = self._info.context - 1 if kept is not None and kept < 0 else kept
        if kept is None or kept > self._info.context:
            text = self.require_short(text, most_tokens)
        if kept is None:
            ids = tokenize(text)
        elif request.get("truncation_side") == "right":
            ids = tokenize(self._enough_of(text, kept))[:kept]
        else:
            ids = tokenize(self._enough_of(text, kept, from_end=True))
            ids = ids[max(0, len(ids) - kept) :]
        if not ids:
            raise SpecdecError("The prompt has no tokens left after its template and its truncation. Mend the request.")
        return ids

    def _dropped(self, prompt: Prompt) -> list[str]:
        return [] if prompt.raw else self._template.dropped(prompt)

    def encode_all(
        self, found: PromptSet, max_length: int, remedy: str, serving: OptionResolver | None = None
    ) -> list[EncodedPrompt]:
        return list(self.stream(found, max_length, remedy, serving=serving))

    def stream(
        self,
        found: PromptSet,
        max_length: int,
        remedy: str,
        max_answer: int | None = None,
        serving: OptionResolver | None = None,
    ) -> Iterator[EncodedPrompt]:
        """Skip and count what is longer than `max_length` tokens, or cannot be rendered. Kept answers are cut to
        `max_answer`. A `PromptStream`'s limit counts only the prompts that are left."""
        keep_answers = isinstance(found, PromptStream) and found.reading.keep_answers
        if isinstance(found, PromptStream):
            found.takes_images = self._info.sees_images
        count, too_long, refusal = 0, f"longer than {max_length} tokens", ""

        def convert(prompt: Prompt) -> EncodedPrompt:
            nonlocal refusal
            prompt = self.as_asked(prompt)
            if prompt.raw is None and self._is_rendered(prompt.messages[-1]["content"]):
                raise SpecdecError(f"holds the target's chat template already. {raw_or_not()}")
            try:
                text = self.text(prompt)
                if len(ids := self._ids(prompt, text, max_length)) > max_length:
                    raise UnusableRow(too_long)
                answer = self._answer_ids(prompt, text, ids) if keep_answers else None
            except TooLong as error:
                raise UnusableRow(too_long) from error
            except SpecdecError as error:
                refusal = refusal or str(error)
                raise UnusableRow(REFUSED) from error
            options = serving.options(prompt.served, prompt.is_request) if serving else {}
            found.cut.update(f"the template left out {kind}" for kind in self._dropped(prompt))
            if answer and max_answer and len(answer) > max_answer:
                found.cut[f"answer longer than {max_answer} tokens"] += 1
            answer = answer and answer[:max_answer]
            return EncodedPrompt(ids, prompt.category, conversation_key(prompt), answer, prompt, options)

        for count, encoded in enumerate(found.converted(convert, self._info.is_named), 1):
            if count == 1:
                shown = self.text(encoded.prompt)
                shown = shown if len(shown) < 400 else f"{shown[:200]} ... {shown[-150:]}"
                read_as = f", read as {'; '.join(found.formats)}" if isinstance(found, PromptStream) else ""
                log.info("%s%s, begins: %r", found.name, read_as, shown)
            yield encoded
        if serving:
            serving.warn_of_rows(found.name)
        if not (count := count + found.resumed):
            remedy = found.remedy() or refusal or remedy
            raise SpecdecError(f"{found.name} has no usable prompt; skipped: {found.skipped_text()}. {remedy}")
        log.info("%s: %s; skipped: %s.", found.name, counted(count, "prompt"), found.skipped_text())
        if skipped := found.skipped[too_long]:
            log.warning(
                "%d of %d prompts in %s are %s, and were left out. %s",
                *(skipped, count + skipped, found.name, too_long, remedy),
            )
        if refusal:
            log.warning("%s: %d left out as %s. The first: %s", found.name, found.skipped[REFUSED], REFUSED, refusal)

    def _is_rendered(self, text: str) -> bool:
        return text.startswith(self.special_texts) and bool(self._opening) and self._opening in text

    @cached_property
    def _opening(self) -> str:
        """What the template writes to open an assistant's turn."""
        with suppress(SpecdecError):
            asked, bare = (self.render([{"role": "user", "content": "?"}], ask=ask) for ask in (True, False))
            return asked.removeprefix(bare) if asked.startswith(bare) else ""
        return ""

    @cached_property
    def stops(self) -> list[int]:
        return list(stop_tokens(self._info, self.tokenizer))

    def _split_raw(self, prompt: Prompt) -> tuple[str, str]:
        """Ready-made text may hold its answer too, after the last opening of an assistant's turn."""
        text = prompt.messages[0]["content"]
        if self._opening and self._opening in text:
            before, opening, after = text.rpartition(self._opening)
            if any(stop in after for stop in self.tokenizer.convert_ids_to_tokens(self.stops)):
                return before + opening, after
        return text, ""

    def _answer_ids(self, prompt: Prompt, text: str, ids: list[int]) -> list[int]:
        if logged := prompt.origin.token_ids:
            if max(logged) >= self._info.vocab_size:
                raise UnusableRow("an answer with tokens outside the target's vocabulary")
            return logged
        if prompt.raw or not self.has_template or prompt.request.get("continue_final_message"):
            written = (prompt.raw and self._split_raw(prompt)[1]) or (prompt.answer or {}).get("content")
            if not written:
                raise UnusableRow(NO_ANSWER)
        else:
            written = self._answer_text(prompt, text)
        # Alone, the answer could gain a leading space; after the prompt, its start could merge with the prompt's end.
        whole = self.tokenize(text + written, prompt.raw)
        if whole[: len(ids)] != ids:
            whole = ids + self.tokenizer.encode(written, add_special_tokens=False, verbose=False)
        answer = whole[len(ids) :]
        end = next((index for index, token in enumerate(answer) if token in self.stops), None)
        return answer + self.stops[:1] if end is None else answer[: end + 1]

    def _answer_text(self, prompt: Prompt, text: str) -> str:
        """What follows `text` when the template renders the conversation with its answer."""
        assert prompt.answer is not None
        bare = {key: value for key, value in prompt.answer.items() if key not in REASONING}
        called = [str(call["function"].get("name")) for call in prompt.answer.get("tool_calls", ())]
        for answer in (prompt.answer, bare):
            whole = self._template.render(prompt, answer)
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
        raise UnusableRow("an answer that the target could not have written under this template")

    def followed(self, earlier: EncodedPrompt, answer: Sequence[int]) -> EncodedPrompt:
        """The next of a prompt's `follow_ups`, asked after the target has given `answer`."""
        prompt = earlier.prompt
        turns = [
            {"role": "assistant", "content": self.final_text(answer)},
            {"role": "user", "content": prompt.follow_ups[0]},
        ]
        request = {key: value for key, value in prompt.request.items() if key not in LAST_TURN_ONLY}
        later = prompt.follow_ups[1:]
        prompt = replace(prompt, messages=prompt.messages + turns, follow_ups=later, raw=False, request=request)
        return earlier._replace(ids=self.encode(prompt), prompt=prompt)

    def final_text(self, answer: Sequence[int]) -> str:
        """What a client would send back as the assistant's turn: the answer without the reasoning before it."""
        special = self._special_ids
        if not answer or answer[0] not in special:
            text = self.decode(answer)
            return text.rpartition(END_THINK)[2].lstrip() if END_THINK in text else text
        # The answer is in channels, and the last one is for the user, unless the answer was cut before that began.
        if self._final_channel and self._final_channel not in self.tokenizer.decode(answer):
            return ""
        pieces = [self.decode(list(run)) for is_special, run in groupby(answer, special.__contains__) if not is_special]
        return next((piece for piece in reversed(pieces) if piece.strip()), "")

    @cached_property
    def special_texts(self) -> tuple[str, ...]:
        return tuple(token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special)

    @cached_property
    def _special_ids(self) -> set[int]:
        return {index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}

    @cached_property
    def _final_channel(self) -> str:
        """What the template writes between the opening of an assistant's turn and its text."""
        question, mark = {"role": "user", "content": "?"}, "SPECDEC-ANSWER"
        with suppress(SpecdecError):
            asked = self.render([question])
            before = self.render([question, {"role": "assistant", "content": mark}, question]).partition(mark)[0]
            return before.removeprefix(asked).strip() if before.startswith(asked) else ""
        return ""

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text that `ids` add to the tokens `after`."""
        return decode(self.tokenizer, ids, after)
