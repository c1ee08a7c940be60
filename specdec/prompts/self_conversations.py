"""Turn some `self` prompts into long conversations, with system prompts, earlier turns, documents and tools.

Writing a token costs far more than reading one. So the target writes a small pool of exchanges, and all the
conversations are put together from that pool.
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
from specdec.prompts.self_prompts import PLACEHOLDER, Served, fill_slots, read_openings
from specdec.prompts.sources import PromptSet

SHORTEST = 256
"""Lengths are spread evenly on a logarithmic scale, from this many tokens to the limit."""
ANSWER_TOKENS, FEWEST_EXCHANGES = 192, 16
CALL_ID = "call00001"
"""Mistral's templates want nine letters or digits."""


class SelfTurn(NamedTuple):
    request: str
    answer: str


def mean_length(longest: int) -> float:
    """The mean of the lengths that conversations aim at, in tokens."""
    return longest if longest <= SHORTEST else (longest - SHORTEST) / math.log(longest / SHORTEST)


def with_conversations(
    engine: Engine | Served, chat: Chat, found: PromptSet, share: float, longest: int, seed: int, batch_tokens: int
) -> PromptSet:
    """These prompts, of which `share` have become conversations of up to `longest` tokens."""
    rng, prompts = random.Random(seed), list(found.prompts)
    if not (chosen := rng.sample(range(len(prompts)), round(share * len(prompts)))):
        return found
    composer = Composer(chat, rng)
    # Twice what the longest conversation can hold, so that none repeats itself. A third of them are articles.
    count = max(FEWEST_EXCHANGES, 2 * longest // ANSWER_TOKENS)
    requests = [each.messages[0]["content"] for each in rng.sample(prompts, min(len(prompts), 2 * count // 3))]
    requests += [composer.phrase("articles") for _ in range(count - len(requests))]
    pool = _answer(engine, chat, requests, rng.getrandbits(62), batch_tokens)
    for index in chosen:
        length = longest * min(1, SHORTEST / longest) ** rng.random()
        prompts[index] = composer.conversation(prompts[index], pool, length)
    return replace(found, prompts=prompts)


def _answer(
    engine: Engine | Served, chat: Chat, requests: Sequence[str], seed: int, batch_tokens: int
) -> list[SelfTurn]:
    prompts = [chat.encode(Prompt([_said("user", request)])) for request in requests]
    rows = max(1, batch_tokens // (max(map(len, prompts)) + ANSWER_TOKENS))
    answers = engine.generate(prompts, RequestParams(ANSWER_TOKENS, None, Sampling(0.7, top_k=40), seed, rows))
    texts = (chat.final_text(answer.token_ids).strip() for answer in answers)
    return [SelfTurn(request, text) for request, text in zip(requests, texts, strict=True) if text]


class Composer:
    """Uses only what the target's chat template can show: not every one has a place for a system prompt or tools."""

    def __init__(self, chat: Chat, rng: random.Random) -> None:
        self._chat, self._rng, self._words = chat, rng, read_openings()["words"]
        self._frames = yaml.safe_load(files(__package__).joinpath("conversations.yaml").read_bytes())
        self._tools = [_tool(name, *rest) for name, rest in self._frames["tools"].items()]
        question = _said("user", "?")
        self._has_system = self._shows(PLACEHOLDER, Prompt([_said("system", PLACEHOLDER), question]))
        marks = (f"{PLACEHOLDER}-QUERY", f"{PLACEHOLDER}-RESULT", self._tools[-1]["function"]["name"])
        searched = Prompt([question, *self._search(*marks[:2])], tools=self._tools)
        has_tools = "tools" in str(chat.tokenizer.chat_template) and all(self._shows(mark, searched) for mark in marks)
        self._forms = ["turns", "documents", *["tools"] * has_tools]

    def phrase(self, kind: str) -> str:
        return fill_slots(self._rng.choice(self._frames[kind]), self._words, self._rng)

    def conversation(self, prompt: Prompt, pool: Sequence[SelfTurn], length: float) -> Prompt:
        """A conversation around this request, with as much of the pool as fits in `length` tokens."""
        rng, request = self._rng, prompt.messages[0]["content"]
        form, goes_on = rng.choice(self._forms), rng.random() < 0.5
        instructed = self._has_system and rng.random() < 0.7
        rules = dict.fromkeys(self.phrase("rules") for _ in range(rng.randint(0, 5)))
        system = [_said("system", " ".join([self.phrase("roles"), *rules]))] * instructed
        tools = [self._tools[0], *rng.sample(self._tools[1:], rng.randint(0, 3))] if form == "tools" else None
        # Half of the conversations end with a question about what came before, and half with a new request.
        last = self.phrase("follow_ups" if form == "turns" else "document_questions") if goes_on else request
        lead, in_system = self.phrase("document_leads"), instructed and rng.random() < 0.5

        def compose(used: Sequence[SelfTurn]) -> Prompt:
            documents = "\n\n".join(each.answer for each in used)
            if form == "tools":
                messages = [*system, _said("user", request), *self._search(request, documents)]
            elif form == "turns":
                turns = [_said(*turn) for each in used for turn in zip(("user", "assistant"), each, strict=True)]
                messages = [*system, *turns, _said("user", last)]
            elif in_system:
                messages = [_said("system", f"{system[0]['content']}\n\n{lead}\n\n{documents}"), _said("user", last)]
            else:
                messages = [*system, _said("user", f"{lead}\n\n{documents}\n\n{last}")]
            return Prompt(messages, prompt.category, tools)

        others = [each for each in rng.sample(pool, len(pool)) if each.request != request]
        counts = range(1, len(others) + 1)
        fitting = bisect_right(counts, length, key=lambda count: len(self._chat.encode(compose(others[:count]))))
        return compose(others[:fitting]) if fitting else prompt

    def _search(self, query: str, result: str) -> list[Message]:
        function = {"name": self._tools[0]["function"]["name"], "arguments": {"query": query}}
        call = _said("assistant", "") | {"tool_calls": [{"id": CALL_ID, "type": "function", "function": function}]}
        return [call, _said("tool", result) | {"tool_call_id": CALL_ID}]

    def _shows(self, text: str, prompt: Prompt) -> bool:
        try:
            return text in self._chat.text(prompt)
        except SpecdecError:
            return False


def _said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _tool(name: str, description: str, parameter: str) -> dict[str, Any]:
    properties = {parameter: {"type": "string", "description": f"The {parameter}."}}
    parameters = {"type": "object", "properties": properties, "required": [parameter]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
