"""Samples, and the shard files that hold them."""

import hashlib
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specdec.support.tensor_files import opened, write_tensors

REMEDY = "Delete it, and rerun to write it again"


class Sample(NamedTuple):
    tokens: Tensor
    """[T]: prompt ids, then the sampled ids. Never re-tokenised."""
    loss_mask: Tensor
    """[T]: true on the answer's tokens."""


def new_sample(prompt: Sequence[int], answer: Sequence[int] = ()) -> Sample:
    tokens = torch.tensor([*prompt, *answer], dtype=torch.int32)
    return Sample(tokens, torch.arange(len(tokens)) >= len(prompt))


def digest(samples: Sequence[Sample]) -> str:
    hasher = hashlib.sha256()
    for sample in samples:
        hasher.update(len(sample.tokens).to_bytes(8, "little") + sample.tokens.numpy().tobytes())
    return hasher.hexdigest()[:16]


def write_samples(path: Path, samples: Sequence[Sample]) -> None:
    tensors = {
        "tokens": torch.cat([sample.tokens for sample in samples]),
        "loss_mask": torch.cat([sample.loss_mask for sample in samples]),
        "offsets": torch.tensor([0, *accumulate(len(sample.tokens) for sample in samples)]),
    }
    write_tensors(path, tensors)


def read_samples(path: Path) -> list[Sample]:
    with opened(path, REMEDY) as file:
        tokens, mask, offsets = (file.get_tensor(name) for name in ("tokens", "loss_mask", "offsets"))
    return [Sample(tokens[start:end], mask[start:end]) for start, end in pairwise(offsets.tolist())]


@dataclass(frozen=True)
class Shard:
    """Some prompts of a run, in the folder that their answers go to. The counts are of the prompts alone."""

    folder: Path
    number: int
    count: int
    tokens: int
    longest: int
    digest: str

    @property
    def path(self) -> Path:
        return self.folder / f"{self.number:05d}.safetensors"

    @property
    def prompts_path(self) -> Path:
        return self.folder / "prompts" / self.path.name

    @property
    def time_path(self) -> Path:
        """Holds the seconds that the answers took."""
        return self.folder / "seconds" / f"{self.number:05d}.txt"

    def seconds(self) -> float | None:
        """None if that file is missing or damaged. It only serves to forecast the other shards' time."""
        try:
            seconds = float(self.time_path.read_bytes())
        except (OSError, ValueError):
            return None
        return seconds if 0 <= seconds < math.inf else None


class Samples(Sequence[Sample]):
    """The samples of answered shards, numbered across them. They stay on disk, so memory does not follow the data."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        self._starts = [0, *accumulate(shard.count for shard in shards)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Sample]:
        return (sample for shard in self.shards for sample in read_samples(shard.path))

    def place(self, number: int) -> tuple[int, int]:
        """Which of the shards holds a sample, and where."""
        shard = bisect_right(self._starts, number) - 1
        return shard, number - self._starts[shard]

    def __getitem__(self, number: Any) -> Any:
        shard, index = self.place(number)
        with opened(self.shards[shard].path, REMEDY) as file:
            start, end = file.get_tensor("offsets")[index : index + 2].tolist()
            return Sample(*(file.get_tensor(name)[start:end].clone() for name in Sample._fields))
