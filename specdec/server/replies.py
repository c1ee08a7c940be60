"""Build OpenAI's responses from the engine's updates: whole, or as the chunks of a stream."""

import secrets
import uuid
from collections.abc import Iterable
from string import ascii_letters, digits
from typing import Any

from specdec.engine.requests import Request, Update
from specdec.prompts.chat import Chat
from specdec.server.call_readers import ToolCall
from specdec.server.jobs import Job
from specdec.server.marker_parser import OutputParser, Piece
from specdec.server.parser_choice import ParserChoice
from specdec.server.tool_choice import ToolChoice
from specdec.support.detokenizer import Detokenizer, decode_verbatim

MISTRAL_ID_LENGTH = 9
"""Mistral's templates refuse a conversation unless each call's id has this many characters."""


class ChoiceBuilder:
    """Builds the assistant `message` of one choice, as its tokens arrive.

    The `parser` splits reasoning and tool calls from the content. Without one, all is content.
    """

    def __init__(
        self,
        request: Request,
        chat: Chat,
        parser: OutputParser | None,
        tool_choice: ToolChoice,
        include_reasoning: bool = True,
    ) -> None:
        self.request = request
        self.message: dict[str, Any] = {"role": "assistant", "content": ""}
        self._parser = parser
        self._tool_choice = tool_choice
        self._include_reasoning = include_reasoning
        self._has_mistral_ids = chat.output_format.tool_parser == "mistral"
        self._detokenizer = Detokenizer(chat.tokenizer, request.prompt_ids, request.params.stop)
        markup = "\n".join(parser.markers) if parser else ""
        self._marker_tokens = {
            token: text for token, text in chat.special_tokens.items() if text in markup
        }
        """The special tokens that the parser reads. The detokenizer leaves them all out."""

    @property
    def finish_reason(self) -> str | None:
        """OpenAI's finish reason: the engine's, or `tool_calls` if it stopped after a call.

        As in OpenAI's API and vLLM, a call of a function that the request named ends with `stop`.
        """
        finish = self.request.output.finish
        has_called = "tool_calls" in self.message and self._tool_choice.mode != "named"
        return "tool_calls" if finish == "stop" and has_called else finish

    def add(self, update: Update) -> dict[str, Any]:
        """Add an update's tokens to `message`, and return what they added, as a stream's delta."""
        text = self._detokenize(update)
        pieces: Iterable[Piece] = [("content", text)]
        if self._parser:
            pieces = self._parser.feed(text, is_last=update.finish is not None)
        delta: dict[str, Any] = {}
        value: Any
        for piece in pieces:
            if isinstance(piece, ToolCall):
                if "tool_calls" in self.message and not self._tool_choice.parallel:
                    continue
                key, value = "tool_calls", [self._to_openai_call(piece)]
            else:
                key, value = piece
                if key == "reasoning" and not self._include_reasoning:
                    continue
            for fields in (delta, self.message):
                fields[key] = fields[key] + value if key in fields else value
        return delta

    def _detokenize(self, update: Update) -> str:
        """Return the text that an update's tokens add, with the special tokens that are markers."""
        texts = []
        for token in update.output.token_ids[update.start : update.end]:
            marker = self._marker_tokens.get(token, "")
            # Text that the detokenizer holds back comes before the marker.
            texts += [self._detokenizer.add([token], last=bool(marker)), marker]
        if update.finish and not self._detokenizer.stopped_by:
            texts.append(self._detokenizer.add([], last=True))
        return "".join(texts)

    def _to_openai_call(self, call: ToolCall) -> dict[str, Any]:
        """Convert the message's next call to OpenAI's format, with an id of its own."""
        earlier_calls = self.message.get("tool_calls", ())
        if call.id and all(call.id != earlier["id"] for earlier in earlier_calls):
            call_id = call.id
        elif self._has_mistral_ids:
            call_id = "".join(
                secrets.choice(ascii_letters + digits) for _ in range(MISTRAL_ID_LENGTH)
            )
        else:
            call_id = f"call_{uuid.uuid4().hex[:24]}"
        function = {"name": call.name, "arguments": call.arguments}
        return {
            "id": call_id,
            "type": "function",
            "function": function,
            "index": len(earlier_calls),
        }


class ResponseBuilder:
    """Builds the response to one job, with all its choices. `model` is the served model name."""

    def __init__(self, job: Job, chat: Chat, parsers: ParserChoice, model: str) -> None:
        self.job = job
        self._model_name = model
        first_request = job.requests[0]  # A chat's choices share their prompt and parameters.
        prompt = decode_verbatim(chat.tokenizer, first_request.prompt_ids) if job.is_chat else ""
        has_schema = bool(first_request.params.schema)
        include_reasoning = job.fields.get("include_reasoning") is not False
        self.choices = []
        for request in job.requests:
            parser = (
                parsers.new_parser(prompt, job.tool_choice, has_schema) if job.is_chat else None
            )
            self.choices.append(
                ChoiceBuilder(request, chat, parser, job.tool_choice, include_reasoning)
            )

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

    Tool calls lose their stream `index`. Beside them or reasoning, empty content is None.
    """
    final = dict(message)
    if "tool_calls" in message or "reasoning" in message:
        final["content"] = message["content"] or None
    if "tool_calls" in message:
        final["tool_calls"] = [
            {key: call[key] for key in ("id", "type", "function")} for call in message["tool_calls"]
        ]
    return final
