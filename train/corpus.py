"""The prompts of a run, split and cut into shards, and the samples that grow from them."""

import logging
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from specdec.decoder.loop import Decoder
from specdec.errors import SpecdecError
from specdec.formats import Format
from specdec.prompts.chat import Chat
from specdec.prompts.sources import SELF, PromptSet, read_prompts
from specdec.prompts.synthetic import write_prompts
from specdec.target.info import TargetInfo

from . import manifest
from .recipe import Recipe
from .shards import Sample, digest, new_sample, read_samples, write_samples

log = logging.getLogger(__name__)

FORMAT = Format("specdec-samples", 1)
PROMPTS = "prompts.safetensors"
SELF_PROMPTS = 1000
SHORTEST_ANSWER = 2
"""The first token of an answer is never drafted, so an answer of one token teaches nothing."""


class Shard(NamedTuple):
    number: int
    prompts: list[Sample]

    @property
    def name(self) -> str:
        return f"{self.number:05d}.safetensors"


@dataclass(frozen=True)
class Corpus:
    """Samples are numbered across shards, and the first `held_out` are for validation."""

    folder: Path
    shards: list[Shard]
    held_out: int

    def unanswered(self) -> list[Shard]:
        return [shard for shard in self.shards if not (self.folder / shard.name).exists()]

    def read(self, shard: Shard) -> list[Sample]:
        return read_samples(self.folder / shard.name)

    def samples(self) -> list[Sample]:
        return [sample for shard in self.shards for sample in self.read(shard)]


class CorpusPlan:
    """Reads the prompts and compares them with the run folder, all before any weights load."""

    def __init__(self, recipe: Recipe, info: TargetInfo, chat: Chat) -> None:
        self.recipe, self.chat = recipe, chat
        self.folder = recipe.output / "samples"
        self.max_length = min(recipe.data.max_length, info.context - SHORTEST_ANSWER)
        if recipe.data.max_new_tokens < SHORTEST_ANSWER:
            raise SpecdecError(f"data.max_new_tokens leaves nothing to draft. Set it to {SHORTEST_ANSWER} or more.")
        # Sources are compared by their content, so that files may move.
        self.settings: dict[str, Any] = {
            "target.model (its weights)": info.identity,
            **recipe.settings("data", ignore=("prompts", "batch_tokens", "features")),
            "data.prompts (their token ids)": SELF,
        }
        self.found: PromptSet | None = None
        if recipe.data.prompts != (SELF,):
            self._take(read_prompts(recipe.data.prompts, recipe.data.limit, unique=True))
            self.settings["data.prompts (their token ids)"] = digest(self.prompts)
        self.begun = manifest.read_manifest(FORMAT, self.folder, self.settings) is not None

    def _take(self, found: PromptSet) -> None:
        self.found = found
        encoded = self.chat.encode_all(found, self.max_length, "Raise data.max_length, or give shorter prompts.")
        self.prompts = [new_sample(prompt.ids) for prompt in encoded]

    def begin(self, decoder: Decoder) -> None:
        """Fix the prompts and the split for good. Held-out prompts are chosen before any answer exists."""
        data = self.recipe.data
        if self.found is None:
            self._take(write_prompts(decoder, self.chat, data.limit or SELF_PROMPTS, data.seed, data.batch_tokens))
        assert self.found is not None
        prompts = random.Random(data.seed).sample(self.prompts, len(self.prompts))
        held_out = min(max(1, round(data.validation * len(prompts))), len(prompts) - 1) if data.validation else 0
        write_samples(self.folder / PROMPTS, prompts)
        fields = {
            "settings": self.settings,
            "held_out": held_out,
            "dropped_shards": [],
            "skipped": dict(self.found.skipped),
        }
        FORMAT.write(self.folder / manifest.NAME, fields)

    def open(self) -> Corpus:
        prompts, size = read_samples(self.folder / PROMPTS), self.recipe.data.shard_size
        shards = [Shard(start // size, prompts[start : start + size]) for start in range(0, len(prompts), size)]
        fields = FORMAT.read(self.folder / manifest.NAME)
        shards = [shard for shard in shards if shard.number not in fields["dropped_shards"]]
        return Corpus(self.folder, shards, fields["held_out"])

    def close(self) -> None:
        """Give up the shards that the clock left unanswered, so that a rerun trains on the same samples."""
        corpus, path = self.open(), self.folder / manifest.NAME
        if dropped := corpus.unanswered():
            kept = sum(len(shard.prompts) for shard in corpus.shards) - sum(len(shard.prompts) for shard in dropped)
            log.info("data.max_minutes ran out after %d answers; the other prompts are left out.", kept)
            changes = {
                "dropped_shards": [shard.number for shard in dropped],
                "held_out": min(corpus.held_out, kept // 2),
            }
            FORMAT.write(path, FORMAT.read(path) | changes)
