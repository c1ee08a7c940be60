"""`self` prompts: the target plays the user, and finishes requests that we begin for it."""

import logging
import random
import re
from collections.abc import Callable, Iterator, Sequence
from importlib.resources import files
from itertools import cycle, islice
from typing import Any, NamedTuple

import yaml

from specdec.engine.engine import Engine
from specdec.engine.requests import RequestOutput, RequestParams
from specdec.ops.sampling import Sampling
from specdec.prompts.chat import Chat
from specdec.prompts.rows import Prompt
from specdec.prompts.sources import BUILTIN, SELF, PromptSet, read_prompts
from specdec.support.terminal import progress_bar

log = logging.getLogger(__name__)

ATTEMPTS = 5
MAX_NEW_TOKENS = 48
PLACEHOLDER = "SPECDEC-REQUEST"
SLOT = re.compile(r"<(\w+?)(\d?)>")


class Served(NamedTuple):
    """A server, in place of our engine."""

    answer: Callable[[Sequence[Any], Sequence[RequestParams]], Iterator[tuple[int, RequestOutput]]]
    stop_tokens: tuple[int, ...]

    def generate(self, prompts: Sequence[list[int]], settings: RequestParams) -> list[RequestOutput]:
        answers = dict(self.answer(prompts, [settings] * len(prompts)))
        return [answers[index] for index in range(len(prompts))]


def write_prompts(engine: Engine | Served, chat: Chat, count: int, seed: int, batch_tokens: int = 16384) -> PromptSet:
    """`count` distinct prompts, spread over chat, math and code. None equals a `builtin` prompt."""
    prompts: list[Prompt] = []
    found = PromptSet(SELF, prompts)
    seen = {_fingerprint(prompt.messages[0]["content"]) for prompt in read_prompts(BUILTIN).prompts}
    rng = random.Random(seed)
    openings = _openings(rng)
    header = chat.render([{"role": "user", "content": PLACEHOLDER}]).partition(PLACEHOLDER)[0]
    # A request ends at its question mark or line break; waiting for the end of the turn mostly buys rambling.
    vocabulary = chat.tokenizer.batch_decode([[token] for token in range(len(chat.tokenizer))])
    ends = engine.stop_tokens if isinstance(engine, Served) else engine.target.stop_tokens
    stops = (*ends, *(token for token, text in enumerate(vocabulary) if {"?", "\n"} & set(text)))
    rough = 0
    with progress_bar(total=count, desc="Writing prompts", unit="prompt") as bar:
        for attempt in range(1, ATTEMPTS + 1):
            missing = count - len(prompts)
            begun = list(islice(openings, missing + (missing // 8 + 4) * (attempt - 1)))
            starts = [chat.tokenize(header + opening) for _, opening in begun]
            rows = max(1, batch_tokens // (max(map(len, starts)) + MAX_NEW_TOKENS))
            settings = RequestParams(MAX_NEW_TOKENS, None, Sampling(0.9, top_k=40), rng.getrandbits(62), rows, stops)
            for number, answer in _as_they_finish(engine, starts, settings):
                category, opening = begun[number]
                text, fault = _finish(opening, answer, chat)
                if _fingerprint(text) in seen:
                    found.skipped["repeated"] += 1
                elif fault and attempt < ATTEMPTS:
                    found.skipped[fault] += 1
                else:
                    rough += bool(fault)
                    seen.add(_fingerprint(text))
                    prompts.append(Prompt([{"role": "user", "content": text}], category))
                    bar.update()
                if len(prompts) == count:
                    break
            if len(prompts) == count:
                break
    if rough:
        log.warning(
            "The target writes poor prompts: %d that failed the filter were kept. Prefer a file of them.", rough
        )
    if len(prompts) < count:
        log.warning("The target wrote only %d distinct prompts of the %d asked for.", len(prompts), count)
    return found


def _as_they_finish(
    engine: Engine | Served, starts: list[list[int]], settings: RequestParams
) -> Iterator[tuple[int, RequestOutput]]:
    if isinstance(engine, Served):
        yield from enumerate(engine.generate(starts, settings))
        return
    engine.reserve(list(map(len, starts)), settings)
    yield from ((update.request.number, update.answer) for update in engine.stream(starts, settings) if update.finish)


def read_openings() -> dict[str, Any]:
    return yaml.safe_load(files(__package__).joinpath("openings.yaml").read_bytes())


def _openings(rng: random.Random) -> Iterator[tuple[str, str]]:
    """Endless (category, opening) pairs, the categories in turn."""
    grammar = read_openings()
    for category in cycle(grammar["openings"]):
        yield category, fill_slots(rng.choice(grammar["openings"][category]), grammar["words"], rng)


def fill_slots(template: str, words: dict[str, str], rng: random.Random) -> str:
    """Replace each <slot>. One with a digit, such as <name1>, keeps its value wherever it recurs."""
    chosen: dict[str, str] = {}

    def pick(slot: re.Match[str]) -> str:
        word = rng.choice(words[slot[1]].split(", "))
        if bounds := re.fullmatch(r"(\d+)\.\.(\d+)", word):
            word = str(rng.randint(int(bounds[1]), int(bounds[2])))
        return chosen.setdefault(slot[0], word) if slot[2] else word

    return SLOT.sub(pick, template)


def _finish(opening: str, answer: RequestOutput, chat: Chat) -> tuple[str, str | None]:
    """The request's text, and the reason to drop it, if there is one."""
    rest = chat.decode(answer.token_ids, after=answer.prompt_ids[-1:]).partition("\n")[0].rstrip()
    if answer.finish == "length":
        sentences = re.match(r".*[.!](?= )", rest)
        if sentences is None:
            return opening + rest, "unfinished"
        rest = sentences[0]
    words = rest.lower().split()
    if not re.search(r"\w", rest) or rest.endswith((":", ",")):
        return opening + rest, "unfinished"
    if "\ufffd" in rest or len(set(words)) < len(words) / 2:
        return opening + rest, "garbled"
    return opening + rest, None


def _fingerprint(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.lower()))
