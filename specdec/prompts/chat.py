"""Convert conversations to token ids and back, with the target's tokenizer and chat template."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

from specdec.errors import SpecdecError
from specdec.prompts.completion_text import render_completion
from specdec.prompts.image_tokens import tokenize_with_images
from specdec.prompts.keys import conversation_key
from specdec.prompts.messages import Message, UnusableRow, read_tools
from specdec.prompts.rows import RAW_HINT, Prompt, without_last_turn_fields
from specdec.prompts.screening import NO_COMPLETION
from specdec.prompts.served import OptionResolver
from specdec.prompts.source_report import REJECTED, log_first_prompt, report_counts
from specdec.prompts.sources import PromptSet, PromptStream
from specdec.prompts.template import Template
from specdec.prompts.thinking_modes import ModeChoice, names_switch, states_mode
from specdec.support.detokenizer import decode
from specdec.target.image_processor import ImageProcessor
from specdec.target.info import TargetInfo
from specdec.target.output_format import THINK_TAGS, read_output_format
from specdec.target.serving_files import load_chat_files, stop_tokens

CHUNK_CHARACTERS = 2**16
"""A long text's tokens are first counted in chunks of this size."""
BOUNDARY_TOKENS = 64
"""The most tokens that cutting a text into chunks is assumed to add at each cut."""


class TooLong(SpecdecError):
    """A prompt is so far over the token limit that it was not tokenized in full."""

    def __init__(self, max_tokens: int) -> None:
        super().__init__(
            f"The prompt is far longer than the {max_tokens} tokens that fit. Shorten it."
        )


class EncodedPrompt(NamedTuple):
    """A prompt's token ids, with what training and evaluation need to know about it."""

    ids: list[int]
    category: str | None
    conversation: int
    """A 64-bit key that all turns of one conversation share."""
    answer: list[int] | None
    """With `keep_answers`, the completion as the target would emit it, with its stop token."""
    prompt: Prompt
    options: dict[str, Any]
    """The sampling options that its row and the target's generation config add."""


