"""Generate `self` prompts: the target plays the user, and completes requests that we begin."""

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
"""The most batches to generate. Each makes up for the prompts that the ones before it dropped."""
MAX_NEW_TOKENS = 48
PLACEHOLDER = "SPECDEC-REQUEST"
"""A marker that shows where the chat template puts a message's text."""
SLOT = re.compile(r"<(\w+?)(\d?)>")


class RemoteGenerator(NamedTuple):
    """Generates on a server, as a stand-in for an `Engine`."""

    stream: Callable[[Sequence[Any], Sequence[RequestParams]], Iterator[tuple[int, RequestOutput]]]
    """Takes prompts with their parameters, and yields (index, output) in any order."""
    stop_tokens: tuple[int, ...]

    def generate(self, prompts: Sequence[list[int]], params: RequestParams) -> list[RequestOutput]:
        """Generate a completion for each prompt, and return them in the prompts' order."""
        outputs = dict(self.stream(prompts, [params] * len(prompts)))
        return [outputs[index] for index in range(len(prompts))]


def sample_self_prompts(
    engine: Engine | RemoteGenerator, chat: Chat, count: int, seed: int, batch_tokens: int = 16384
) -> PromptSet:
    """Have the target generate `count` distinct user prompts, evenly over chat, math and code.

    None equals a `builtin` prompt. Unfinished and garbled ones are retried, and kept only in the
    last attempt. If too few are distinct, fewer are returned. `batch_tokens` bounds a batch.
    """
    prompts: list[Prompt] = []
    prompt_set = PromptSet(SELF, prompts)
    builtin_prompts = read_prompts(BUILTIN).prompts
    seen = {_fingerprint(prompt.messages[0]["content"]) for prompt in builtin_prompts}
    rng = random.Random(seed)
    openings = _sample_openings(rng)
    user_header = chat.render([{"role": "user", "content": PLACEHOLDER}]).partition(PLACEHOLDER)[0]
    stop_tokens = _request_stop_tokens(engine, chat)
    sampling = Sampling(0.9, top_k=40)
    num_flawed = 0
    with progress_bar(total=count, desc="Writing prompts", uneven=True) as bar:
        for attempt in range(1, ATTEMPTS + 1):
            num_missing = count - len(prompts)
            num_spare = (num_missing // 8 + 4) * (attempt - 1)
            batch = list(islice(openings, num_missing + num_spare))
            prefixes = [chat.tokenize(user_header + opening) for _, opening in batch]
            batch_size = max(1, batch_tokens // (max(map(len, prefixes)) + MAX_NEW_TOKENS))
            batch_seed = rng.getrandbits(62)
            params = RequestParams(
                MAX_NEW_TOKENS, None, sampling, batch_seed, batch_size, stop_tokens
            )
            for index, output in _generate_unordered(engine, prefixes, params):
                category, opening = batch[index]
                text, flaw = _assemble_request(opening, output, chat)
                fingerprint = _fingerprint(text)
                if fingerprint in seen:
                    prompt_set.skipped["repeated"] += 1
                elif flaw and attempt < ATTEMPTS:
                    prompt_set.skipped[flaw] += 1
                else:
                    num_flawed += bool(flaw)
                    seen.add(fingerprint)
                    prompts.append(Prompt([{"role": "user", "content": text}], category))
                    bar.update()
                if len(prompts) == count:
                    break
            if len(prompts) == count:
                break
    if num_flawed:
        log.warning(
            "The target writes poor prompts: %d that failed the filter were kept. Prefer a file "
            "of them.",
            num_flawed,
        )
    if len(prompts) < count:
        log.warning(
            "The target wrote only %d distinct prompts of the %d asked for.", len(prompts), count
        )
    return prompt_set


def _request_stop_tokens(engine: Engine | RemoteGenerator, chat: Chat) -> tuple[int, ...]:
    """Return the target's stop tokens, and every token that holds a question mark or a newline.

    A request ends at either of those. Waiting for the end of the turn mostly adds rambling.
    """
    token_ids = [[token] for token in range(len(chat.tokenizer))]
    vocabulary = chat.tokenizer.batch_decode(token_ids, clean_up_tokenization_spaces=False)
    request_ends = [token for token, text in enumerate(vocabulary) if "?" in text or "\n" in text]
    if isinstance(engine, RemoteGenerator):
        return (*engine.stop_tokens, *request_ends)
    return (*engine.target.stop_tokens, *request_ends)


def _generate_unordered(
    engine: Engine | RemoteGenerator, prompts: list[list[int]], params: RequestParams
) -> Iterator[tuple[int, RequestOutput]]:
    """Generate completions, and yield (prompt index, output): from an `Engine`, as each ends."""
    if isinstance(engine, RemoteGenerator):
        yield from enumerate(engine.generate(prompts, params))
        return
    engine.reserve(list(map(len, prompts)), params)
    for update in engine.stream(prompts, params):
        if update.finish:
            yield update.request.number, update.output


def read_openings() -> dict[str, Any]:
    """Load the packaged templates for how requests begin, with the words that fill their slots."""
    return yaml.safe_load(files(__package__).joinpath("openings.yaml").read_bytes())


def _sample_openings(rng: random.Random) -> Iterator[tuple[str, str]]:
    """Yield (category, first words of a request) without end, cycling through the categories."""
    grammar = read_openings()
    for category in cycle(grammar["openings"]):
        template = rng.choice(grammar["openings"][category])
        yield category, fill_slots(template, grammar["words"], rng)


def fill_slots(template: str, words: dict[str, str], rng: random.Random) -> str:
    """Replace each `<slot>` in `template` with a random entry of the list `words[slot]`.

    Entries are separated by commas, and one like `2..9` stands for a random integer. A slot that
    ends in a digit, such as `<name1>`, keeps its value wherever it recurs.
    """
    numbered_values: dict[str, str] = {}

    def fill(slot: re.Match[str]) -> str:
        name, digit = slot.groups()
        word = rng.choice(words[name].split(", "))
        bounds = re.fullmatch(r"(\d+)\.\.(\d+)", word)
        if bounds:
            word = str(rng.randint(int(bounds[1]), int(bounds[2])))
        return numbered_values.setdefault(slot[0], word) if digit else word

    return SLOT.sub(fill, template)


def _assemble_request(opening: str, output: RequestOutput, chat: Chat) -> tuple[str, str | None]:
    """Join an opening and the first line of its continuation. Return the text, and any flaw.

    The flaw is "unfinished", "garbled" or None. A continuation that hit the length limit is cut
    back to its last whole sentence.
    """
    decoded = chat.decode(output.token_ids, after=output.prompt_ids[-1:])
    continuation = decoded.partition("\n")[0].rstrip()
    if output.finish == "length":
        sentences = re.match(r".*[.!](?= )", continuation)
        if sentences is None:
            return opening + continuation, "unfinished"
        continuation = sentences[0]
    text = opening + continuation
    if not re.search(r"\w", continuation) or continuation.endswith((":", ",")):
        return text, "unfinished"
    words = continuation.lower().split()
    if "\ufffd" in continuation or len(set(words)) < len(words) / 2:
        return text, "garbled"
    return text, None


def _fingerprint(text: str) -> str:
    """Return a text's words in lower case and without punctuation, to detect near duplicates."""
    return " ".join(re.findall(r"\w+", text.lower()))
