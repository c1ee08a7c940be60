"""Generate completions on a serving engine, as token ids so that nothing is tokenised twice."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from specdec.clients.connection import ATTEMPTS, Connection, RequestRejected
from specdec.clients.pool import ServerPool
from specdec.engine.requests import RequestOutput, RequestParams
from specdec.errors import SpecdecError
from specdec.serving_engines.registry import api_for_owner
from specdec.serving_engines.server_api import HttpRequest, ServerApi, UnfinishedRequest
from specdec.support.images import images_of, with_images
from specdec.target.info import TargetInfo

RESPONSE_TIMEOUT_SECONDS = 3600
"""The timeout is long, because a request may queue behind a whole shard of others."""
MIN_ECHO_TOKENS = 4
"""A completion may begin with a shorter prompt than this by chance."""

ChatRequestBuilder = Callable[[list[int]], dict[str, Any]]
"""Given the token ids of a prompt with images, returns the chat request that renders to them."""


class CompletionClient:
    """A client that generates the target's completions on one server. Call `check` first.

    `model` is the server's name for the target. If it is None, the target's own name is sought.
    """

    attempts_if_down = ATTEMPTS
    """How many times a request is sent while the server is unreachable."""

    def __init__(self, url: str, info: TargetInfo, model: str | None) -> None:
        self.info = info
        self._requested_model = model
        self.connection = Connection(url, RESPONSE_TIMEOUT_SECONDS)
        self.url = self.connection.url
        self.model = ""
        """The name of the served model, which `check` sets."""
        self.card: dict[str, Any] = {}
        """That model's entry in `/v1/models`, which `check` sets."""
        self._api = ServerApi()

    @property
    def context(self) -> int:
        """The max model length: the target's, or the server's if that is shorter."""
        return min(
            self.info.max_model_len, self.card.get("max_model_len") or self.info.max_model_len
        )

    def check(self) -> None:
        """Find the target among the server's models, or raise a `SpecdecError`."""
        served = self.connection.list_models()
        if self._requested_model:
            matches = [name for name in served if name == self._requested_model]
        else:
            matches = [name for name, card in served.items() if _is_target(card, self.info)]
        if not matches:
            raise SpecdecError(
                f"The server {self.url} serves {', '.join(served) or 'no model'}, not "
                f"{self._requested_model or self.info.name}. Serve the target; if it has another "
                "name there, give that as data.server_model."
            )
        self.model = matches[0]
        self.card = served[self.model]
        # An unknown server gets the default format, which is vLLM's.
        self._api = api_for_owner(self.card.get("owned_by")) or ServerApi()

    def complete(
        self,
        prompt_ids: list[int],
        params: RequestParams,
        seed: int,
        chat_for: ChatRequestBuilder | None = None,
    ) -> RequestOutput:
        """Generate the completion of one prompt on the server.

        Token ids cannot carry images, so a prompt with images is sent as the chat request that
        `chat_for` builds. The server must then render it to the same token ids.
        """
        if not images_of(prompt_ids):
            request = self._token_request(prompt_ids, params, seed)
            return self._generate(request, prompt_ids, params)[0]
        if chat_for is None or not self._api.returns_image_tokens:
            raise SpecdecError(
                f"{self.url} cannot complete a prompt with images. Use vLLM, or leave out "
                "data.server."
            )
        chat = chat_for(prompt_ids)
        max_tokens = self._max_tokens(prompt_ids, params)
        request = self._api.chat_token_request(self.model, chat, max_tokens, params, seed)
        output, response = self._generate(request, prompt_ids, params)
        if response.get("prompt_token_ids") != prompt_ids:
            raise SpecdecError(
                f"The server {self.url} makes other tokens of a prompt with images than "
                f"{self.info.name} does here. Start it with the target's own chat template and "
                "processor, or leave out data.server."
            )
        return output

    def _max_tokens(self, prompt_ids: list[int], params: RequestParams) -> int:
        """Return `max_new_tokens`, cut to fit the max model length. Raise if no token fits."""
        max_tokens = min(params.max_new_tokens, self.context - len(prompt_ids))
        if max_tokens < 1:
            raise SpecdecError(
                f"A prompt has {len(prompt_ids)} tokens, and the server {self.url} takes "
                f"{self.context}. Start it with a longer context, and run again."
            )
        return max_tokens

    def _token_request(
        self, prompt_ids: list[int], params: RequestParams, seed: int
    ) -> HttpRequest:
        """Build the request that completes `prompt_ids`, in this server's format."""
        max_tokens = self._max_tokens(prompt_ids, params)
        return self._api.token_request(self.model, prompt_ids, max_tokens, params, seed)

    def _post(self, path: str, body: dict[str, Any]) -> Any:
        """POST `body` once, without retries, and return the JSON response."""
        return self.connection.http.post(path, json=body).raise_for_status().json()

    def _generate(
        self, request: HttpRequest, prompt_ids: list[int], params: RequestParams
    ) -> tuple[RequestOutput, Any]:
        """Send a token request with retries, and return the checked output and the raw response.

        The output is cut at the first stop token, and at the token limit.
        """

        def attempt() -> tuple[list[Any], Any]:
            response = self._post(request.path, request.body)
            finish_reason = self._api.finish_reason(response)
            if finish_reason not in self._api.normal_finish_reasons:
                raise UnfinishedRequest(f"it ended with '{finish_reason}'")
            return list(self._api.output_token_ids(response)), response

        token_ids, response = self.connection.with_retries(
            attempt, "token ids", attempts_if_down=self.attempts_if_down
        )
        max_tokens = self._max_tokens(prompt_ids, params)
        self._require_valid_output(token_ids, prompt_ids, max_tokens)
        token_ids = token_ids[:max_tokens]
        # llama-server ignores a request's own stop tokens, and generates past them.
        stop_tokens = params.stop_set or frozenset()
        for length, token in enumerate(token_ids, 1):
            if token in stop_tokens:
                return RequestOutput(prompt_ids, token_ids[:length], finish="stop"), response
        finish = "length" if len(token_ids) == max_tokens else "stop"
        return RequestOutput(prompt_ids, token_ids, finish=finish), response

    def _require_valid_output(
        self, token_ids: list[Any], prompt_ids: list[int], max_tokens: int
    ) -> None:
        """Reject an output that echoes the prompt, is empty, or has ids outside the vocabulary."""
        starts_with_prompt = token_ids[: len(prompt_ids)] == prompt_ids
        could_be_chance = len(prompt_ids) < MIN_ECHO_TOKENS and len(token_ids) <= max_tokens
        if starts_with_prompt and not could_be_chance:
            raise SpecdecError(
                f"The server {self.url} echoes the prompt in its completion. Turn that off, there "
                "or in its proxy."
            )
        vocab_size = self.info.vocab_size
        in_vocab = all(isinstance(token, int) and 0 <= token < vocab_size for token in token_ids)
        if not token_ids or not in_vocab:
            raise SpecdecError(
                f"The server {self.url} answered with no tokens, or with some that "
                f"{self.info.name} lacks. Check that it serves that model."
            )