class Chat:
    """The target's tokenizer and chat template, which turn prompts into token ids as vLLM would.

    `options` are default chat template kwargs, such as `enable_thinking`. A target without a
    template gets the messages' plain text.
    """

    def __init__(self, info: TargetInfo, options: Mapping[str, Any] | None = None) -> None:
        self._info = info
        self._tools_override: list[dict[str, Any]] | None = None
        self._choose_mode: ModeChoice | None = None
        self.files = load_chat_files(info)
        self.tokenizer = self.files.tokenizer
        self.options = dict(options or {})
        self.has_template = bool(self.tokenizer.chat_template)
        self.output_format = read_output_format(
            self.tokenizer.chat_template, info.whole_family.tool_parser
        )
        """How the target marks its thinking, and how it writes tool calls."""
        template_options = self.output_format.template_options(self.options)
        self._template = Template(info, self.files, template_options)
        self._image_processor = ImageProcessor(info)

    def with_tools(self, tools: Any) -> "Chat":
        """Return a copy that gives `tools` to every streamed prompt, in place of the prompt's own.

        With None, prompts keep their own tools. An empty list removes them.
        """
        chat = copy.copy(self)
        chat._tools_override = None
        if tools is not None:
            try:
                tools = list(tools) if isinstance(tools, tuple) else tools
                chat._tools_override = read_tools(tools) or []
            except UnusableRow as reason:
                raise SpecdecError(
                    f"The {reason}. Give them as OpenAI's chat API takes them."
                ) from reason
        return chat

    def with_options(self, options: Mapping[str, Any]) -> "Chat":
        """Return a copy whose default chat template kwargs are `options`."""
        chat = copy.copy(self)
        chat.options = dict(options)
        template_options = self.output_format.template_options(options)
        chat._template = Template(self._info, self.files, template_options)
        return chat

    @property
    def open_switch(self) -> str | None:
        """The template's switch for thinking, or None if it has none or `options` set it."""
        thinking = self.output_format.thinking
        return thinking.switch if thinking and not names_switch(self.options) else None

    def with_modes(self, choose_mode: ModeChoice) -> "Chat":
        """Return a copy that sets the `open_switch` of each streamed prompt that states no mode."""
        chat = copy.copy(self)
        chat._choose_mode = choose_mode
        return chat

    def with_overrides(self, prompt: Prompt) -> Prompt:
        """Return the prompt with any tools from `with_tools`, and any mode from `with_modes`."""
        if self._tools_override is not None:
            prompt = replace(prompt, tools=self._tools_override or None)
        if self._choose_mode and self.open_switch and not states_mode(prompt):
            mode = {self.open_switch: self._choose_mode(prompt)}
            prompt = replace(prompt, options=prompt.options | mode)
        return prompt

    def render(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None = None,
        options: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        """Apply the chat template to `messages`, with `options` as its kwargs. Return the text."""
        request = {"add_generation_prompt": add_generation_prompt}
        prompt = Prompt(messages, tools=tools, options=dict(options or {}), request=request)
        return self._template.render(prompt)

    def text(self, prompt: Prompt) -> str:
        """Return a prompt's text for the target: rendered, or if raw without its completion."""
        return self._split_raw(prompt)[0] if prompt.raw else self._template.render(prompt)

    def tokenize(
        self, text: str, raw: bool | None = False, special: bool | None = None
    ) -> list[int]:
        """Tokenize text. `special` is the tokenizer's `add_special_tokens`.

        If it is None, special tokens such as BOS are added only to text that is `raw` or for a
        target without a chat template, and only if the text does not start with BOS already.
        """
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise SpecdecError(
                "The prompt is not valid Unicode: it holds half a character. Retype it."
            ) from error
        if special is None:
            bos = self.tokenizer.bos_token
            special = (raw or not self.has_template) and not (bos and text.startswith(bos))
        return self.tokenizer.encode(text, add_special_tokens=bool(special), verbose=False)

    def template_tokens(self) -> int:
        """Return about how many tokens the chat template and any tools add to a user's message."""
        return len(self.tokenize(self.render([{"role": "user", "content": "?"}])))

    def require_short(self, text: str, max_tokens: int) -> str:
        """Return `text`, or raise `TooLong` if it has far more than `max_tokens` tokens.

        The cost grows with that limit, and not with the text's length.
        """
        if len(self._trim_text(text, max_tokens)) < len(text):
            raise TooLong(max_tokens)
        return text

    def _trim_text(self, text: str, min_tokens: int, from_end: bool = False) -> str:
        """Return a prefix of `text` with more than `min_tokens` tokens, or else the whole text.

        With `from_end` it is a suffix. This avoids tokenizing all of a huge text.
        """
        if len(text) <= min_tokens:
            return text
        num_tokens = 0
        for length in range(CHUNK_CHARACTERS, len(text), CHUNK_CHARACTERS):
            start = len(text) - length if from_end else length - CHUNK_CHARACTERS
            chunk = text[start : start + CHUNK_CHARACTERS]
            num_tokens += len(self.tokenize(chunk, special=False)) - BOUNDARY_TOKENS
            if num_tokens > min_tokens:
                return text[-length:] if from_end else text[:length]
        return text

    def encode(self, prompt: Prompt) -> list[int]:
        """Render and tokenize a prompt. Raise `TooLong` if it far exceeds the max model length."""
        ids = self._tokenize_prompt(prompt, self.text(prompt), self._info.max_model_len)
        self._check_omissions(prompt)
        return ids

    def _tokenize_prompt(self, prompt: Prompt, text: str, max_tokens: int) -> list[int]:
        """Tokenize a prompt's rendered `text`, with its images and its request's truncation.

        Raises `TooLong` for text that is far over `max_tokens` and is not truncated to fit.
        """
        request = prompt.request
        tokenize = partial(self.tokenize, raw=prompt.raw, special=request.get("add_special_tokens"))
        if prompt.images:
            self.require_short(text, max_tokens)
            return tokenize_with_images(prompt, text, self._image_processor, self.options, tokenize)

        truncate_to = request.get("truncate_prompt_tokens")
        if truncate_to is not None and truncate_to < 0:
            truncate_to = self._info.max_model_len - 1
        if truncate_to is None or truncate_to > self._info.max_model_len:
            self.require_short(text, max_tokens)
        if truncate_to is None:
            ids = tokenize(text)
        elif request.get("truncation_side") == "right":
            ids = tokenize(self._trim_text(text, truncate_to))[:truncate_to]
        else:
            ids = tokenize(self._trim_text(text, truncate_to, from_end=True))
            ids = ids[max(0, len(ids) - truncate_to) :]
        if not ids:
            raise SpecdecError(
                "The prompt has no tokens left after its template and its truncation. Fix the "
                "request."
            )
        return ids

    def _check_omissions(self, prompt: Prompt) -> list[str]:
        """Return the kinds of message that the template omits from a prompt, warning of each."""
        return [] if prompt.raw else self._template.dropped(prompt)

    def encode_all(
        self,
        prompts: PromptSet,
        max_length: int,
        remedy: str,
        serving: OptionResolver | None = None,
    ) -> list[EncodedPrompt]:
        """Encode all prompts that render and fit in `max_length` tokens, as `stream` does."""
        return list(self.stream(prompts, max_length, remedy, serving=serving))

    def stream(
        self,
        prompts: PromptSet,
        max_length: int,
        remedy: str,
        max_answer: int | None = None,
        serving: OptionResolver | None = None,
    ) -> Iterator[EncodedPrompt]:
        """Encode prompts lazily, skipping and counting those that cannot be rendered or are long.

        A prompt may have `max_length` tokens, and `remedy` is the advice shown for longer ones.
        Kept completions are truncated to `max_answer` tokens. `serving` resolves each prompt's
        sampling options. A `PromptStream`'s limit counts only the prompts that are not skipped.
        Raises `SpecdecError` if no prompt is usable.
        """
        keep_completions = False
        if isinstance(prompts, PromptStream):
            keep_completions = prompts.reading.keep_answers
            prompts.takes_images = self._info.supports_images
        too_long = f"longer than {max_length} tokens"
        first_error = ""

        def encode_prompt(prompt: Prompt) -> EncodedPrompt:
            """Encode one prompt and any kept completion, or raise `UnusableRow` to skip it."""
            nonlocal first_error
            prompt = self.with_overrides(prompt)
            if prompt.raw is None and self._is_rendered(prompt.messages[-1]["content"]):
                raise SpecdecError(f"holds the target's chat template already. {RAW_HINT}")
            try:
                text = self.text(prompt)
                ids = self._tokenize_prompt(prompt, text, max_length)
                if len(ids) > max_length:
                    raise UnusableRow(too_long)
                completion = self._completion_ids(prompt, text, ids) if keep_completions else None
            except TooLong as error:
                raise UnusableRow(too_long) from error
            except SpecdecError as error:
                first_error = first_error or str(error)
                raise UnusableRow(REJECTED) from error
            options = serving.options(prompt.served, prompt.is_request) if serving else {}
            for kind in self._check_omissions(prompt):
                prompts.cut[f"the template left out {kind}"] += 1
            if completion and max_answer and len(completion) > max_answer:
                prompts.cut[f"completion longer than {max_answer} tokens"] += 1
            completion = completion and completion[:max_answer]
            conversation = conversation_key(prompt)
            return EncodedPrompt(ids, prompt.category, conversation, completion, prompt, options)

        num_encoded = 0
        for encoded in prompts.converted(encode_prompt, self._info.matches_served_name):
            if not num_encoded:
                log_first_prompt(prompts, self.text(encoded.prompt))
            num_encoded += 1
            yield encoded
        if serving:
            serving.warn_about_rows(prompts.name)
        report_counts(prompts, num_encoded, too_long, remedy, first_error)

    def _is_rendered(self, text: str) -> bool:
        """Return whether text starts with a special token and holds the generation prompt."""
        if not text.startswith(self.special_texts):
            return False
        return bool(self._generation_prompt) and self._generation_prompt in text

    @cached_property
    def _generation_prompt(self) -> str:
        """The text with which the template opens an assistant turn, or "" if that is unknown."""
        messages = [{"role": "user", "content": "?"}]
        with suppress(SpecdecError):
            with_prompt = self.render(messages)
            without_prompt = self.render(messages, add_generation_prompt=False)
            if with_prompt.startswith(without_prompt):
                return with_prompt.removeprefix(without_prompt)
        return ""

    @cached_property
    def stops(self) -> list[int]:
        """The ids of the tokens that end the target's turn."""
        return list(stop_tokens(self._info, self.tokenizer))

    def _split_raw(self, prompt: Prompt) -> tuple[str, str]:
        """Split a raw prompt's text into the prompt and its completion, which may be empty.

        The completion is what follows the last generation prompt, if that holds a stop token.
        """
        text = prompt.messages[0]["content"]
        if self._generation_prompt and self._generation_prompt in text:
            before, generation_prompt, after = text.rpartition(self._generation_prompt)
            if any(stop in after for stop in self.tokenizer.convert_ids_to_tokens(self.stops)):
                return before + generation_prompt, after
        return text, ""

    def _completion_ids(self, prompt: Prompt, prompt_text: str, prompt_ids: list[int]) -> list[int]:
        """Return the token ids of a prompt's logged completion, or raise `UnusableRow`.

        Logged ids are used as they are. Text is tokenized to end with exactly one stop token.
        """
        logged_ids = prompt.origin.token_ids
        if logged_ids:
            if max(logged_ids) >= self._info.vocab_size:
                raise UnusableRow("a completion with tokens outside the target's vocabulary")
            return logged_ids
        if prompt.raw or not self.has_template or prompt.request.get("continue_final_message"):
            embedded = self._split_raw(prompt)[1] if prompt.raw else ""
            completion = embedded or (prompt.answer or {}).get("content")
            if not completion:
                raise UnusableRow(NO_COMPLETION)
        else:
            thinking = self.output_format.thinking or THINK_TAGS
            completion = render_completion(self._template, prompt, prompt_text, thinking)

        # Tokenized alone, the completion could gain a leading space. Tokenized after the prompt,
        # its start could merge with the prompt's end.
        full_ids = self.tokenize(prompt_text + completion, prompt.raw)
        if full_ids[: len(prompt_ids)] == prompt_ids:
            ids = full_ids[len(prompt_ids) :]
        else:
            ids = self.tokenizer.encode(completion, add_special_tokens=False, verbose=False)
        end = next((index for index, token in enumerate(ids) if token in self.stops), None)
        return ids + self.stops[:1] if end is None else ids[: end + 1]

    def encode_follow_up(self, previous: EncodedPrompt, completion: Sequence[int]) -> EncodedPrompt:
        """Encode a multi-turn prompt's next turn: `previous`, its `completion`, and a follow-up."""
        prompt = previous.prompt
        new_turns = [
            {"role": "assistant", "content": self.final_text(completion)},
            {"role": "user", "content": prompt.follow_ups[0]},
        ]
        prompt = replace(
            prompt,
            messages=prompt.messages + new_turns,
            follow_ups=prompt.follow_ups[1:],
            raw=False,
            request=without_last_turn_fields(prompt.request),
        )
        return previous._replace(ids=self.encode(prompt), prompt=prompt)

    def final_text(self, completion: Sequence[int]) -> str:
        """Decode a completion without its reasoning, as a client would send it back as history."""
        special_ids = self.special_tokens
        if not completion or completion[0] not in special_ids:
            text = self.decode(completion)
            end = (self.output_format.thinking or THINK_TAGS).end
            return text.rpartition(end)[2].lstrip() if end in text else text
        # The completion is in channels, as gpt-oss writes them. The last one is for the user,
        # unless the completion was truncated before that began.
        header = self._final_channel_header
        if header and header not in self.tokenizer.decode(completion):
            return ""
        runs = groupby(completion, special_ids.__contains__)
        texts = [self.decode(list(tokens)) for is_special, tokens in runs if not is_special]
        return next((text for text in reversed(texts) if text.strip()), "")

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """The text of each of the tokenizer's special tokens, by its id."""
        added_tokens = self.tokenizer.added_tokens_decoder.items()
        return {token_id: token.content for token_id, token in added_tokens if token.special}

    @cached_property
    def special_texts(self) -> tuple[str, ...]:
        """The texts of `special_tokens`."""
        return tuple(self.special_tokens.values())

    @cached_property
    def _final_channel_header(self) -> str:
        """What the template writes between the generation prompt and an assistant's text."""
        question = {"role": "user", "content": "?"}
        marker = "SPECDEC-ANSWER"
        with suppress(SpecdecError):
            prompt_text = self.render([question])
            full_text = self.render([question, {"role": "assistant", "content": marker}, question])
            before_marker = full_text.partition(marker)[0]
            if before_marker.startswith(prompt_text):
                return before_marker.removeprefix(prompt_text).strip()
        return ""

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """Detokenize `ids` as the continuation of the tokens `after`, and return the new text."""
        return decode(self.tokenizer, ids, after)
