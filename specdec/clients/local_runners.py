"""Ollama and LM Studio, through their own interfaces. Neither takes token ids, and neither has a page of counters."""

import json
import threading
import time
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

from specdec.clients.connection import Connection
from specdec.clients.counters import Counters
from specdec.clients.request_keys import LM_STUDIO
from specdec.clients.timed import REPLY_SECONDS, TITLES, Server, TimedReply, json_lines
from specdec.engine.requests import RequestParams
from specdec.errors import SpecdecError


def open_server(url: str, model: str | None, plain: bool = False) -> Server:
    """`plain` asks for no drafting, of a server that can switch that off for a request."""
    connection = Connection(url, REPLY_SECONDS)
    owners = {card.get("owned_by") for card in connection.models().values()}
    if LM_STUDIO in owners:
        return LmStudio(connection, model)
    if owners.isdisjoint(TITLES) and _is_ollama(connection):
        return Ollama(connection, model, plain)
    return Server(connection, model)


def _is_ollama(connection: Connection) -> bool:
    """It names each model's namespace as the owner, so its version page has to tell."""
    try:
        return connection.get("api/version", "version", lambda reply: "version" in reply.json())
    except SpecdecError:
        return False


class _LocalRunner(Server):
    """Its counters are the sums of what its replies say."""

    takes_ids = counts_rounds = False
    title: str

    def __init__(self, connection: Connection, model: str | None) -> None:
        super().__init__(connection, model)
        self._totals, self._lock = Counter[str](), threading.Lock()

    def _name_engine(self) -> str:
        return self.title

    def counters(self) -> Counters:
        with self._lock:
            return Counters(self._totals.copy(), Counter())

    def _count(self, **counts: int) -> None:
        with self._lock:
            self._totals.update(counts)

    def _require_known(self, settings: RequestParams) -> None:
        if settings.sampling.min_p and self.title == "LM Studio":
            raise SpecdecError("LM Studio takes no min_p in a request. Leave it out.")
        if settings.stop_tokens is not None or (settings.adjustments.logit_bias and self.title == "Ollama"):
            raise SpecdecError(f"{self.title} takes no token ids. Leave out stop_tokens and logit_bias.")


class LmStudio(_LocalRunner):
    title, prefix = "LM Studio", "api/v0"

    def answer(self, prompt: Mapping[str, Any], settings: RequestParams, salt: str) -> TimedReply:
        self._require_known(settings)
        reply = super().answer(prompt, settings, salt)
        self._count(generated=reply.tokens)
        return reply

    def _observe(self, event: Mapping[str, Any]) -> None:
        stats = event.get("stats") or {}
        drafted, accepted = (stats.get(f"{name}_draft_tokens_count") or 0 for name in ("total", "accepted"))
        self._count(drafted=drafted, accepted=accepted)


class Ollama(_LocalRunner):
    title, reloads = "Ollama", True

    def __init__(self, connection: Connection, model: str | None, plain: bool) -> None:
        super().__init__(connection, model)
        self._drafting = {"draft_num_predict": 0} if plain else {}

    def answer(self, prompt: Mapping[str, Any], settings: RequestParams, salt: str) -> TimedReply:
        self._require_known(settings)
        sampling, penalties = settings.sampling, settings.adjustments
        options = {
            **{"temperature": sampling.temperature, "top_k": sampling.top_k or 0, "top_p": sampling.top_p or 1},
            **{"min_p": sampling.min_p, "repeat_penalty": penalties.repetition_penalty},
            **{"presence_penalty": penalties.presence_penalty, "frequency_penalty": penalties.frequency_penalty},
            **{"seed": settings.seed, "num_predict": settings.max_new_tokens, **self._drafting},
            **({"stop": list(settings.stop)} if settings.stop else {}),
        }
        body: dict[str, Any] = {"model": self.model, "options": options}
        body |= {"format": json.loads(settings.schema)} if settings.schema else {}
        if "messages" in prompt:
            body |= {"messages": list(map(_as_ollama_has_it, prompt["messages"])), "tools": prompt.get("tools")}
            if (thinks := prompt.get("chat_template_kwargs", {}).get("enable_thinking")) is not None:
                body["think"] = thinks
        else:
            body |= {"prompt": prompt["prompt"], "raw": True}
        path = "api/chat" if "messages" in prompt else "api/generate"
        reply = self._connection.ask(partial(self._stream, path, body), "whole answer")
        self._count(generated=reply.tokens)
        return reply

    def _stream(self, path: str, body: dict[str, Any]) -> TimedReply:
        pieces, first, start = [], None, time.perf_counter()
        with self._connection.http.stream("POST", path, json=body) as response:
            for event in json_lines(response):
                first = first or time.perf_counter() - start
                message = event.get("message") or event
                pieces += [message.get(key) or "" for key in ("thinking", "content", "response")]
                if event.get("done"):
                    return TimedReply("".join(pieces), event["eval_count"], first, first + event["eval_duration"] / 1e9)
        raise ValueError("the answer broke off")


def _as_ollama_has_it(message: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a message for Ollama's own interface: text as one string, images in base64, arguments as an object."""
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    own = [{"function": call | {"arguments": json.loads(call["arguments"])}} for call in calls]
    converted = {**message, **({"tool_calls": own} if own else {})}
    if isinstance(parts := message["content"], list):
        converted["content"] = "\n".join(part["text"] for part in parts if part["type"] == "text")
        converted["images"] = [part["image_url"]["url"].partition(",")[2] for part in parts if "image_url" in part]
    return converted
