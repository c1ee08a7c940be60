"""The HTTP request and response formats of a running engine. Sending is left to `clients`."""

import json
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

from specdec.engine.requests import RequestParams


class UnfinishedRequest(Exception):
    """The server aborted a request, which is worth retrying."""


class HttpRequest(NamedTuple):
    """A POST request: its path below the server's URL, and its JSON body."""

    path: str
    body: dict[str, Any]


class TimedReply(NamedTuple):
    """A streamed completion, with its latencies."""

    text: str
    tokens: int
    """The number of output tokens."""
    first_seconds: float
    """The time to the first token."""
    seconds: float
    """The time to the last token."""
    drafted: int = 0
    """The number of draft tokens, if the response reports it."""
    accepted: int = 0
    """The number of accepted draft tokens, if the response reports it."""


class ServerApi:
    """vLLM's OpenAI-compatible API. A subclass overrides what its engine does differently.

    There are two kinds of request. A timed request is streamed, for `specdec eval --server`. A
    token request sends and receives token ids, to generate training data.
    """

    title: ClassVar[str]
    """The engine's name in reports."""
    owned_by: ClassVar[str | None] = None
    """The `owned_by` of the models that its `/v1/models` lists, if that identifies the engine."""
    takes_token_ids: ClassVar[bool] = True
    """Whether the prompt of a timed request may be token ids."""
    returns_image_tokens: ClassVar[bool] = True
    """Whether a token request may go to its chat endpoint, as a prompt with images must."""
    normal_finish_reasons: ClassVar[tuple[str, ...]] = ("stop", "length", "eos", "word", "limit")
    """The finish reasons of a token request that stopped by itself or reached its limit.

    The default has llama-server's too, since an unknown server may be a proxy in front of it.
    """
    has_metrics: ClassVar[bool] = True
    """Whether it has a Prometheus page that counts rounds. If not, its responses are summed."""
    metrics_hint: ClassVar[str] = ""
    """How to start it so that it has that page, as the words after "Start"."""
    counter_names: ClassVar[Mapping[str, str]] = {}
    """Its Prometheus counters, without their prefix, and the keys of `Counters.totals` for them."""
    exact_counter_limit: ClassVar[int | None] = None
    """The value from which on that page rounds its counters, if it does."""
    reloads_model: ClassVar[bool] = False
    """Whether it reloads the model when drafting is switched on or off."""
    dialect: ClassVar[str] = "vllm"
    """Whose names it uses for sampling parameters: a key of `OptionSpec.api_names`."""
    openai_prefix: ClassVar[str] = "v1"
    """The path under which it has the OpenAI endpoints that timed requests use."""
    event_prefix: ClassVar[bytes] = b"data:"
    """The prefix of the lines in a streamed response that carry JSON."""

    def probe(self, get_json: Callable[[str], Any]) -> bool:
        """Return whether a server that `owned_by` does not identify runs this engine.

        `get_json` fetches a path from the server, and returns None if that fails.
        """
        return False

    def sampler_fields(self, params: RequestParams) -> dict[str, Any]:
        """Return the numeric sampling parameters and penalties, under this engine's names.

        Neutral values are included, because engines have defaults of their own.
        """
        return params.api_fields(self.dialect)

    def request_fields(self, params: RequestParams, for_tokens: bool = False) -> dict[str, Any]:
        """Return the body fields for sampling, logit bias, stop conditions and the JSON schema.

        They are for a timed request, or with `for_tokens` for a token request.
        """
        fields = self.sampler_fields(params)
        if for_tokens:
            fields["top_k"] = fields["top_k"] or -1
        if logit_bias := params.adjustments.logit_bias:
            fields["logit_bias"] = {str(token): bias for token, bias in logit_bias}
        if params.stop:
            fields["stop"] = list(params.stop)
        if params.stop_tokens == ():
            fields["ignore_eos"] = True
        elif params.stop_tokens:
            fields["stop_token_ids"] = list(params.stop_tokens)
        if params.schema:
            fields |= self.schema_fields(params.schema, for_tokens)
        return fields

    def schema_fields(self, schema: str, for_tokens: bool) -> dict[str, Any]:
        """Return the body fields that constrain the output to `schema`, which is JSON text."""
        json_schema = {"name": "answer", "schema": json.loads(schema)}
        return {"response_format": {"type": "json_schema", "json_schema": json_schema}}

    def token_request(
        self, model: str, prompt_ids: list[int], max_tokens: int, params: RequestParams, seed: int
    ) -> HttpRequest:
        """Build a request that completes `prompt_ids` and returns the output as token ids."""
        body = {"model": model, "prompt": prompt_ids, "max_tokens": max_tokens, "seed": seed}
        body |= {"return_token_ids": True, **self.request_fields(params, for_tokens=True)}
        return HttpRequest("v1/completions", body)

    def chat_token_request(
        self, model: str, chat: Mapping[str, Any], max_tokens: int, params: RequestParams, seed: int
    ) -> HttpRequest:
        """Build a token request for the chat endpoint, from the messages and options in `chat`."""
        body = {"max_tokens": max_tokens, "return_token_ids": True}
        body |= self.request_fields(params, for_tokens=True)
        return HttpRequest("v1/chat/completions", {**body, **chat, "seed": seed, "model": model})

    def output_token_ids(self, response: Any) -> Any:
        """Return the output token ids in the response to a token request."""
        return response["choices"][0]["token_ids"]

    def finish_reason(self, response: Any) -> Any:
        """Return the finish reason in the response to a token request, in the engine's words."""
        return response["choices"][0].get("finish_reason", "stop")

    def require_supported(self, params: RequestParams) -> None:
        """Raise a `SpecdecError` if a timed request has a parameter that the engine ignores."""

    def timed_request(
        self,
        model: str,
        prompt: Mapping[str, Any],
        params: RequestParams,
        cache_salt: str,
        drafting: bool,
    ) -> HttpRequest:
        """Build a streamed request for `prompt`, which has the field `prompt` or `messages`.

        Requests share cached prefixes only if they share a `cache_salt`. `drafting=False` asks
        for plain decoding, which only has an effect where an engine can switch it per request.
        """
        body = {
            **prompt,
            "model": model,
            "max_tokens": params.max_new_tokens,
            "seed": params.seed,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self.request_fields(params),
            "cache_salt": cache_salt,
            "cache_prompt": False,
        }
        endpoint = "chat/completions" if "messages" in prompt else "completions"
        return HttpRequest(f"{self.openai_prefix}/{endpoint}", body)

    def read_stream(self, events: Iterable[dict[str, Any]], start: float) -> TimedReply:
        """Collect and time the `events` of a timed request, which was sent at `start`.

        `start` is a `time.perf_counter` value. Raises `UnfinishedRequest` if the server aborts
        the request, and `ValueError` if the stream ends early.
        """
        pieces = []
        arrivals = []
        num_tokens = None
        draft_counts = (0, 0)
        for event in events:
            num_tokens = (event.get("usage") or {}).get("completion_tokens", num_tokens)
            draft_counts = self.update_draft_counts(draft_counts, event)
            for choice in event["choices"]:
                finish_reason = choice.get("finish_reason")
                if finish_reason in ("abort", "error"):
                    raise UnfinishedRequest(f"it ended with '{finish_reason}'")
                piece = _choice_text(choice)
                # A chat's first delta carries only the role, and is not a token.
                if piece or "delta" not in choice or finish_reason:
                    pieces.append(piece)
                    arrivals.append(time.perf_counter() - start)
        if num_tokens is None or not arrivals:
            raise ValueError("the completion broke off")
        return TimedReply("".join(pieces), num_tokens, arrivals[0], arrivals[-1], *draft_counts)

    def update_draft_counts(
        self, counts: tuple[int, int], event: Mapping[str, Any]
    ) -> tuple[int, int]:
        """Return a response's (drafted, accepted) token `counts` after one more streamed event."""
        return counts


def _choice_text(choice: Mapping[str, Any]) -> str:
    """Return the text that a streamed choice adds, including reasoning and tool-call arguments."""
    if "delta" not in choice:
        return choice["text"]
    delta = choice["delta"]
    reasoning = delta.get("reasoning") or delta.get("reasoning_content")
    calls = delta.get("tool_calls") or ()
    arguments = [call.get("function", {}).get("arguments") for call in calls]
    return "".join(filter(None, [reasoning, delta.get("content"), *arguments]))
