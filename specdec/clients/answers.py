"""Answers from a serving engine. Token ids go in and come out, so nothing is tokenised twice."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from specdec.clients.connection import ATTEMPTS, Connection, Unfinished
from specdec.clients.pool import ServerPool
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
    """Call `check` before asking it anything."""

    tries_if_down = ATTEMPTS

    def __init__(self, url: str, info: TargetInfo, model: str | None) -> None:
        self.info, self._wanted, self.connection = info, model, Connection(url, REPLY_SECONDS)
        self.url, self.model, self.card = self.connection.url, "", dict[str, Any]()

    def check(self) -> None:
        """The server answers, and it serves the target."""
        info, model, served = self.info, self._wanted, self.connection.models()
        found = [name for name, card in served.items() if (name == model if model else _is_target(card, info))]
        if not found:
            raise SpecdecError(
                f"The server {self.url} serves {', '.join(served) or 'no model'}, not {model or info.name}. Serve the "
                "target; if it has another name there, give that as data.server_model."
            )
        self.model, self.card = found[0], served[found[0]]

    def post(self, path: str, body: dict[str, Any]) -> Any:
        return self.connection.http.post(path, json=body).raise_for_status().json()

    def answer(self, prompt: list[int], settings: Settings, seed: int) -> Answer:
        return self.ask(prompt, settings, seed, {})[0]

    def ask(self, prompt: list[int], settings: Settings, seed: int, more: dict[str, Any]) -> tuple[Answer, Any]:
        """The answer and the whole reply, to a request that has `more` keys."""
        owner, count = self.card.get("owned_by", ""), min(settings.max_new_tokens, self.info.context - len(prompt))
        dialect = DIALECTS.get(owner, OPENAI)
        body = dialect.body(prompt, count, request_keys(settings, owner, native=True)) | more
        body |= {} if owner == "sglang" else {"seed": seed, "model": self.model}

        def attempt() -> tuple[list[Any], Any]:
            reply = self.post(dialect.path, body)
            if (reason := dialect.finish(reply)) not in FINISHED:
                raise Unfinished(f"it ended with '{reason}'")
            return list(dialect.tokens(reply)), reply

        tokens, reply = self.connection.ask(attempt, "token ids", tries_if_down=self.tries_if_down)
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
        return Answer(prompt, tokens[:count], finish="length" if len(tokens) >= count else "stop"), reply


def answer_all(
    pool: ServerPool[Any], prompts: Sequence[Any], settings: Sequence[Settings], **options: Any
) -> Iterator[tuple[int, Answer]]:
    """Each prompt's index and answer, as they finish. The `options` are for the servers' `answer`."""
    luck = random.Random(settings[0].seed)
    seeds = [luck.getrandbits(31) for _ in prompts]

    def ask(server: AnswerServer, index: int) -> Answer:
        return server.answer(list(map(int, prompts[index])), settings[index], seeds[index], **options)

    return pool.each(ask, len(prompts))


def _is_target(card: dict[str, Any], info: TargetInfo) -> bool:
    """A card's `root` is the model's own name, and so outranks an alias."""
    return info.is_named(str(card.get("root") or card["id"]))
