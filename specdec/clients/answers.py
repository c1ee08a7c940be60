"""Answers from a serving engine. Token ids go in and come out, so nothing is tokenised twice."""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from typing import Any, NamedTuple

import httpx
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_random_exponential

from specdec.clients.connection import Connection
from specdec.engine.requests import Answer, Settings
from specdec.errors import SpecdecError
from specdec.target.info import TargetInfo

ATTEMPTS, FIRST_WAIT, LONGEST_WAIT = 6, 0.5, 30
PASSING_FAULTS = {408, 429, 500, 502, 503, 504}
REPLY_SECONDS = 3600
"""A request may queue behind a whole shard of others."""
FILE_DETAILS = re.compile(r"([-._](b?f(p?)(16|32)|i?q\d\w*|gguf))+$")


class Dialect(NamedTuple):
    """Where an engine takes and gives token ids. Every sampler is named, as engines have defaults of their own."""

    path: str
    body: Callable[[list[int], int, dict[str, Any]], dict[str, Any]]
    """Given the prompt, the most new tokens, and `temperature`, `top_k`, `top_p`, `min_p` and `seed`."""
    tokens: Callable[[Any], Any]


OPENAI = Dialect(
    "v1/completions",
    lambda ids, count, keys: {
        "prompt": ids,
        "max_tokens": count,
        "repetition_penalty": 1,
        "return_token_ids": True,
        **keys,
    },
    lambda reply: reply["choices"][0]["token_ids"],
)
DIALECTS = {
    "llamacpp": Dialect(
        "completion",
        lambda ids, count, keys: {
            **keys,
            **{"prompt": ids, "n_predict": count, "return_tokens": True, "samplers": ["temperature", "top_k", "top_p"]},
        },
        lambda reply: reply["tokens"],
    ),
    "sglang": Dialect(
        "generate",
        lambda ids, count, keys: {
            "input_ids": ids,
            "sampling_params": {name: keys[name] for name in ("temperature", "top_k", "top_p", "min_p")}
            | {"max_new_tokens": count, "repetition_penalty": 1},
        },
        lambda reply: reply["output_ids"][-reply["meta_info"]["completion_tokens"] :],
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
        self.model, self.dialect = found[0], DIALECTS.get(served[found[0]].get("owned_by", ""), OPENAI)

    def answer(self, prompts: Sequence[Any], settings: Settings) -> Iterator[tuple[int, Answer]]:
        """Each prompt's index and answer, as they finish."""
        seeds, pool = random.Random(settings.seed), ThreadPoolExecutor(self.concurrency)
        with closing(Connection(self._address, REPLY_SECONDS)) as connection:
            try:
                asked = {
                    pool.submit(self._ask, connection, list(map(int, prompt)), settings, seeds.getrandbits(31)): index
                    for index, prompt in enumerate(prompts)
                }
                for future in as_completed(asked):
                    yield asked[future], future.result()
            finally:
                pool.shutdown(wait=False, cancel_futures=True)

    def _ask(self, connection: Connection, prompt: list[int], settings: Settings, seed: int) -> Answer:
        sampling, count = settings.sampling, min(settings.max_new_tokens, self.info.context - len(prompt))
        keys = {"temperature": sampling.temperature, "top_k": sampling.top_k or -1, "top_p": sampling.top_p or 1.0}
        body = self.dialect.body(prompt, count, keys | {"min_p": 0, "seed": seed, "model": self.model})
        retrying = Retrying(
            retry=retry_if_exception(_may_pass),
            stop=stop_after_attempt(ATTEMPTS),
            wait=wait_random_exponential(FIRST_WAIT, LONGEST_WAIT),
            reraise=True,
        )
        with connection.explaining_errors("token ids"):
            reply = retrying(lambda: connection.http.post(self.dialect.path, json=body).raise_for_status())
            tokens = list(self.dialect.tokens(reply.json()))
        if not tokens or not all(isinstance(token, int) and 0 <= token < self.info.vocab_size for token in tokens):
            raise SpecdecError(
                f"The server {self.url} answered with no tokens, or with some that {self.info.name} lacks. "
                "Check that it serves that model."
            )
        return Answer(prompt, tokens[:count], finish="length" if len(tokens) >= count else "stop")


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in PASSING_FAULTS
    return isinstance(error, httpx.TransportError)


def _is_target(card: dict[str, Any], info: TargetInfo) -> bool:
    """By the last part of the name, since a server may hold a local copy or a GGUF file. `root` outranks an alias."""
    served, wanted = str(card.get("root") or card["id"]), info.adapter.name if info.adapter else info.name
    return len({FILE_DETAILS.sub("", name.rstrip("/").rpartition("/")[2].lower()) for name in (served, wanted)}) == 1