def complete_all(
    pool: ServerPool[Any], prompts: Sequence[Any], settings: Sequence[RequestParams], **options: Any
) -> Iterator[tuple[int, RequestOutput]]:
    """Complete `prompts` on the pool's servers, and yield `(index, output)` as they finish.

    `settings` has each prompt's parameters, and the first one's seed determines every request's.
    `options` are passed to the servers' `complete`. If a server rejects a request that has a JSON
    schema, its output carries that `error`, as in specdec's own engine.
    """
    rng = random.Random(settings[0].seed)
    seeds = [rng.getrandbits(31) for _ in prompts]

    def complete(server: CompletionClient, index: int) -> RequestOutput:
        prompt_ids = with_images(list(map(int, prompts[index])), images_of(prompts[index]))
        try:
            return server.complete(prompt_ids, settings[index], seeds[index], **options)
        except RequestRejected as error:
            if not settings[index].schema:
                raise
            return RequestOutput(prompt_ids, finish="error", error=error)

    return pool.map_unordered(complete, len(prompts))


def _is_target(card: dict[str, Any], info: TargetInfo) -> bool:
    """Return whether a `/v1/models` entry is the target, judged by its `root` or else its `id`.

    `root` is the model's real name, while `id` may be an alias.
    """
    return info.matches_served_name(str(card.get("root") or card["id"]))
