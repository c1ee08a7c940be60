"""Make the prompts that fill a run up to `data.limit`: the user's again, and `self` prompts."""

import json
from collections.abc import Callable, Iterator
from itertools import cycle, islice

from specdec.engine.engine import Engine
from specdec.errors import SpecdecError
from specdec.ops.sampling import MIN_TEMPERATURE
from specdec.prompts.chat import Chat
from specdec.prompts.self_conversations import with_conversations
from specdec.prompts.self_prompts import RemoteGenerator, sample_self_prompts
from specdec.prompts.sources import SELF, PromptSet
from specdec.target.describe import inspect_target
from specdec.target.load import load_target
from specdec.train.data.corpus import Corpus, CorpusEntry
from specdec.train.data.shards import Sample, read_samples
from specdec.train.distributed import Distributed
from specdec.train.recipe import Recipe


def repeated_entries(corpus: Corpus, count: int) -> Iterator[CorpusEntry]:
    """Return `count` entries that go round the corpus's prompts, each in its conversation.

    A prompt's completions therefore fall on one side of the validation split.
    """
    samples = [sample for shard in corpus.shards for sample in read_samples(shard.prompts_path)]
    conversations = corpus.index()["conversation"].tolist()
    entries = list(map(CorpusEntry, map(_sampled, samples), conversations))
    return islice(cycle(entries), count)


def _sampled(sample: Sample) -> Sample:
    """Return a prompt without a greedy temperature of its own, which would repeat its text."""
    options = json.loads(sample.options or "{}")
    if options.get("temperature", 1) >= MIN_TEMPERATURE:
        return sample
    del options["temperature"]
    return sample._replace(options=json.dumps(options) if options else "")


class SelfPromptWriter:
    """Writes a run's `self` prompts, with the target or with the model in `data.prompt_writer`.

    `chat` and `max_model_len` are the target's. The constructor loads no weights.
    """

    def __init__(self, recipe: Recipe, chat: Chat, max_model_len: int) -> None:
        self._recipe = recipe
        self._chat = chat
        self._max_model_len = max_model_len
        self._engine: Engine | None = None
        self._info = None
        if name := recipe.data.prompt_writer:
            if SELF not in recipe.data.prompts:
                raise SpecdecError(
                    "data.prompt_writer writes the `self` prompts. Add `self` to data.prompts."
                )
            try:
                self._info = inspect_target(name)
            except SpecdecError as error:
                raise SpecdecError(
                    f"{error} That is data.prompt_writer; with null, the target writes the prompts."
                ) from error

    def write(
        self,
        get_engine: Callable[[], Engine | RemoteGenerator],
        dist: Distributed,
        count: int,
        seed: int,
    ) -> PromptSet:
        """Return `count` new prompts. `get_engine` gives the target, which writes conversations."""
        data = self._recipe.data
        chat = self._chat
        if self._info is None:
            prompt_set = sample_self_prompts(get_engine(), chat, count, seed, data.batch_tokens)
        else:
            if self._engine is None:
                self._engine = Engine(load_target(self._info, "auto", str(dist.device)))
            prompt_set = sample_self_prompts(
                self._engine, Chat(self._info), count, seed, data.batch_tokens
            )
        longest = data.longest_conversation(self._max_model_len)
        return with_conversations(
            get_engine(), chat, prompt_set, data.conversations, longest, seed, data.batch_tokens
        )

    def release(self) -> None:
        """Free the weights and the KV cache of `data.prompt_writer`."""
        self._engine = None
