"""Read the new requests, divide them into tests and training, and keep a bounded sample of both for later."""

import json
import logging
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any

from specdec.errors import MissingExtra, SpecdecError
from specdec.prompts.chat import Chat
from specdec.prompts.keys import prompt_key
from specdec.prompts.readers.locate import Part
from specdec.prompts.reading import Reading
from specdec.prompts.served import OptionResolver
from specdec.prompts.sources import PromptStream
from specdec.support.terminal import quietly
from specdec.target.info import TargetInfo
from specdec.train.data.shards import new_sample
from specdec.train.recipe import Recipe
from specdec.train.refresh.folder import Kept, LoggedRequest

log = logging.getLogger(__name__)

MOST_NEW = 20_000
TEST_SHARE, FEWEST_TESTS, MOST_TESTS = 0.2, 8, 128
"""In conversations."""
ENOUGH_NEW, PATIENCE, LEAST_PATIENCE_SECONDS = 256, 5, 10
MOST_REPLAYED, REPLAY_SHARE = 4096, 0.25


def most_new(recipe: Recipe) -> int:
    return recipe.data.limit or MOST_NEW


def read_new(
    parts: Iterable[Part], reading: Reading, recipe: Recipe, info: TargetInfo, chat: Chat, seconds: float
) -> list[LoggedRequest]:
    """Read the newest requests until the limit, or for so many `seconds`, and return them oldest first.

    While they hold too few conversations to test and train on, it takes up to `PATIENCE` times as long.
    """
    new, conversations = list[LoggedRequest](), set[int]()
    start = perf_counter()

    def rows_until_done(rows: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
        for row in rows:
            if is_done():
                return
            yield row

    def is_done() -> bool:
        allowed = seconds if len(conversations) >= ENOUGH_NEW else max(PATIENCE * seconds, LEAST_PATIENCE_SECONDS)
        return len(new) >= most_new(recipe) or perf_counter() - start > allowed

    for part in parts:
        for exchange in _exchanges(part._replace(rows=rows_until_done(part.rows)), reading, recipe, info, chat):
            new.append(exchange)
            conversations.add(exchange.conversation)
        if is_done():
            log.info("Of the new requests, the newest %d are used.", len(new))
            break
    return new[: most_new(recipe)][::-1]


def _exchanges(part: Part, reading: Reading, recipe: Recipe, info: TargetInfo, chat: Chat) -> Iterator[LoggedRequest]:
    """Yield one log's requests. An answer is kept where the log has the very tokens that the target wrote."""
    data, found = recipe.data, PromptStream(part.label, reading=reading, as_served=True)
    found.log_part, stated = part, data.stated_options()
    serving, longest = OptionResolver(info, stated, as_served=True), data.longest_prompt(info.context)
    try:
        with quietly():
            for request in chat.stream(found, longest, "Raise --data.max_length.", serving=serving):
                origin, room = request.prompt.origin, min(data.max_new_tokens, info.context - len(request.ids))
                name, ids = origin.answered_by or origin.asked_of or "", origin.token_ids or []
                own = (name == reading.server_model or info.is_named(name)) and not origin.fault
                answer = ids[:room] if own and max(ids, default=0) < info.vocab_size else []
                if len(answer) == 1 or request.options.get("max_new_tokens") == 1:
                    found.skipped["answers of one token, which no head drafts"] += 1
                    continue
                sample = new_sample(request.ids, answer, json.dumps(stated | request.options))
                yield LoggedRequest(sample, request.conversation, request.prompt.place)
    except SpecdecError as error:
        if isinstance(error, MissingExtra) or isinstance(error.__cause__, MissingExtra):
            raise
        # All its new rows were skipped, as a quiet hour's health checks would be, or the file is damaged.
        log.warning("%s has nothing more to learn from: %s", part.label, error)
    if found.skipped:
        log.info("Skipped in %s: %s.", part.label, found.skipped_text())


def divide(new: Sequence[LoggedRequest], kept: Kept) -> tuple[list[LoggedRequest], list[LoggedRequest]]:
    """The tests, which are the last turns of the newest conversations, and the rest. Both have the newest first."""
    trained, held = set(kept.trained), {each.conversation for each in kept.tests}
    latest = {each.conversation: each for each in _distinct(reversed(new), lambda each: each.conversation)}
    unseen = [each for key, each in latest.items() if key not in trained]
    tests = unseen[: min(max(FEWEST_TESTS, round(TEST_SHARE * len(latest))), MOST_TESTS)]
    held |= {each.conversation for each in tests}
    return tests, [each for each in _distinct(reversed(new), _prompt) if each.conversation not in held]


def with_replay(new: Sequence[LoggedRequest], replay: Sequence[LoggedRequest], seed: int) -> Iterator[LoggedRequest]:
    """So mixed that however few there is time for, the replay has its share."""
    older, taken = random.Random(seed).sample(replay, len(replay)), 0
    for count, exchange in enumerate(new, 1):
        yield exchange
        if older and taken < REPLAY_SHARE * (count + taken):
            taken += 1
            yield older.pop()


def kept_after(kept: Kept, tests: Sequence[LoggedRequest], trained: Sequence[LoggedRequest], seed: int) -> Kept:
    """Older traffic thins out as newer comes, and never falls below half of a pool at once."""
    luck = random.Random(seed)

    def merged(old: Sequence[LoggedRequest], new: Iterable[LoggedRequest], most: int) -> list[LoggedRequest]:
        known = set(map(_prompt, old))
        fresh = [each for each in new if _prompt(each) not in known][: max(most // 2, most - len(old))]
        return [*luck.sample(old, min(len(old), most - len(fresh))), *fresh]

    conversations = list(dict.fromkeys([*kept.trained, *(each.conversation for each in trained)]))
    return Kept(merged(kept.replay, trained, MOST_REPLAYED), merged(kept.tests, tests, MOST_TESTS), conversations)


def _prompt(exchange: LoggedRequest) -> int:
    return prompt_key(exchange.sample.prompt())


def _distinct(exchanges: Iterable[LoggedRequest], key: Callable[[LoggedRequest], int]) -> list[LoggedRequest]:
    firsts: dict[int, LoggedRequest] = {}
    for each in exchanges:
        firsts.setdefault(key(each), each)
    return list(firsts.values())
