"""Build OpenAI's responses from the engine's updates: whole, or as the chunks of a stream."""

import json
import uuid
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig
from transformers.cli.serving.utils import get_response_template

from specdec.engine.requests import Request, Update
from specdec.prompts.chat import Chat
from specdec.server.jobs import Job
from specdec.support.detokenizer import Detokenizer

MESSAGE_FIELD_BY_REGION = {
    "content": "content",
    "reasoning_content": "reasoning",
    "thinking": "reasoning",
    "reasoning": "reasoning",
}
"""The field of a message that gets each text region of transformers' response parser."""


class _ModelOrConfig:
    """Passes for both a model and its config, since transformers' releases expect either one."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self.config = config
        self.model_type = config.model_type


def response_template(chat: Chat, config: PreTrainedConfig) -> dict[str, Any] | None:
    """Return transformers' template for parsing the model's tool calls and reasoning, if any."""
    return get_response_template(chat.tokenizer, _ModelOrConfig(config))


class ChoiceBuilder:
    """Builds the assistant `message` of one choice, as its tokens arrive.

    With a response `template`, reasoning and tool calls are split from the content. Without
    `tools`, a tool call stays text. `prompt` is the prompt's text, which the parser needs.
    """

    def __init__(
        self, request: Request, chat: Chat, template: dict[str, Any] | None, tools: Any, prompt: str
    ) -> None:
        self.request = request
        self.message: dict[str, Any] = {"role": "assistant", "content": ""}
        self._stop_tokens = request.params.stop_set or frozenset(chat.stops)
        self._detokenizer = Detokenizer(
            chat.tokenizer, request.prompt_ids, request.params.stop, special=bool(template)
        )
        self._parser: Any = None
        if template:
            self._parser = chat.tokenizer.get_response_parser(template, prefix=prompt, tools=tools)
        self._special_texts = chat.special_texts if template else ()
        self._has_tools = bool(tools)
        self._unsent_text = ""
        """The text that the parser has been fed and has not given back yet."""

    @property
    def finish_reason(self) -> str | None:
        """OpenAI's finish reason: the engine's, or `tool_calls` if it stopped after a call."""
        finish = self.request.output.finish
        return "tool_calls" if finish == "stop" and "tool_calls" in self.message else finish

    def add(self, update: Update) -> dict[str, Any]:
        """Add an update's tokens to `message`, and return what they added, as a stream's delta."""
        text = self._detokenize(update)
        additions: list[tuple[str, Any]] = [("content", text)]
        if self._parser:
            additions = list(self._parse(text, is_last=update.finish is not None))
        delta: dict[str, Any] = {}
        for key, value in additions:
            if key == "tool_calls":
                value = [value | {"index": len(self.message.get(key, ()))}]
            else:
                # The parser needed the special tokens, but plain decoding would not show them.
                for special_text in self._special_texts:
                    value = value.replace(special_text, "")
            for fields in (delta, self.message):
                fields[key] = fields[key] + value if key in fields else value
        return delta

    def _detokenize(self, update: Update) -> str:
        """Return the text that an update's tokens add. The parser never gets a final stop token."""
        tokens = update.output.token_ids[update.start : update.end]
        is_last = update.finish is not None
        if self._special_texts and is_last and tokens[-1] in self._stop_tokens:
            tokens = tokens[:-1]
        if is_last and not tokens:
            return self._detokenizer.add([], True)
        return "".join(
            self._detokenizer.add([token], is_last and count == len(tokens))
            for count, token in enumerate(tokens, 1)
        )

    def _parse(self, text: str, is_last: bool) -> Iterator[tuple[str, Any]]:
        """Feed `text` to the response parser, and yield (message field, text or tool call) pairs.

        If the model wrote a malformed tool call, parsing stops for good and the call stays text.
        """
        self._unsent_text += text
        try:
            events = self._parser.feed(text)
            if is_last:
                events = events + self._parser.finalize()[1]
            tool_calls = [
                _openai_tool_call(event["value"])
                for event in events
                if event["type"] == "region_close" and event["field"] == "tool_calls"
            ]
        except (ValueError, TypeError, LookupError):
            self._parser = None
            yield "content", self._unsent_text
            return
        for event in events:
            is_text = event["type"] == "region_chunk" and event["field"] in MESSAGE_FIELD_BY_REGION
            if is_text and not event.get("dirty"):
                self._unsent_text = self._unsent_text.partition(event["text"])[2]
                yield MESSAGE_FIELD_BY_REGION[event["field"]], event["text"]
        if not tool_calls:
            return
        calls_text = self._unsent_text
        self._unsent_text = ""
        if self._has_tools:
            yield from (("tool_calls", call) for call in tool_calls)
        else:
            yield "content", calls_text


