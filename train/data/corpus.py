"""A run's `samples` folder: its prompts in shards, their split, and which shards have answers."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel, PositiveInt, ValidationError

from specdec.errors import SpecdecError
from specdec.prompts.keys import KEYS_FILE, prompt_key
from specdec.prompts.sources import SELF
from specdec.support.formats import Format, replacing
from specdec.support.tensor_files import is_intact, read_tensors, write_tensors
from specdec.train.data import image_files, manifest
from specdec.train.data.shards import Sample, Shard, digest, write_samples

FORMAT = Format("specdec-samples", 2)
TEXT_FORMAT = Format(FORMAT.name, 1)
"""Samples without images are written as that, which earlier releases read too."""
INDEX = "index.safetensors"
RESTORE = "Restore it from a copy, or start a new run with another --output."


class Entry(NamedTuple):
    sample: Sample
    """A prompt, with its answer if that is kept."""
    conversation: int | None = None
    """Entries that share this 64-bit key fall on one side of the split."""
    request: int = 0
    """The prompt's `request_key`, by which a resumed run knows it again."""


class ShardCounts(BaseModel, extra="forbid"):
    count: PositiveInt
    tokens: PositiveInt
    longest: PositiveInt
    digest: str


class Manifest(BaseModel):
    shards: list[ShardCounts]
    skipped: dict[str, int]
    settings: dict[str, Any] = {}
    left_out: list[int] = []


class Corpus:
    """Prompts are only ever appended, and the manifest is written last, so an interrupted append never shows."""

    def __init__(self, run: Path) -> None:
        self.folder = run / "samples"
        self.begun = (self.folder / manifest.NAME).exists()
        self.fields = FORMAT.read(self.folder / manifest.NAME) if self.begun else {"shards": [], "skipped": {}}
        try:
            Manifest.model_validate(self.fields, strict=True)
        except ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"]))
            raise SpecdecError(f"{self.folder / manifest.NAME} is damaged at {place}. {RESTORE}") from error
        self.shards = [Shard(self.folder, number, **each) for number, each in enumerate(self.fields["shards"])]

    def wanted(self) -> list[Shard]:
        """All shards, except those that the clock left out."""
        left_out = set(self.fields.get("left_out", ()))
        return [shard for shard in self.shards if shard.number not in left_out]

    @property
    def holds_own_prompts(self) -> bool:
        """Whether they are the user's, and neither written by the target nor packaged."""
        return self.fields.get("own_prompts", self.fields["settings"].get("data.prompts") != SELF)

    @property
    def has_images(self) -> bool:
        return (self.folder / image_files.FOLDER).is_dir()

    def unanswered(self) -> list[Shard]:
        return [shard for shard in self.wanted() if not shard.path.exists()]

    def held_out(self, own: bool = False) -> np.ndarray:
        """For each sample of the wanted shards, whether it is for validation. With `own`, none of `self` counts."""
        index = self.index()
        every = index["held_out"] & (index["request"] != 0) if own and "asked" in self.fields else index["held_out"]
        flags = np.split(every, np.cumsum([shard.count for shard in self.shards]))
        return np.concatenate([flags[shard.number] for shard in self.wanted()])

    def index(self) -> dict[str, np.ndarray]:
        """For each prompt: the keys of its tokens, its conversation and its request, and whether it is held out."""
        if not self.shards:
            return {
                "prompt": np.empty(0, np.uint64),
                "conversation": np.empty(0, np.uint64),
                "request": np.empty(0, np.uint64),
                "held_out": np.empty(0, bool),
            }
        if not is_intact(self.folder / INDEX):
            raise SpecdecError(f"{self.folder / INDEX} is damaged or missing. {RESTORE}")
        count = sum(shard.count for shard in self.shards)
        index = {name: tensor[:count].numpy().copy() for name, tensor in read_tensors(self.folder / INDEX).items()}
        return {"request": np.zeros(count, np.uint64)} | index  # The first release stored no such keys.

    def append(self, entries: Iterable[Entry], size: int, validation: float, seed: int) -> None:
        """Write further shards of prompts. They count once `save` has run."""
        index = self.index()
        prompts, conversations, requests = [index["prompt"]], [index["conversation"]], [index["request"]]
        entries = iter(entries)
        while some := list(islice(entries, size)):
            samples = [entry.sample for entry in some]
            lengths = [len(sample.tokens) for sample in samples]
            counts = {"count": len(some), "tokens": sum(lengths), "longest": max(lengths), "digest": digest(samples)}
            shard = Shard(self.folder, len(self.shards), **counts)  # type: ignore[arg-type]
            write_samples(shard.prompts_path, samples)
            shard.path.unlink(missing_ok=True)  # Answers from before a lost manifest are to other prompts.
            self.shards.append(shard)
            self.fields["shards"].append(counts)
            keys = [prompt_key(sample.prompt()) for sample in samples]
            prompts.append(np.array(keys, np.uint64))
            shared = (
                key if entry.conversation is None else entry.conversation for entry, key in zip(some, keys, strict=True)
            )
            conversations.append(np.fromiter(shared, np.uint64))
            requests.append(np.array([entry.request for entry in some], np.uint64))
        if len(prompts) > 1:
            index["request"] = np.concatenate(requests)
            index["prompt"], index["conversation"] = np.concatenate(prompts), np.concatenate(conversations)
            index["held_out"] = extend_split(index["conversation"], index["held_out"], validation, seed)
            write_tensors(self.folder / INDEX, {name: torch.from_numpy(values) for name, values in index.items()})
            write_prompt_keys(self.folder.parent, [index["prompt"]])

    def save(self, changes: Mapping[str, Any]) -> None:
        self.fields |= changes
        (FORMAT if self.has_images else TEXT_FORMAT).write(self.folder / manifest.NAME, self.fields, private=True)


def extend_split(conversations: np.ndarray, settled: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Hold out `share` of the conversations, and at least one of several. The first entries are already `settled`."""
    old, every = conversations[: len(settled)], np.unique(conversations)
    held = np.unique(old[settled])
    wanted = min(max(1, round(share * len(every))), len(every) - 1) if share else 0
    new = np.random.default_rng(seed).permutation(np.setdiff1d(every, old))
    return np.isin(conversations, np.concatenate([held, new[: max(0, wanted - len(held))]]))


def write_prompt_keys(run: Path, keys: Sequence[np.ndarray]) -> None:
    """For an evaluation to look its own prompts up in."""
    with replacing(run / KEYS_FILE, private=True) as scratch, scratch.open("wb") as file:
        np.save(file, np.unique(np.concatenate(keys)))
