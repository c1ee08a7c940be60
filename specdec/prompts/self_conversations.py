"""Expand `self` prompts into long conversations, with system prompts, turns, documents and tools.

Decoding a token costs far more than prefilling one. So the target generates a small pool of
exchanges, and all the conversations are assembled from that pool.
"""

import math
import random
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from typing import Any, NamedTuple

import yaml

from specdec.engine.engine import Engine
from specdec.engine.requests import RequestParams
from specdec.errors import SpecdecError
from specdec.ops.sampling import Sampling
from specdec.prompts.chat import Chat
from specdec.prompts.messages import Message
from specdec.prompts.rows import Prompt
from specdec.prompts.self_prompts import PLACEHOLDER, RemoteGenerator, fill_slots, read_openings
from specdec.prompts.sources import PromptSet

MIN_LENGTH = 256
"""Conversation lengths are log-uniform, from this many tokens to the limit."""
COMPLETION_TOKENS = 192
MIN_POOL_SIZE = 16
TOOL_CALL_ID = "call00001"
"""Mistral's templates require an id of nine letters or digits."""


class SelfTurn(NamedTuple):
    """A request with the target's completion, as material for conversations."""

    request: str
    completion: str


def mean_length(max_length: int) -> float:
    """Return the mean length, in tokens, that conversations of up to `max_length` aim at."""
    if max_length <= MIN_LENGTH:
        return max_length
    return (max_length - MIN_LENGTH) / math.log(max_length / MIN_LENGTH)


