"""Answers from a serving engine. Token ids go in and come out, so nothing is tokenised twice."""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple

import httpx
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_random_exponential

from specdec.decoder.requests import Answer, Settings
from specdec.errors import SpecdecError, first_line
from specdec.serving.client import KEY_VARIABLE, key_headers
from specdec.target.info import TargetInfo

ATTEMPTS, FIRST_WAIT, LONGEST_WAIT = 6, 0.5, 30
PASSING_FAULTS = {408, 429, 500, 502, 503, 504}
TIMEOUT = httpx.Timeout(3600, connect=10)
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
        if not re.match(r"https?://\w|https?://\[", url):
            raise SpecdecError(f"The server '{url}' is not a URL. Write it as http://HOST:PORT.")
        self.url = url.rstrip("/").removesuffix("/v1")
        with self._client() as client:
            served = self._request(client, "v1/models", None, lambda reply: {m["id"]: m for m in reply["data"]})
        found = [name for name, card in served.items() if (name == model if model else _is_target(card, info))]
        if not found:
            raise SpecdecError(
                f"The server {url} serves {', '.join(served) or 'no model'}, not {model or info.name}. Serve the "
                "target; if it has another name there, give that as data.server_model."
            )
        self.model, self.dialect = found[0], DIALECTS.get(served[found[0]].get("owned_by"), OPENAI)

    def _client(self) -> httpx.Client:
        limits = httpx.Limits(max_connections=self.concurrency)
        return httpx.Client(headers=key_headers(), timeout=TIMEOUT, limits=limits)

    def answer(self, prompts: Sequence[Any], settings: Settings) -> Iterator[tuple[int, Answer]]:
        """Each prompt's index and answer, as they finish."""
        seeds, pool = random.Random(settings.seed), ThreadPoolExecutor(self.concurrency)
        with self._client() as client:
            try:
                asked = {
                    pool.submit(self._ask, client, list(map(int, prompt)), settings, seeds.getrandbits(31)): index
                    for index, prompt in enumerate(prompts)
                }
                for future in as_completed(asked):
                    yield asked[future], future.result()
            finally:
                pool.shutdown(wait=False, cancel_futures=True)

    def _ask(self, client: httpx.Client, prompt: list[int], settings: Settings, seed: int) -> Answer:
        sampling, count = settings.sampling, min(settings.max_new_tokens, self.info.context - len(prompt))
        keys = {"temperature": sampling.temperature, "top_k": sampling.top_k or -1, "top_p": sampling.top_p or 1.0}
        body = self.dialect.body(prompt, count, keys | {"min_p": 0, "seed": seed, "model": self.model})
        tokens = self._request(client, self.dialect.path, body, lambda reply: [*self.dialect.tokens(reply)])
        if not tokens or not all(isinstance(token, int) and 0 <= token < self.info.vocab_size for token in tokens):
            raise SpecdecError(
                f"The server {self.url} answered with no tokens, or with some that {self.info.name} lacks. "
                "Check that it serves that model."
            )
        return Answer(prompt, tokens[:count], finish="length" if len(tokens) >= count else "stop")

    def _request(self, client: httpx.Client, path: str, body: Any, read: Callable[[Any], Any]) -> Any:
        url = f"{self.url}/{path}"
        retrying = Retrying(
            retry=retry_if_exception(_may_pass),
            stop=stop_after_attempt(ATTEMPTS if body else 2),
            wait=wait_random_exponential(FIRST_WAIT, LONGEST_WAIT),
            reraise=True,
        )
        try:
            return read(
                retrying(lambda: client.request("POST" if body else "GET", url, json=body).raise_for_status()).json()
            )
        except httpx.HTTPStatusError as error:
            status = error.response.status_code
            remedy = f"Set {KEY_VARIABLE} to its key" if status in (401, 403) else "Check the server's log"
            raise SpecdecError(
                f"{url} answered {status}: {error.response.text[:300].strip()}. {remedy}, and rerun."
            ) from error
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise SpecdecError(f"{url} cannot be reached: {first_line(error)}. Start the server, and rerun.") from error
        except (ValueError, LookupError, TypeError) as error:
            raise SpecdecError(
                f"The reply of {url} lacks the {'token ids' if body else 'list of models'}. "
                "Use a recent vLLM, SGLang or llama-server, with no proxy that drops fields."
            ) from error


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in PASSING_FAULTS
    return isinstance(error, httpx.TransportError)


def _is_target(card: dict[str, Any], info: TargetInfo) -> bool:
    """By the last part of the name, since a server may hold a local copy or a GGUF file. `root` outranks an alias."""
    served, wanted = str(card.get("root") or card["id"]), info.adapter.name if info.adapter else info.name
    return len({FILE_DETAILS.sub("", name.rstrip("/").rpartition("/")[2].lower()) for name in (served, wanted)}) == 1
