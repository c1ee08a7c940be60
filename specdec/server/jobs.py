"""From the body of an API request to the engine's requests, or to the reason for refusing it."""

import hashlib
import json
import time
import uuid
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import BaseModel, Field, StrictInt, ValidationError

from specdec.api import Model
from specdec.engine.options import with_options
from specdec.engine.requests import Request, RequestParams, require_room
from specdec.errors import SpecdecError
from specdec.limits import MOST_CHOICES
from specdec.prompts.chat import TooLong
from specdec.prompts.images import Access, with_images_read
from specdec.prompts.messages import UnusableRow, object_fields
from specdec.prompts.rows import read_row
from specdec.prompts.served import OptionResolver
from specdec.prompts.served_fields import OPTION_OF, read_served_fields
from specdec.server.bodies import parse_body

NOT_OFFERED = ("logprobs", "top_logprobs", "prompt_logprobs", "echo", "suffix", "audio")
LONGEST_MESSAGE = 1000
"""Of a refusal, which may quote what a client sent."""
SOME = Field(min_length=1, fail_fast=True)
"""A list is refused at its first wrong item, and not with an error for each."""
Ids = Annotated[list[StrictInt], Field(fail_fast=True)]
Limit = Annotated[StrictInt, Field(ge=1)] | None


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        if len(message) > LONGEST_MESSAGE:
            message = f"{message[: LONGEST_MESSAGE // 2]} ... {message[-LONGEST_MESSAGE // 2 :]}"
        super().__init__(message)
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": None, "code": code}}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(BaseModel):
    """The fields that the server itself reads. The others are read as those of a logged request are."""

    model: str | None = None
    n: Limit = None
    max_tokens: Limit = None
    max_completion_tokens: Limit = None
    seed: StrictInt | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    cache_salt: str | None = None


class ChatBody(Body):
    messages: Annotated[list[dict[str, Any]], SOME]


class TextBody(Body):
    prompt: str | Annotated[list[StrictInt], SOME] | Annotated[list[str], SOME] | Annotated[list[Ids], SOME]


@dataclass
class Job:
    """One API request. It has an engine request for each of its choices."""

    body: Body
    fields: dict[str, Any]
    """As they came."""
    requests: list[Request]
    tools: list[dict[str, Any]] | None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: float = field(default_factory=time.time)

    @property
    def choices_per_prompt(self) -> int:
        return self.body.n or 1

    @property
    def is_chat(self) -> bool:
        return isinstance(self.body, ChatBody)


class JobReader:
    """`drafting` has the settings that are the server's own. `name` is the one that it serves the target under."""

    def __init__(self, model: Model, drafting: RequestParams, name: str) -> None:
        self._engine, self._chat, self._drafting, self.name = model.engine, model.chat, drafting, name
        self._info = model.engine.target.info
        self._serving = OptionResolver(self._info, {}, as_served=True)
        self._longest = min(self._info.context, self._engine.options.cache_tokens or self._info.context)

    def read(self, data: bytes | bytearray, kind: type[Body]) -> Job:
        try:
            fields = parse_body(data)
            return self._job(kind.model_validate(fields), fields)
        except ValidationError as error:
            fault = error.errors()[0]
            place = fault["loc"][0] if fault["loc"] else "the body"
            raise ApiError(400, f"The request is wrong at {place}. {fault['msg']}.") from error
        except UnusableRow as reason:
            cause = reason.__cause__ if isinstance(reason.__cause__, SpecdecError) else None
            advice = f"The prompt cannot be used ({reason}). Send text, and images as data: URLs of up to 20 MiB."
            raise ApiError(400, str(cause or advice)) from reason
        except SpecdecError as error:
            raise ApiError(400, str(error)) from error
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.") from error

    def require_model(self, name: str | None) -> None:
        if name and name != self.name and not self._info.is_named(name):
            raise ApiError(
                404, f"The model {json.dumps(name[:200])} is not here. Ask for {self.name}.", "model_not_found"
            )

    def _job(self, body: Body, fields: dict[str, Any]) -> Job:
        self.require_model(body.model)
        served = read_served_fields({key: value for key, value in fields.items() if value is not None})
        asked = [name for name, value in served.items() if name not in OPTION_OF and value]
        if asked := asked + [name for name in NOT_OFFERED if fields.get(name)] + _not_neutral(fields):
            raise SpecdecError(f"This server does not offer {asked[0]} as it was asked for. Leave it out.")
        prompts, tools = self._prompts(body, fields)
        options, requests = self._serving.options(served), list[Request]()
        shared = with_options(self._drafting, options | {"seed": None if body.seed is None else body.seed % 2**63})
        salt = hashlib.sha256(body.cache_salt.encode()).hexdigest() if body.cache_salt else ""
        for ids in prompts:
            # OpenAI's text completions stop after 16 tokens unless they are told otherwise.
            room = max(1, self._longest - len(ids))
            most = min(options.get("max_new_tokens", room if isinstance(body, ChatBody) else 16), room)
            settings = replace(shared, max_new_tokens=most)
            self._engine.require_servable(ids, settings)
            for _ in range(body.n or 1):
                requests.append(Request(ids, settings, len(requests), salt=salt))
                self._engine.prepare(requests[-1])
        calls_off = "none" in (fields.get("tool_choice"), fields.get("function_call"))
        return Job(body, fields, requests, None if calls_off else tools)

    def _prompts(self, body: Body, fields: dict[str, Any]) -> tuple[list[list[int]], list[dict[str, Any]] | None]:
        given: Any = body.prompt if isinstance(body, TextBody) else ""
        texts = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        if len(texts) * (body.n or 1) > MOST_CHOICES:
            raise SpecdecError(f"A request may ask for {MOST_CHOICES} answers. Lower n, or send fewer prompts.")
        if isinstance(body, TextBody):
            special = fields.get("add_special_tokens")
            return [self._text_ids(text, special) if isinstance(text, str) else text for text in texts], None
        if len(fields["messages"]) > self._longest:
            raise TooLong(self._longest)
        prompt = read_row(as_whole(fields))
        for name, value in object_fields(prompt.request.get("mm_processor_kwargs")).items():
            # A size of a client's choosing could take all the memory.
            if not isinstance(value, bool) and value != self._chat.options.get(name):
                raise SpecdecError(f"A request may only switch the processor's options on or off. Leave out {name}.")
        prompt = with_images_read(prompt, [], Access()) if prompt.images else prompt
        return [self._chat.encode(prompt)], prompt.tools

    def _text_ids(self, text: str, special: bool | None) -> list[int]:
        ids = self._chat.tokenize(self._chat.require_short(text, self._longest), True, special)
        require_room(len(ids), self._info.context)  # Before the next prompt of a list is tokenised.
        return ids


def _not_neutral(fields: dict[str, Any]) -> list[str]:
    """Name the fields that this server takes only at a value that asks for nothing."""
    neutral = {"function_call": ("auto", "none"), "best_of": (1, fields.get("n"))}
    return [name for name, values in neutral.items() if fields.get(name) not in (None, *values)]


def as_whole(fields: dict[str, Any]) -> dict[str, Any]:
    """In a log, a last message of the assistant's is the answer. In a request, it is part of the prompt."""
    return {"add_generation_prompt": not fields.get("continue_final_message")} | fields
