"""Samples, and the shard files that hold them."""

import hashlib
import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, repeat
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specdec.support.images import PlacedImage, images_of, with_images
from specdec.support.tensor_files import opened, write_tensors
from specdec.train.data import image_files

REMEDY = "Delete it, and rerun to write it again"


class Sample(NamedTuple):
    tokens: Tensor
    """[T]: prompt ids, then the sampled ids. Never re-tokenised."""
    loss_mask: Tensor
    """[T]: true on the answer's tokens."""
    options: str = ""
    """The options of its request that the recipe's temperature, top-k and top-p do not give, as JSON text."""
    images: tuple[PlacedImage, ...] = ()

    def prompt(self) -> list[int]:
        return with_images(self.tokens[~self.loss_mask].tolist(), self.images)


def new_sample(prompt: Sequence[int], answer: Sequence[int] = (), options: str = "") -> Sample:
    tokens = torch.tensor([*prompt, *answer], dtype=torch.int32)
    return Sample(tokens, torch.arange(len(tokens)) >= len(prompt), options, images_of(prompt))


def digest(samples: Sequence[Sample]) -> str:
    hasher = hashlib.sha256()
    for sample in samples:
        hasher.update(len(sample.tokens).to_bytes(8, "little") + sample.tokens.numpy().tobytes())
        hasher.update((sample.options + "".join(image.identity for image in sample.images)).encode())
    return hasher.hexdigest()[:16]


def write_samples(path: Path, samples: Sequence[Sample]) -> None:
    tensors = {
        "tokens": torch.cat([sample.tokens for sample in samples]),
        "loss_mask": torch.cat([sample.loss_mask for sample in samples]),
        "offsets": torch.tensor([0, *accumulate(len(sample.tokens) for sample in samples)]),
    }
    images = [image_files.stored(sample.images, path) for sample in samples]
    for name, strings in (("option", [sample.options for sample in samples]), ("image", images)):
        if any(texts := [each.encode() for each in strings]):
            tensors[f"{name}s"] = torch.frombuffer(bytearray(b"".join(texts)), dtype=torch.uint8)
            tensors[f"{name}_offsets"] = torch.tensor([0, *accumulate(map(len, texts))])
    write_tensors(path, tensors)


def read_samples(path: Path) -> list[Sample]:
    with opened(path, REMEDY) as file:
        return _read(file, path, 0, None)


def _read(file: Any, path: Path, first: int, last: int | None) -> list[Sample]:
    """The samples from `first` up to `last`, as views of the file."""

    def parts(name: str, offsets: str) -> list[Tensor]:
        whole, ends = file.get_tensor(name), file.get_tensor(offsets)[first : last and last + 1].tolist()
        return [whole[start:end] for start, end in pairwise(ends)]

    def texts(name: str) -> Iterable[str]:
        if f"{name}s" not in file.keys():  # noqa: SIM118
            return repeat("")
        return (each.numpy().tobytes().decode() for each in parts(f"{name}s", f"{name}_offsets"))

    images = (image_files.found(text, path) for text in texts("image"))
    return list(map(Sample, parts("tokens", "offsets"), parts("loss_mask", "offsets"), texts("option"), images))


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

    @property
    def failures_path(self) -> Path:
        """Holds a line for each prompt whose schema failed, if any did."""
        return self.folder / "failed" / f"{self.number:05d}.txt"

    def failures(self) -> int:
        return self.failures_path.read_bytes().count(b"\n") if self.failures_path.exists() else 0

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
        with opened(path := self.shards[shard].path, REMEDY) as file:
            (sample,) = _read(file, path, index, index + 1)
            return sample._replace(tokens=sample.tokens.clone(), loss_mask=sample.loss_mask.clone())
