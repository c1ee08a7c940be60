"""Read the new requests, divide them into tests and training, and keep a bounded sample of both for later."""

import json
import logging
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from specdec.errors import MissingExtra, SpecdecError
from specdec.prompts.chat import Chat
from specdec.prompts.keys import prompt_key
from specdec.prompts.reading import Reading
from specdec.prompts.served import Serving
from specdec.prompts.sources import PromptStream
from specdec.support.terminal import quietly
from specdec.target.info import TargetInfo
from specdec.train.data.shards import new_sample
from specdec.train.recipe import Recipe
from specdec.train.refresh.folder import Exchange, Kept

log = logging.getLogger(__name__)

MOST_NEW = 20_000
TEST_SHARE, FEWEST_TESTS, MOST_TESTS = 0.2, 8, 128
"""In conversations."""
MOST_REPLAYED, REPLAY_SHARE = 4096, 0.25


def read_new(
    sources: Sequence[tuple[Path, Path]], reading: Reading, recipe: Recipe, info: TargetInfo, chat: Chat
) -> list[Exchange]:
    """The latest, oldest first. An answer is kept where the log has the very tokens that the target wrote."""
    data, new = recipe.data, deque[Exchange](maxlen=recipe.data.limit or MOST_NEW)
    stated = data.stated_options()
    serving, longest = Serving(info, stated, as_served=True), data.longest_prompt(info.context)
    for path, folder in sources:
        found = PromptStream(str(path), reading=reading, as_served=True)
        found.log_folder = folder
        try:
            with quietly():
                for each in chat.stream(found, longest, "Raise --data.max_length.", serving=serving):
                    origin, room = each.prompt.origin, min(data.max_new_tokens, info.context - len(each.ids))
                    name, ids = origin.answered_by or origin.asked_of or "", origin.token_ids or []
                    own = (name == reading.server_model or info.is_named(name)) and not origin.fault
                    answer = ids[:room] if own and max(ids, default=0) < info.vocab_size else []
                    new.append(
                        Exchange(new_sample(each.ids, answer, json.dumps(stated | each.options)), each.conversation)
                    )
        except SpecdecError as error:
            if found.skipped.total() == 0 or isinstance(error.__cause__, MissingExtra):
                raise
            # All its new rows were skipped, as a quiet hour's health checks would be.
            log.warning("A log in %s has nothing new to learn from: %s", folder, error)
        if found.skipped:
            log.info("Skipped in the logs: %s.", found.skipped_text())
    return list(new)


def divide(new: Sequence[Exchange], kept: Kept) -> tuple[list[Exchange], list[Exchange]]:
    """The tests, which are the last turns of the newest conversations, and the rest. Both have the newest first."""
    trained, held = set(kept.trained), {each.conversation for each in kept.tests}
    latest = {each.conversation: each for each in _distinct(reversed(new), lambda each: each.conversation)}
    unseen = [each for key, each in latest.items() if key not in trained]
    tests = unseen[: min(max(FEWEST_TESTS, round(TEST_SHARE * len(latest))), MOST_TESTS)]
    held |= {each.conversation for each in tests}
    return tests, [each for each in _distinct(reversed(new), _prompt) if each.conversation not in held]


def with_replay(new: Sequence[Exchange], replay: Sequence[Exchange], seed: int) -> Iterator[Exchange]:
    """So mixed that however few there is time for, the replay has its share."""
    older, taken = random.Random(seed).sample(replay, len(replay)), 0
    for count, exchange in enumerate(new, 1):
        yield exchange
        if older and taken < REPLAY_SHARE * (count + taken):
            taken += 1
            yield older.pop()


def kept_after(kept: Kept, tests: Sequence[Exchange], trained: Sequence[Exchange], seed: int) -> Kept:
    """Older traffic thins out as newer comes, and never falls below half of a pool at once."""
    luck = random.Random(seed)

    def merged(old: Sequence[Exchange], new: Iterable[Exchange], most: int) -> list[Exchange]:
        known = set(map(_prompt, old))
        fresh = [each for each in new if _prompt(each) not in known][: max(most // 2, most - len(old))]
        return [*luck.sample(old, min(len(old), most - len(fresh))), *fresh]

    conversations = list(dict.fromkeys([*kept.trained, *(each.conversation for each in trained)]))
    return Kept(merged(kept.replay, trained, MOST_REPLAYED), merged(kept.tests, tests, MOST_TESTS), conversations)


def _prompt(exchange: Exchange) -> int:
    return prompt_key(exchange.sample.prompt())


def _distinct(exchanges: Iterable[Exchange], key: Callable[[Exchange], int]) -> list[Exchange]:
    firsts: dict[int, Exchange] = {}
    for each in exchanges:
        firsts.setdefault(key(each), each)
    return list(firsts.values())