def with_conversations(
    engine: Engine | RemoteGenerator,
    chat: Chat,
    prompt_set: PromptSet,
    share: float,
    max_length: int,
    seed: int,
    batch_tokens: int,
) -> PromptSet:
    """Return the prompts, with a random `share` expanded to conversations of up to `max_length`.

    `max_length` is in tokens. `engine` generates the turns and documents that fill them.
    """
    rng = random.Random(seed)
    prompts = list(prompt_set.prompts)
    indices = rng.sample(range(len(prompts)), round(share * len(prompts)))
    if not indices:
        return prompt_set
    composer = ConversationComposer(chat, rng)

    # The pool is twice what the longest conversation can hold, so that none repeats itself.
    # A third of it is articles.
    pool_size = max(MIN_POOL_SIZE, 2 * max_length // COMPLETION_TOKENS)
    pool_prompts = rng.sample(prompts, min(len(prompts), 2 * pool_size // 3))
    requests = [prompt.messages[0]["content"] for prompt in pool_prompts]
    requests += [composer.sample_phrase("articles") for _ in range(pool_size - len(requests))]
    pool = _generate_pool(engine, chat, requests, rng.getrandbits(62), batch_tokens)

    for index in indices:
        length = max_length * min(1, MIN_LENGTH / max_length) ** rng.random()
        prompts[index] = composer.compose(prompts[index], pool, length)
    return replace(prompt_set, prompts=prompts)


def _generate_pool(
    engine: Engine | RemoteGenerator,
    chat: Chat,
    requests: Sequence[str],
    seed: int,
    batch_tokens: int,
) -> list[SelfTurn]:
    """Sample a completion for each request, and return the pairs whose completion has text."""
    prompts = [chat.encode(Prompt([_message("user", request)])) for request in requests]
    batch_size = max(1, batch_tokens // (max(map(len, prompts)) + COMPLETION_TOKENS))
    params = RequestParams(COMPLETION_TOKENS, None, Sampling(0.7, top_k=40), seed, batch_size)
    outputs = engine.generate(prompts, params)
    texts = [chat.final_text(output.token_ids).strip() for output in outputs]
    return [SelfTurn(request, text) for request, text in zip(requests, texts, strict=True) if text]


class ConversationComposer:
    """Builds random conversations, with a system prompt or tools only if the template has them."""

    def __init__(self, chat: Chat, rng: random.Random) -> None:
        self._chat = chat
        self._rng = rng
        self._words = read_openings()["words"]
        self._phrases = yaml.safe_load(
            files(__package__).joinpath("conversations.yaml").read_bytes()
        )
        self._tools = [_tool(name, *details) for name, details in self._phrases["tools"].items()]
        """The first is the search tool."""
        system_probe = Prompt([_message("system", PLACEHOLDER), _message("user", "?")])
        self._supports_system = self._renders(PLACEHOLDER, system_probe)
        self._layouts = ["turns", "documents"]
        if self._supports_tools():
            self._layouts.append("tools")

    def sample_phrase(self, kind: str) -> str:
        """Return a random phrase from a section of conversations.yaml, with its slots filled."""
        return fill_slots(self._rng.choice(self._phrases[kind]), self._words, self._rng)

    def compose(self, prompt: Prompt, pool: Sequence[SelfTurn], length: float) -> Prompt:
        """Build a conversation around `prompt`, with as much of `pool` as fits in `length` tokens.

        The pool's exchanges become earlier turns, documents or a search tool's result. If none
        fits, `prompt` is returned unchanged.
        """
        rng = self._rng
        request = prompt.messages[0]["content"]
        layout = rng.choice(self._layouts)
        # Half of the conversations end with a question about what came before, and half with a
        # new request.
        refers_back = rng.random() < 0.5
        has_system = self._supports_system and rng.random() < 0.7
        rules = dict.fromkeys(self.sample_phrase("rules") for _ in range(rng.randint(0, 5)))
        system_text = " ".join([self.sample_phrase("roles"), *rules])
        system = [_message("system", system_text)] if has_system else []
        tools = None
        if layout == "tools":
            tools = [self._tools[0], *rng.sample(self._tools[1:], rng.randint(0, 3))]
        question = request
        if refers_back:
            kind = "follow_ups" if layout == "turns" else "document_questions"
            question = self.sample_phrase(kind)
        lead = self.sample_phrase("document_leads")
        documents_in_system = has_system and rng.random() < 0.5

        def build(exchanges: Sequence[SelfTurn]) -> Prompt:
            """Return the conversation that holds these exchanges, in the chosen layout."""
            documents = "\n\n".join(exchange.completion for exchange in exchanges)
            messages = list(system)
            if layout == "tools":
                messages.append(_message("user", request))
                messages += self._search_messages(request, documents)
            elif layout == "turns":
                for exchange in exchanges:
                    messages.append(_message("user", exchange.request))
                    messages.append(_message("assistant", exchange.completion))
                messages.append(_message("user", question))
            elif documents_in_system:
                messages = [_message("system", f"{system_text}\n\n{lead}\n\n{documents}")]
                messages.append(_message("user", question))
            else:
                messages.append(_message("user", f"{lead}\n\n{documents}\n\n{question}"))
            return Prompt(messages, prompt.category, tools)

        shuffled = rng.sample(pool, len(pool))
        candidates = [exchange for exchange in shuffled if exchange.request != request]

        def tokens_with(num_exchanges: int) -> int:
            """Return the conversation's length in tokens if it holds so many of the candidates."""
            return len(self._chat.encode(build(candidates[:num_exchanges])))

        num_fitting = bisect_right(range(1, len(candidates) + 1), length, key=tokens_with)
        return build(candidates[:num_fitting]) if num_fitting else prompt

    def _search_messages(self, query: str, result: str) -> list[Message]:
        """Return an assistant message that calls the search tool, and the tool's reply."""
        function = {"name": self._tools[0]["function"]["name"], "arguments": {"query": query}}
        call = {"id": TOOL_CALL_ID, "type": "function", "function": function}
        return [
            _message("assistant", "") | {"tool_calls": [call]},
            _message("tool", result) | {"tool_call_id": TOOL_CALL_ID},
        ]

    def _supports_tools(self) -> bool:
        """Return whether the chat template renders tool definitions, calls and results."""
        if "tools" not in str(self._chat.tokenizer.chat_template):
            return False
        query = f"{PLACEHOLDER}-QUERY"
        result = f"{PLACEHOLDER}-RESULT"
        uncalled_tool = self._tools[-1]["function"]["name"]
        messages = [_message("user", "?"), *self._search_messages(query, result)]
        probe = Prompt(messages, tools=self._tools)
        return all(self._renders(text, probe) for text in (query, result, uncalled_tool))

    def _renders(self, text: str, prompt: Prompt) -> bool:
        """Return whether the chat template accepts `prompt`, and its output contains `text`."""
        try:
            return text in self._chat.text(prompt)
        except SpecdecError:
            return False


def _message(role: str, content: str) -> Message:
    """Build a chat message."""
    return {"role": role, "content": content}


def _tool(name: str, description: str, parameter: str) -> dict[str, Any]:
    """Return the OpenAI definition of a tool that has one required string parameter."""
    properties = {parameter: {"type": "string", "description": f"The {parameter}."}}
    parameters = {"type": "object", "properties": properties, "required": [parameter]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}
