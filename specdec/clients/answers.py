"""Answers from a serving engine. Token ids go in and come out, so nothing is tokenised twice."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from specdec.clients.connection import Connection, Unfinished, concurrently
from specdec.clients.request_keys import request_keys
from specdec.engine.requests import Answer, Settings
from specdec.errors import SpecdecError
from specdec.target.info import TargetInfo

REPLY_SECONDS = 3600
"""A request may queue behind a whole shard of others."""
SHORTEST_ECHO = 4
FINISHED = ("stop", "length", "eos", "limit", "word")
"""How vLLM, SGLang and llama-server say that an answer ended by itself, or at its limit."""


class Dialect(NamedTuple):
    """Where an engine takes and gives token ids."""

    path: str
    body: Callable[[list[int], int, dict[str, Any]], dict[str, Any]]
    """Given the prompt, the most new tokens, and the `request_keys`."""
    tokens: Callable[[Any], Any]
    finish: Callable[[Any], Any]
    """Why the answer ended."""


OPENAI = Dialect(
    "v1/completions",
    lambda ids, count, keys: {"prompt": ids, "max_tokens": count, "return_token_ids": True, **keys},
    lambda reply: reply["choices"][0]["token_ids"],
    lambda reply: reply["choices"][0].get("finish_reason", "stop"),
)
DIALECTS = {
    "llamacpp": Dialect(
        "completion",
        lambda ids, count, keys: {"prompt": ids, "n_predict": count, "return_tokens": True, **keys},
        lambda reply: reply["tokens"],
        lambda reply: "truncated" if reply.get("truncated") else reply.get("stop_type", "eos"),
    ),
    "sglang": Dialect(
        "generate",
        lambda ids, count, keys: {"input_ids": ids, "sampling_params": {"max_new_tokens": count, **keys}},
        lambda reply: reply["output_ids"][-reply["meta_info"]["completion_tokens"] :],
        lambda reply: (reply["meta_info"].get("finish_reason", {"type": "stop"}) or {}).get("type"),
    ),
}
"""By the `owned_by` of the served model. Any other server is asked as vLLM is."""


class AnswerServer:
    """The constructor checks that the server answers, and that it serves the target."""

    def __init__(self, url: str, info: TargetInfo, model: str | None, concurrency: int) -> None:
        self.info, self.concurrency = info, concurrency
        self._address = url
        with closing(Connection(url, REPLY_SECONDS)) as connection:
            self.url, served = connection.url, connection.models()
        found = [name for name, card in served.items() if (name == model if model else _is_target(card, info))]
        if not found:
            raise SpecdecError(
                f"The server {self.url} serves {', '.join(served) or 'no model'}, not {model or info.name}. Serve the "
                "target; if it has another name there, give that as data.server_model."
            )
        self.model, self._owner = found[0], served[found[0]].get("owned_by", "")
        self.dialect = DIALECTS.get(self._owner, OPENAI)

    def answer(self, prompts: Sequence[Any], settings: Sequence[Settings]) -> Iterator[tuple[int, Answer]]:
        """Each prompt's index and answer, as they finish."""
        luck = random.Random(settings[0].seed)
        seeds = [luck.getrandbits(31) for _ in prompts]
        with closing(Connection(self._address, REPLY_SECONDS)) as connection:

            def ask(index: int) -> Answer:
                return self._ask(connection, list(map(int, prompts[index])), settings[index], seeds[index])

            yield from concurrently(ask, len(prompts), self.concurrency)

    def _ask(self, connection: Connection, prompt: list[int], settings: Settings, seed: int) -> Answer:
        count = min(settings.max_new_tokens, self.info.context - len(prompt))
        body = self.dialect.body(prompt, count, request_keys(settings, self._owner, native=True))
        body |= {} if self._owner == "sglang" else {"seed": seed, "model": self.model}

        def attempt() -> list[Any]:
            reply = connection.http.post(self.dialect.path, json=body).raise_for_status().json()
            if (reason := self.dialect.finish(reply)) not in FINISHED:
                raise Unfinished(f"it ended with '{reason}'")
            return list(self.dialect.tokens(reply))

        tokens = connection.ask(attempt, "token ids")
        # An answer may repeat a very short prompt by chance.
        if tokens[: len(prompt)] == prompt and (len(prompt) >= SHORTEST_ECHO or len(tokens) > count):
            raise SpecdecError(
                f"The server {self.url} echoes the prompt in its answer. Turn that off, there or in its proxy."
            )
        if not tokens or not all(isinstance(token, int) and 0 <= token < self.info.vocab_size for token in tokens):
            raise SpecdecError(
                f"The server {self.url} answered with no tokens, or with some that {self.info.name} lacks. "
                "Check that it serves that model."
            )
        return Answer(prompt, tokens[:count], finish="length" if len(tokens) >= count else "stop")


def _is_target(card: dict[str, Any], info: TargetInfo) -> bool:
    """A card's `root` is the model's own name, and so outranks an alias."""
    return info.is_named(str(card.get("root") or card["id"]))
