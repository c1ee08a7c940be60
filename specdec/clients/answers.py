"""Answers from a serving engine. Token ids go in and come out, so nothing is tokenised twice."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from specdec.clients.connection import ATTEMPTS, Connection, RequestRefused, Unfinished
from specdec.clients.pool import ServerPool
from specdec.clients.request_keys import request_keys
from specdec.engine.requests import RequestOutput, RequestParams
from specdec.errors import SpecdecError
from specdec.support.images import images_of, with_images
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
CHAT = OPENAI._replace(
    path="v1/chat/completions", body=lambda ids, count, keys: {"max_tokens": count, "return_token_ids": True, **keys}
)
"""vLLM's chat interface. The messages come on top of this body."""
ChatFor = Callable[[list[int]], dict[str, Any]]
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

    @property
    def context(self) -> int:
        """The most tokens of a prompt with its answer, which a server may limit to fewer than the target's."""
        return min(self.info.context, self.card.get("max_model_len") or self.info.context)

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

    def answer(
        self, prompt: list[int], settings: RequestParams, seed: int, chat_for: ChatFor | None = None
    ) -> RequestOutput:
        """Ask by token ids. Those show no image, so a prompt with images goes as the request that `chat_for` gives."""
        if not images_of(prompt):
            return self.ask(prompt, settings, seed, {})[0]
        if chat_for is None or self.card.get("owned_by") in DIALECTS:
            raise SpecdecError(f"{self.url} cannot answer a prompt with images. Use vLLM, or leave out data.server.")
        answer, reply = self.ask(prompt, settings, seed, chat_for(prompt), CHAT)
        if reply.get("prompt_token_ids") != prompt:
            raise SpecdecError(
                f"The server {self.url} makes other tokens of a prompt with images than {self.info.name} does here. "
                "Start it with the target's own chat template and processor, or leave out data.server."
            )
        return answer

    def ask(
        self,
        prompt: list[int],
        settings: RequestParams,
        seed: int,
        more: dict[str, Any],
        dialect: Dialect | None = None,
    ) -> tuple[RequestOutput, Any]:
        """The answer and the whole reply, to a request that has `more` keys."""
        owner, count = self.card.get("owned_by", ""), min(settings.max_new_tokens, self.context - len(prompt))
        if count < 1:
            raise SpecdecError(
                f"A prompt has {len(prompt)} tokens, and the server {self.url} takes {self.context}. Start it with a "
                "longer context, and run again."
            )
        dialect = dialect or DIALECTS.get(owner, OPENAI)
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
        # llama-server knows no stop tokens of a request's own, and runs past them.
        stop = next((end for end, token in enumerate(tokens[:count], 1) if token in (settings.stop_set or ())), None)
        return RequestOutput(
            prompt, tokens[: stop or count], finish="length" if len(tokens) >= count and not stop else "stop"
        ), reply


def answer_all(
    pool: ServerPool[Any], prompts: Sequence[Any], settings: Sequence[RequestParams], **options: Any
) -> Iterator[tuple[int, RequestOutput]]:
    """Each prompt's index and answer, as they finish. The `options` are for the servers' `answer`.

    A prompt whose schema the server refuses gets an answer with that `error`, as in our own engine.
    """
    luck = random.Random(settings[0].seed)
    seeds = [luck.getrandbits(31) for _ in prompts]

    def ask(server: AnswerServer, index: int) -> RequestOutput:
        prompt = with_images(list(map(int, prompts[index])), images_of(prompts[index]))
        try:
            return server.answer(prompt, settings[index], seeds[index], **options)
        except RequestRefused as error:
            if not settings[index].schema:
                raise
            return RequestOutput(prompt, finish="error", error=error)

    return pool.each(ask, len(prompts))


def _is_target(card: dict[str, Any], info: TargetInfo) -> bool:
    """A card's `root` is the model's own name, and so outranks an alias."""
    return info.is_named(str(card.get("root") or card["id"]))
