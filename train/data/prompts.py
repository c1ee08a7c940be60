"""Bring a recipe's prompts into its run folder: read from sources, or written by the target."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

from specdec.engine.engine import Engine
from specdec.engine.options import ADJUSTMENTS, make_params
from specdec.engine.requests import require_known_tokens
from specdec.errors import SpecdecError
from specdec.prompts.chat import Chat, EncodedPrompt
from specdec.prompts.keys import prompt_key, request_key
from specdec.prompts.self_conversations import with_conversations
from specdec.prompts.self_prompts import RemoteGenerator, write_prompts
from specdec.prompts.served import OptionResolver
from specdec.prompts.sources import SELF, PromptStream, is_builtin
from specdec.support.images import images_of
from specdec.target.info import TargetInfo
from specdec.train.data.corpus import Corpus, Entry
from specdec.train.data.manifest import knowing_target, require_same, served_as
from specdec.train.data.shards import new_sample
from specdec.train.data.stored_prompts import OtherPrompts, StoredPrompts
from specdec.train.distributed import Distributed
from specdec.train.recipe import SHORTEST_ANSWER, DataKeys, Recipe

log = logging.getLogger(__name__)

SELF_PROMPTS = 1000
SELF_CHUNK = 1024
"""`self` prompts are written this many at a time, which is their unit of resuming and of sharing."""
READ_AHEAD = 4096
ANSWER_KEYS = ("max_length", "max_new_tokens", "temperature", "top_k", "top_p", "validation", "seed")
LATER_KEYS = ("min_p", *ADJUSTMENTS, "stop", "response_format", "tools", "conversations")
"""A run whose manifest lacks these had their defaults."""
FILLED = "others, and then self"
TOO_LONG = "Raise data.max_length, or give shorter prompts."


def as_begun(recipe: Recipe) -> Recipe:
    """Give a run that has begun the `as_served` and `max_length` that it began with, unless the user sets them."""
    corpus = Corpus(recipe.output)
    if not corpus.begun:
        return recipe
    stored = {"data.as_served": False} | corpus.fields.get("settings", {})
    keys = {key: stored.get(f"data.{key}") for key in ("as_served", "max_length") if not recipe.is_set(f"data.{key}")}
    return recipe.model_copy(update={"data": recipe.data.model_copy(update=keys)})


class PromptPlan:
    """The constructor compares the settings with the run folder, and reads the first prompts. It writes nothing."""

    def __init__(
        self, recipe: Recipe, info: TargetInfo, chat: Chat, reading: bool, answerable: Callable[[], int]
    ) -> None:
        """`answerable` gives the longest prompt that can be answered. It may ask a server, so only new runs call it."""
        self.recipe, self.data, self.chat = recipe, recipe.data, chat.with_tools(recipe.data.tools)
        self.context = info.context
        self._remedy = TOO_LONG if self.data.max_length else "Give prompts that fit the target's context."
        self.max_length = self.data.longest_prompt(info.context)
        if self.data.max_new_tokens < SHORTEST_ANSWER:
            raise SpecdecError(f"data.max_new_tokens leaves nothing to draft. Set it to {SHORTEST_ANSWER} or more.")
        self.written = SELF in self.data.prompts
        """Whether the target writes prompts: as many as the other `sources` leave to `wanted`."""
        self.sources = [name for name in self.data.prompts if name != SELF]
        self.wanted = self.data.limit or SELF_PROMPTS
        if self.written and self.data.keep_answers and self.sources:
            raise SpecdecError("`self` prompts have no answers to keep. Leave out `self`, or data.keep_answers.")
        if self.data.conversations and not self.written:
            raise SpecdecError("data.conversations is a share of the `self` prompts. Add `self` to data.prompts.")
        stated = self.data.stated_options()
        require_known_tokens(make_params(**stated), info.vocab_size)
        self.serving = OptionResolver(info, stated, self.data.as_served)
        self.serving.warn_of_config()
        self._shared = {k: v for k, v in stated.items() if self.data.as_served or k not in ANSWER_KEYS}
        # Other sources are compared by their prompts, so that files may move.
        self.settings: dict[str, Any] = {
            **served_as(info, chat),
            "data.as_served": self.data.as_served,
            "data.prompts": (FILLED if self.sources else SELF) if self.written else "not self",
            **{f"data.{key}": getattr(self.data, key) for key in ANSWER_KEYS},
            **{
                f"data.{key}": value
                for key, value in self.data.model_dump(mode="json", include=set(LATER_KEYS)).items()
            },
        }
        if self.data.as_served is False:
            self.settings["data.temperature"] = self.data.base_temperature
        else:
            self.settings |= {f"data.{key}": stated.get(key, "as served") for key in ("temperature", "top_k", "top_p")}
            self.settings["data.default_temperature"] = self.data.default_temperature
        corpus = Corpus(recipe.output)
        unset = {f"data.{key}": DataKeys.model_fields[key].default for key in LATER_KEYS if corpus.begun}
        unset |= {"data.as_served": False} if corpus.begun else {}
        require_same(unset | knowing_target(corpus.fields.get("settings", {}), info), self.settings, corpus.folder)
        if (before := corpus.fields.get("asked", 0)) > self.wanted:
            require_same({"data.limit": before}, {"data.limit": self.wanted}, corpus.folder)
        if not (corpus.begun or self.data.keep_answers):
            self.max_length = min(self.max_length, answerable())
        self.skipped: Counter[str] = Counter()
        self._shards_at_start = len(corpus.shards)
        entries = self._read(corpus) if reading and self.sources else iter(())
        self.entries = chain(list(islice(entries, READ_AHEAD)), entries)

    def _read(self, corpus: Corpus) -> Iterator[Entry]:
        """The prompts that the run does not hold yet. The others are recognised without being rendered."""
        reading = self.recipe.reading
        stored = StoredPrompts(corpus, self.chat, reading.keep_answers, self.written) if corpus.shards else None
        found = PromptStream(
            self.sources, self.data.limit, True, reading, True, stored, self.data.as_served is not False
        )
        follow_ups = 0
        try:
            for prompt in self.chat.stream(
                found, self.max_length, self._remedy, self.data.max_new_tokens, self.serving
            ):
                if self.data.features == "server" and images_of(prompt.ids):
                    raise SpecdecError("A server hands over no states for images. Set data.features to store.")
                follow_ups += bool(prompt.prompt.follow_ups)
                # An answer ends with the target's context, as a written one would.
                answer = (prompt.answer or [])[: self.context - len(prompt.ids)]
                sample = new_sample(prompt.ids, answer, self._options(prompt))
                yield Entry(sample, prompt.conversation, request_key(prompt.prompt, reading.keep_answers))
            if stored:
                stored.finish()
        except OtherPrompts as error:
            raise SpecdecError(str(error)) from None
        self.skipped = found.skipped
        if follow_ups:
            log.info("%d prompts have later user turns, which only an evaluation asks.", follow_ups)

    def _options(self, prompt: EncodedPrompt) -> str:
        options = self._shared | prompt.options
        return json.dumps(options) if options else ""

    def store(self) -> None:
        """Append the prompts that are new, as after a rise in `data.limit`."""
        corpus = Corpus(self.recipe.output)
        if len(corpus.shards) != self._shards_at_start:
            raise SpecdecError(f"Another process has added prompts to {corpus.folder}. Run the same command again.")
        self._append(corpus, self.entries, {})

    def write(self, engine: Callable[[], Engine | RemoteGenerator], dist: Distributed) -> None:
        """Have the target write the prompts that are missing. They do not depend on the number of processes."""
        if not self.written:
            return
        corpus, data = Corpus(self.recipe.output), self.data
        self.skipped = Counter(corpus.fields["skipped"])
        wanted = self.wanted - int(np.count_nonzero(corpus.index()["request"]))
        starts = range(corpus.fields.get("asked", 0), wanted, SELF_CHUNK)
        dist.barrier()
        for wave in (starts[first : first + dist.world_size] for first in range(0, len(starts), dist.world_size)):
            chunks = []
            for start in dist.shard(wave):
                count = min(SELF_CHUNK, wanted - start)
                seed = data.seed + (start << 40)
                found = write_prompts(engine(), self.chat, count, seed, data.batch_tokens)
                longest = data.longest_conversation(self.context)
                found = with_conversations(
                    engine(), self.chat, found, data.conversations, longest, seed, data.batch_tokens
                )
                encoded = self.chat.encode_all(found, self.max_length, self._remedy, self.serving)
                prompts = [(each.ids, self._options(each)) for each in encoded]
                chunks.append((start + count, prompts, found.skipped))
            for asked, prompts, skipped in dist.all_gather(chunks):
                if dist.is_main:
                    known = set(corpus.index()["prompt"].tolist())
                    new = [Entry(new_sample(ids, (), own)) for ids, own in prompts if prompt_key(ids) not in known]
                    self.skipped += skipped + Counter(repeated=len(prompts) - len(new))
                    self._append(corpus, iter(new), {"asked": asked})
        dist.barrier()

    def _append(self, corpus: Corpus, entries: Iterator[Entry], changes: dict[str, Any]) -> None:
        before, data = len(corpus.shards), self.data
        corpus.append(entries, data.shard_size, data.validation, data.seed)
        if changes or len(corpus.shards) > before:
            own = any(name != SELF and not is_builtin(name) for name in data.prompts)
            if self.written and not changes:  # The counts by reason will also hold those of `self`.
                changes = {"skipped_rows": self.skipped.total()}
            corpus.save(changes | {"own_prompts": own, "settings": self.settings, "skipped": dict(self.skipped)})