def _openai_tool_call(parsed: dict[str, Any]) -> dict[str, Any]:
    """Convert a tool call from transformers' parser to OpenAI's format, with a fresh id."""
    name = parsed["function"]["name"]
    arguments = parsed["function"].get("arguments", {})
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments)
    return {
        "id": f"call_{uuid.uuid4().hex[:24]}",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


class ResponseBuilder:
    """Builds the response to one job, with all its choices. `model` is the served model name.

    The response `template` is used only for a chat completion that has no JSON schema.
    """

    def __init__(self, job: Job, chat: Chat, template: dict[str, Any] | None, model: str) -> None:
        self.job = job
        self._model_name = model
        first_request = job.requests[0]  # A chat's choices share their prompt and parameters.
        if not job.is_chat or first_request.params.schema:
            template = None
        prompt = chat.tokenizer.decode(first_request.prompt_ids) if template else ""
        self.choices = [
            ChoiceBuilder(request, chat, template, job.tools, prompt) for request in job.requests
        ]

    def add_update(self, update: Update) -> dict[str, Any] | None:
        """Add an update to its choice, and return the chunk to stream, or None if it is empty.

        Every update must be added, whether or not the response is streamed.
        """
        index = update.request.number
        choice = self.choices[index]
        delta = {key: value for key, value in choice.add(update).items() if value}
        is_first = update.start == 0
        finish_reason = choice.finish_reason if update.finish else None
        entry: dict[str, Any] = {"index": index, "logprobs": None, "finish_reason": finish_reason}
        if self.job.body.return_token_ids:
            entry["token_ids"] = update.output.token_ids[update.start : update.end]
        elif not (delta or update.finish or is_first):
            return None
        if not self.job.is_chat:
            entry["text"] = delta.get("content", "")
        elif is_first:
            entry["delta"] = {"role": "assistant", "content": ""} | delta
        else:
            entry["delta"] = delta
        return self._header(is_chunk=True) | {"choices": [entry]}

    def usage_chunk(self) -> dict[str, Any]:
        """Return a stream's closing chunk, which has the token counts and no choices."""
        return self._header(is_chunk=True) | {"choices": [], "usage": self._usage()}

    def full_response(self, with_ids: bool) -> dict[str, Any]:
        """Return the non-streaming response. `with_ids` adds each choice's `token_ids`."""
        entries = []
        for index, choice in enumerate(self.choices):
            entry: dict[str, Any] = {"index": index}
            if self.job.is_chat:
                entry["message"] = _final_message(choice.message)
            else:
                entry["text"] = choice.message["content"]
            entry |= {"logprobs": None, "finish_reason": choice.finish_reason}
            if with_ids:
                entry["token_ids"] = choice.request.output.token_ids
            entries.append(entry)
        return self._header(is_chunk=False) | {"choices": entries, "usage": self._usage()}

    def _header(self, is_chunk: bool) -> dict[str, Any]:
        """Return the `id`, `object`, `created` and `model` fields of a response or a chunk."""
        if self.job.is_chat:
            id_prefix = "chatcmpl"
            object_type = "chat.completion.chunk" if is_chunk else "chat.completion"
        else:
            id_prefix = "cmpl"
            object_type = "text_completion"
        return {
            "id": f"{id_prefix}-{self.job.id}",
            "object": object_type,
            "created": int(self.job.created),
            "model": self._model_name,
        }

    def _usage(self) -> dict[str, int]:
        """Return OpenAI's `usage`. A prompt counts once, however many choices it has."""
        requests = self.job.requests
        one_per_prompt = requests[:: self.job.choices_per_prompt]
        prompt_tokens = sum(len(request.prompt_ids) for request in one_per_prompt)
        completion_tokens = sum(len(request.output.token_ids) for request in requests)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }


def _final_message(message: dict[str, Any]) -> dict[str, Any]:
    """Return a message as a non-streaming response has it.

    If it has tool calls, they lose their stream `index`, and the content is stripped or None.
    """
    if "tool_calls" not in message:
        return message
    tool_calls = [
        {key: call[key] for key in ("id", "type", "function")} for call in message["tool_calls"]
    ]
    return message | {"content": message["content"].strip() or None, "tool_calls": tool_calls}
