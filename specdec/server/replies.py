"""The engine's updates as OpenAI's responses: whole, or as the chunks of a stream."""

import json
import uuid
from collections.abc import Iterator
from functools import reduce
from typing import Any

from transformers import PreTrainedConfig
from transformers.cli.serving.utils import get_response_template

from specdec.engine.requests import Request, Update
from specdec.prompts.chat import Chat
from specdec.server.jobs import Job
from specdec.support.detokenizer import Detokenizer

FIELDS = {"content": "content", **dict.fromkeys(("reasoning_content", "thinking", "reasoning"), "reasoning")}


class _Family:
    """Releases of transformers differ in whether they take a model or its config here, so this is both."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self.config, self.model_type = config, config.model_type


def response_template(chat: Chat, config: PreTrainedConfig) -> dict[str, Any] | None:
    """How transformers parses this model's tool calls and reasoning, if it can."""
    return get_response_template(chat.tokenizer, _Family(config))


class ChoiceBuilder:
    """One answer. `template` is given where its reasoning and its tool calls are to be told from its text."""

    def __init__(self, request: Request, chat: Chat, template: dict[str, Any] | None, tools: Any, prompt: str) -> None:
        self.request, self._stops = request, request.settings.stop_set or frozenset(chat.stops)
        self._text = Detokenizer(chat.tokenizer, request.prompt_ids, request.settings.stop, special=bool(template))
        self._parser = template and chat.tokenizer.get_response_parser(template, prefix=prompt, tools=tools)
        self._markers = chat.special_texts if template else ()
        self._parses_calls, self._unparsed = bool(tools), ""
        self.message: dict[str, Any] = {"role": "assistant", "content": ""}

    @property
    def finish_reason(self) -> str | None:
        finish = self.request.answer.finish
        return "tool_calls" if finish == "stop" and "tool_calls" in self.message else finish

    def add(self, update: Update) -> dict[str, Any]:
        """What the update adds to the message."""
        tokens, last = update.answer.token_ids[update.start : update.end], update.finish is not None
        if self._markers and last and tokens[-1] in self._stops:
            tokens = tokens[:-1]
        text = "".join(self._text.add([token], last and n == len(tokens)) for n, token in enumerate(tokens, 1))
        text += self._text.add([], True) if last and not tokens else ""
        delta: dict[str, Any] = {}
        pieces: list[tuple[str, Any]] = list(self._parsed(text, last)) if self._parser else [("content", text)]
        for key, value in pieces:
            if key == "tool_calls":
                value = [value | {"index": len(self.message.get(key, ()))}]
            else:  # The parser has seen the special tokens, and plain decoding would not show them.
                value = reduce(lambda shown, marker: shown.replace(marker, ""), self._markers, value)
            for fields in (delta, self.message):
                fields[key] = fields[key] + value if key in fields else value
        return delta

    def _parsed(self, text: str, last: bool) -> Iterator[tuple[str, Any]]:
        assert self._parser
        self._unparsed += text
        try:
            events = self._parser.feed(text) + (self._parser.finalize()[1] if last else [])
            calls = [_call(each["value"]) for each in events if each["type"] == "region_close" and _is_call(each)]
        except (ValueError, TypeError, LookupError):  # A model may write a broken call, which then stays text.
            self._parser = None
            yield "content", self._unparsed
            return
        for event in events:
            if event["type"] == "region_chunk" and event["field"] in FIELDS and not event.get("dirty"):
                self._unparsed = self._unparsed.partition(event["text"])[2]
                yield FIELDS[event["field"]], event["text"]
        if calls:
            shown, self._unparsed = self._unparsed, ""
            yield from [("tool_calls", call) for call in calls] if self._parses_calls else [("content", shown)]


def _is_call(event: dict[str, Any]) -> bool:
    return bool(event["field"] == "tool_calls")


def _call(parsed: dict[str, Any]) -> dict[str, Any]:
    name, arguments = parsed["function"]["name"], parsed["function"].get("arguments", {})
    function = {"name": name, "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}


class ResponseBuilder:
    def __init__(self, job: Job, chat: Chat, template: dict[str, Any] | None, model: str) -> None:
        self.job, self._model = job, model
        first = job.requests[0]  # A chat's choices share their prompt and their settings.
        template = template if job.is_chat and not first.settings.schema else None
        prompt = chat.tokenizer.decode(first.prompt_ids) if template else ""
        self.choices = [ChoiceBuilder(request, chat, template, job.tools, prompt) for request in job.requests]

    def chunk(self, update: Update) -> dict[str, Any] | None:
        """None if the update shows nothing yet."""
        choice = self.choices[update.request.number]
        delta = {key: value for key, value in choice.add(update).items() if value}
        finish = update.finish and choice.finish_reason
        entry: dict[str, Any] = {"index": update.request.number, "logprobs": None, "finish_reason": finish}
        if self.job.body.return_token_ids:
            entry["token_ids"] = update.answer.token_ids[update.start : update.end]
        elif not (delta or update.finish or not update.start):
            return None
        opening = {} if update.start else {"role": "assistant", "content": ""}
        shown = {"delta": opening | delta} if self.job.is_chat else {"text": delta.get("content", "")}
        return self._envelope(".chunk") | {"choices": [entry | shown]}

    def usage_chunk(self) -> dict[str, Any]:
        return self._envelope(".chunk") | {"choices": [], "usage": self._usage()}

    def whole(self, with_ids: bool) -> dict[str, Any]:
        entries = []
        for index, choice in enumerate(self.choices):
            message = choice.message
            if "tool_calls" in message:
                calls = [{key: each[key] for key in ("id", "type", "function")} for each in message["tool_calls"]]
                message = message | {"content": message["content"].strip() or None, "tool_calls": calls}
            shown = {"message": message} if self.job.is_chat else {"text": message["content"]}
            ids = {"token_ids": choice.request.answer.token_ids} if with_ids else {}
            entries.append({"index": index, **shown, "logprobs": None, "finish_reason": choice.finish_reason, **ids})
        return self._envelope("") | {"choices": entries, "usage": self._usage()}

    def _envelope(self, ending: str) -> dict[str, Any]:
        prefix, kind = ("chatcmpl", f"chat.completion{ending}") if self.job.is_chat else ("cmpl", "text_completion")
        return {"id": f"{prefix}-{self.job.id}", "object": kind, "created": int(self.job.created), "model": self._model}

    def _usage(self) -> dict[str, int]:
        prompt = sum(len(each.prompt_ids) for each in self.job.requests[:: self.job.choices_per_prompt])
        answer = sum(len(each.answer.token_ids) for each in self.job.requests)
        return {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}
