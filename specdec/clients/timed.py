"""A running vLLM, SGLang or llama-server: timed answers through its OpenAI interface, and its counters."""

import json
import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import httpx

from specdec.clients.connection import Connection, Unfinished
from specdec.clients.counters import Counters
from specdec.clients.request_keys import request_keys
from specdec.engine.requests import RequestParams
from specdec.errors import SpecdecError
from specdec.prompts.messages import image_parts
from specdec.prompts.rows import Message, Prompt

REPLY_SECONDS = 600
TITLES = {"vllm": "vLLM", "sglang": "SGLang", "llamacpp": "llama.cpp", "specdec": "specdec"}
"""By the `owned_by` of the served model."""


class TimedReply(NamedTuple):
    text: str
    tokens: int
    first_seconds: float
    seconds: float
    drafted: int = 0
    accepted: int = 0
    """Draft tokens, where the reply itself counts them."""


class Server:
    """The constructor finds out which engine it is. Call `close` when done."""

    prefix = "v1"
    takes_ids = counts_rounds = True
    reloads = False
    """Whether it loads the model anew when drafting is switched on or off."""

    def __init__(self, url: str | Connection, model: str | None = None) -> None:
        self._connection = Connection(url, REPLY_SECONDS) if isinstance(url, str) else url
        self.url = self._connection.url
        owners = {name: card.get("owned_by", "an engine") for name, card in self._connection.models().items()}
        self.model: str = model or next(iter(owners), "")
        if self.model not in owners and f"{self.model}:latest" in owners:
            self.model += ":latest"  # Ollama lists a model that was made without a tag so.
        if self.model not in owners:
            served = ", ".join(owners) or "no model"
            raise SpecdecError(f"{self.url} serves {served}. Name a model that it serves with --server-model.")
        self._owner = owners[self.model]
        self.engine = self._name_engine()

    def _name_engine(self) -> str:
        if self._owner not in TITLES:
            raise SpecdecError(
                f"{self.url} is {self._owner}, whose counters are unknown. Use vLLM, SGLang, llama-server, Ollama or "
                "LM Studio."
            )
        return TITLES[self._owner]

    def _observe(self, event: Mapping[str, Any]) -> None:
        """Called with each event of an answer."""

    def close(self) -> None:
        self._connection.close()

    def counters(self) -> Counters:
        remedy = (
            "Start llama-server with --metrics, SGLang with --enable-metrics, and vLLM without --disable-log-stats."
        )
        return self._connection.get("metrics", "counters", lambda reply: Counters.parse(reply.text), remedy)

    @property
    def retries(self) -> int:
        return self._connection.retries

    def answer(self, prompt: Mapping[str, Any], settings: RequestParams, salt: str) -> TimedReply:
        """`prompt` holds `prompt` or `messages`. Requests share cached prefixes only if they share a `salt`."""
        if settings.stop_tokens and self._owner == "llamacpp":
            raise SpecdecError("llama-server takes no stop_token_ids. Give stop strings, or pass --no-as-served.")
        body = {
            **prompt,
            **{"model": self.model, "max_tokens": settings.max_new_tokens, "seed": settings.seed},
            **{"stream": True, "stream_options": {"include_usage": True}},
            **request_keys(settings, self._owner),
            **{"cache_salt": salt, "cache_prompt": False},
        }
        path = f"{self.prefix}/chat/completions" if "messages" in prompt else f"{self.prefix}/completions"
        return self._connection.ask(partial(self._stream, path, body), "whole answer")

    def _stream(self, path: str, body: dict[str, Any]) -> TimedReply:
        pieces, arrivals, tokens, start = [], [], None, time.perf_counter()
        timings: dict[str, Any] = {}
        with self._connection.http.stream("POST", path, json=body) as response:
            for event in json_lines(response, b"data:"):
                self._observe(event)
                tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
                timings = event.get("timings") or timings
                for choice in event["choices"]:
                    if (reason := choice.get("finish_reason")) in ("abort", "error"):
                        raise Unfinished(f"it ended with '{reason}'")
                    piece = _text(choice)
                    if piece or "delta" not in choice or reason:  # A chat's opening role is no token.
                        pieces.append(piece)
                        arrivals.append(time.perf_counter() - start)
        if tokens is None or not arrivals:
            raise ValueError("the answer broke off")
        drafts = timings.get("draft_n", 0), timings.get("draft_n_accepted", 0)
        return TimedReply("".join(pieces), tokens, arrivals[0], arrivals[-1], *drafts)


def chat_request(prompt: Prompt, options: Mapping[str, Any]) -> dict[str, Any]:
    """A prompt for the server's own chat template to render."""
    if prompt.raw:
        return {"prompt": prompt.messages[0]["content"]}
    tools = {"tools": prompt.tools} if prompt.tools else {}
    messages = [_with_wire_images(_with_wire_calls(message)) for message in prompt.messages]
    return {"messages": messages, "chat_template_kwargs": {**options, **prompt.options}, **tools, **prompt.request}


def _with_wire_images(message: Message) -> Message:
    if not image_parts(message):
        return message
    parts = [
        {"type": "image_url", "image_url": {"url": part["image"].url()}} if part["type"] == "image" else part
        for part in message["content"].parts
    ]
    return message | {"content": parts}


def _with_wire_calls(message: Message) -> Message:
    """Templates take a tool call's arguments as an object, and the OpenAI interface takes them as JSON text."""
    calls = [
        {"id": f"call_{index}", **call, "function": {**function, "arguments": _as_json(function.get("arguments", {}))}}
        for index, call in enumerate(message.get("tool_calls") or ())
        for function in [call["function"]]
    ]
    return message | {"tool_calls": calls} if calls else message


def _as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def json_lines(response: httpx.Response, prefix: bytes = b"") -> Iterator[dict[str, Any]]:
    """The document on each line that has the `prefix`."""
    if not response.is_success:
        response.read()
        response.raise_for_status()
    pending = b""
    # Split as bytes: text lines would also end at the U+2028 that an answer may hold.
    for chunk in response.iter_bytes():
        *lines, pending = (pending + chunk).split(b"\n")
        for data in (line.removeprefix(prefix).strip() for line in lines if line and line.startswith(prefix)):
            event = {"choices": []} if data == b"[DONE]" else json.loads(data.decode(errors="replace"))
            if "error" in event:
                raise ValueError(event["error"])
            yield event


def _text(choice: Mapping[str, Any]) -> str:
    if "delta" not in choice:
        return choice["text"]
    delta = choice["delta"]
    calls = [call.get("function", {}).get("arguments") for call in delta.get("tool_calls") or ()]
    return "".join(
        filter(None, [delta.get("reasoning") or delta.get("reasoning_content"), delta.get("content"), *calls])
    )
