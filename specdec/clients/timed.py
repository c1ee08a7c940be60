"""A client that times a running engine's streamed completions, and reads its counters."""

import json
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import httpx

from specdec.clients.connection import Connection
from specdec.clients.counters import Counters
from specdec.engine.requests import RequestParams
from specdec.errors import SpecdecError
from specdec.prompts.messages import image_parts
from specdec.prompts.rows import Message, Prompt
from specdec.serving_engines.registry import SERVER_APIS, detect_api
from specdec.serving_engines.server_api import HttpRequest, ServerApi, TimedReply

RESPONSE_TIMEOUT_SECONDS = 600


class TimedClient:
    """A client that measures one model of a running serving engine. Call `close` when done.

    The constructor contacts the server to detect the engine. `model` defaults to the first that
    it lists. `drafting=False` asks for plain decoding, if the engine can switch it per request.
    """

    def __init__(self, url: str, model: str | None = None, drafting: bool = True) -> None:
        self._connection = Connection(url, RESPONSE_TIMEOUT_SECONDS)
        self._drafting = drafting
        self.url = self._connection.url
        served = self._connection.list_models()
        self.model = self._choose_model(model, served)
        self.api = self._detect_api(served[self.model].get("owned_by", "an engine"))
        self._response_totals = Counter[str]()
        """The sums of the responses' own counts, for an engine without a metrics page."""
        self._lock = threading.Lock()

    def _choose_model(self, requested: str | None, served: Mapping[str, Any]) -> str:
        """Return the server's name for the `requested` model, or for its first if that is None."""
        name = requested or next(iter(served), "")
        # Ollama lists a model that was created without a tag as NAME:latest.
        for candidate in (name, f"{name}:latest"):
            if candidate in served:
                return candidate
        raise SpecdecError(
            f"{self.url} serves {', '.join(served) or 'no model'}. Name a model that it serves "
            "with --server-model."
        )

    def _detect_api(self, owned_by: str) -> ServerApi:
        """Return the server's request format, or raise a `SpecdecError` for an unknown engine."""
        api = detect_api(owned_by, self._try_get_json)
        if api is None:
            known = ", ".join(known_api.title for known_api in SERVER_APIS)
            raise SpecdecError(
                f"{self.url} is {owned_by}, whose counters are unknown. Use one of {known}."
            )
        return api

    def _try_get_json(self, path: str) -> Any:
        """Return the JSON document at `path` on the server, or None if it cannot be had."""
        try:
            return self._connection.get(path, "JSON", httpx.Response.json)
        except SpecdecError:
            return None

    @property
    def engine(self) -> str:
        """The title of the engine that the server runs."""
        return self.api.title

    @property
    def takes_ids(self) -> bool:
        """Whether the server accepts a prompt as token ids."""
        return self.api.takes_token_ids

    @property
    def retries(self) -> int:
        """How many requests have had to be retried so far."""
        return self._connection.retries

    def close(self) -> None:
        """Close the connection to the server."""
        self._connection.close()

    def counters(self) -> Counters:
        """Return the server's current counters, or the sums of its responses' if it has none."""
        if not self.api.has_metrics:
            with self._lock:
                return Counters(self._response_totals.copy(), Counter())
        *hints, last_hint = (api.metrics_hint for api in SERVER_APIS if api.has_metrics)
        remedy = f"Start {', '.join(hints)}, and {last_hint}."
        return self._connection.get(
            "metrics", "counters", lambda response: Counters.parse(response.text), remedy
        )

    def complete(
        self, prompt: Mapping[str, Any], params: RequestParams, cache_salt: str
    ) -> TimedReply:
        """Stream one completion from the server, and return it with its latencies.

        `prompt` has the request field `prompt` or `messages`. Requests share cached prefixes only
        if they share a `cache_salt`.
        """
        self.api.require_supported(params)
        request = self.api.timed_request(self.model, prompt, params, cache_salt, self._drafting)
        reply = self._connection.with_retries(partial(self._stream, request), "whole completion")
        if not self.api.has_metrics:
            with self._lock:
                self._response_totals.update(
                    generated=reply.tokens, drafted=reply.drafted, accepted=reply.accepted
                )
        return reply

    def _stream(self, request: HttpRequest) -> TimedReply:
        """Send a streamed request once, and time its response."""
        start = time.perf_counter()
        with self._connection.http.stream("POST", request.path, json=request.body) as response:
            return self.api.read_stream(_json_events(response, self.api.event_prefix), start)


def _json_events(response: httpx.Response, prefix: bytes) -> Iterator[dict[str, Any]]:
    """Yield the JSON document on each line of a streamed response that starts with `prefix`.

    `[DONE]` is yielded as an event without choices. An error status or an error event is raised.
    """
    if not response.is_success:
        response.read()
        response.raise_for_status()
    partial_line = b""
    # Lines are split as bytes, because text lines would also end at a U+2028 in the completion.
    for chunk in response.iter_bytes():
        *lines, partial_line = (partial_line + chunk).split(b"\n")
        for line in lines:
            if not line or not line.startswith(prefix):
                continue
            data = line.removeprefix(prefix).strip()
            if data == b"[DONE]":
                yield {"choices": []}
                continue
            event = json.loads(data.decode(errors="replace"))
            if "error" in event:
                raise ValueError(event["error"])
            yield event


def chat_request(prompt: Prompt, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the OpenAI request fields that let the server's own chat template render `prompt`.

    `options` are the template's keyword arguments, which the prompt's own override. A raw prompt
    is sent as plain text.
    """
    if prompt.raw:
        return {"prompt": prompt.messages[0]["content"]}
    request: dict[str, Any] = {
        "messages": [_encode_images(_encode_tool_calls(message)) for message in prompt.messages],
        "chat_template_kwargs": {**options, **prompt.options},
    }
    if prompt.tools:
        request["tools"] = prompt.tools
    return {**request, **prompt.request}


def _encode_images(message: Message) -> Message:
    """Return a message with its images as the OpenAI API's `image_url` parts."""
    if not image_parts(message):
        return message
    parts = []
    for part in message["content"].parts:
        if part["type"] == "image":
            parts.append({"type": "image_url", "image_url": {"url": part["image"].url()}})
        else:
            parts.append(part)
    return message | {"content": parts}


def _encode_tool_calls(message: Message) -> Message:
    """Return a message with its tool calls as the OpenAI API takes them.

    Each call gets an id if it has none. Its arguments, which chat templates take as an object,
    become JSON text.
    """
    calls = []
    for index, call in enumerate(message.get("tool_calls") or ()):
        arguments = call["function"].get("arguments", {})
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = {**call["function"], "arguments": arguments}
        calls.append({"id": f"call_{index}", **call, "function": function})
    return message | {"tool_calls": calls} if calls else message
