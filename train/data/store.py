"""Hidden states on disk: a flat file of rows for each shard, named after the very samples that it holds."""

import logging
import os
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.support.formats import OWNER_ONLY, Format
from specdec.support.tensor_files import is_intact, read_tensors, write_tensors
from specdec.target.info import TargetInfo
from specdec.target.model import FINAL, STATES_DTYPE
from specdec.train.data import manifest
from specdec.train.data.features import StateStream, collecting_bar
from specdec.train.data.packing import StateSource
from specdec.train.data.shards import Sample, Samples, Shard, digest, read_samples
from specdec.train.distributed import Distributed
from specdec.train.recipe import Recipe

log = logging.getLogger(__name__)

FORMAT = Format("specdec-features", 1)
FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class RowFormat:
    """A row is one position: each tapped layer's state, then the final one. In FP8 each is followed by its scale."""

    folder: Path
    layers: tuple[int, ...]
    width: int
    dtype: str

    @property
    def row_bytes(self) -> int:
        return len(self.layers) * (self.width + 4 if self.dtype == "fp8" else 2 * self.width)

    def encode(self, states: Tensor) -> np.ndarray:
        """`states` is [T, layers, H]."""
        if self.dtype != "fp8":
            return states.to(STATES_DTYPE).view(torch.uint8).cpu().numpy()
        # Layers differ in size by orders of magnitude, so each has its own scale.
        scales = (states.float().abs().amax(-1, keepdim=True) / torch.finfo(FP8).max).clamp(min=1e-30)
        return torch.cat([(states / scales).to(FP8).view(torch.uint8), scales.view(torch.uint8)], -1).cpu().numpy()

    def read(self, name: str, start: int, count: int, layers: Sequence[int]) -> Tensor:
        """[count, layers * H]. The mapping lasts only for the read, so its pages never pile up in the process."""
        shape = count, len(self.layers), self.row_bytes // len(self.layers)
        mapped = np.memmap(self.folder / f"{name}.bin", np.uint8, "r", start * self.row_bytes, shape)
        rows = torch.from_numpy(np.take(mapped, [self.layers.index(layer) for layer in layers], 1))
        if self.dtype != "fp8":
            return rows.view(STATES_DTYPE).flatten(1)
        values, scales = (part.contiguous() for part in rows.split([self.width, 4], -1))
        return (values.view(FP8).float() * scales.view(torch.float32)).to(STATES_DTYPE).flatten(1)

    def holds(self, name: str, samples: Sequence[Sample]) -> bool:
        rows = self.folder / f"{name}.bin"
        size = sum(len(sample.tokens) - 1 for sample in samples) * self.row_bytes
        return rows.with_suffix(".safetensors").exists() and rows.exists() and rows.stat().st_size == size

    def is_intact(self, name: str) -> bool:
        """Rows that were stored without a checksum are taken as they are."""
        index = self.folder / f"{name}.safetensors"
        if not is_intact(index):
            return False
        stored, total = read_tensors(index).get("rows_crc32"), 0
        with index.with_suffix(".bin").open("rb") as file:
            while stored is not None and (piece := file.read(2**24)):
                total = zlib.crc32(piece, total)
        return stored is None or total == int(stored)


def own_layout(recipe: Recipe, info: TargetInfo, taps: tuple[int, ...]) -> RowFormat:
    layers = (*(tap for tap in taps if tap != FINAL), FINAL)
    return RowFormat(recipe.output / "features", layers, info.width, recipe.data.store_dtype)


class FeatureStore:
    """Writes to its own run. It also reads the stores of the `reused_runs`, if they have every layer it needs."""

    def __init__(
        self, recipe: Recipe, info: TargetInfo, taps: tuple[int, ...], reused_runs: Sequence[Path] = ()
    ) -> None:
        self.taps, self.own = taps, own_layout(recipe, info, taps)
        self.max_new_tokens = recipe.data.max_new_tokens
        self._unstored = "data.stream to true" if recipe.data.features == "server" else "data.features to online"
        self.settings = {
            manifest.WEIGHTS: info.identity,
            "head.taps": list(self.own.layers[:-1]),
            "data.store_dtype": self.own.dtype,
        }
        self.layouts = [self.own]
        for folder in (self.own.folder, *(run / "features" for run in reused_runs)):
            if (folder / manifest.NAME).exists():
                stored = manifest.knowing_target(FORMAT.read(folder / manifest.NAME)["settings"], info)
                if folder == self.own.folder:
                    manifest.require_same(stored, self.settings, folder)
                    continue
                layout = RowFormat(folder, (*stored["head.taps"], FINAL), info.width, stored["data.store_dtype"])
                if stored[manifest.WEIGHTS] == info.identity and set(taps) <= set(layout.layers):
                    self.layouts.append(layout)

    def _find(self, shard: Shard) -> tuple[RowFormat, str] | None:
        if not shard.path.exists():
            return None
        samples = read_samples(shard.path)
        name = digest(samples)
        return next(((layout, name) for layout in self.layouts if layout.holds(name, samples)), None)

    def missing(self, shards: Sequence[Shard]) -> list[Shard]:
        return [shard for shard in shards if self._find(shard) is None]

    def bytes_needed(self, shards: Sequence[Shard]) -> int:
        """At most, since answers that are yet to be written may all reach their limit."""
        return self.own.row_bytes * sum(
            sum(len(sample.tokens) for sample in read_samples(shard.path))
            if shard.path.exists()
            else shard.tokens + shard.count * self.max_new_tokens
            for shard in self.missing(shards)
        )

    def reserve(self, shards: Sequence[Shard]) -> None:
        """State the size, and refuse if the disk cannot hold it."""
        folder = self.own.folder
        for leftover in folder.glob(".*.partial"):
            leftover.unlink()
        self._drop_damaged(shards)
        self.require_room(size := self.bytes_needed(shards))
        if size:
            log.info("Hidden states will take up to %.2f GB in %s.", size / 1e9, folder)
            FORMAT.write(folder / manifest.NAME, {"settings": self.settings})

    def require_room(self, size: int) -> None:
        folder = self.own.folder
        if size > (free := shutil.disk_usage(next(filter(Path.exists, folder.resolve().parents))).free):
            raise SpecdecError(
                f"Storing hidden states needs up to {size / 1e9:.1f} GB in {folder}, and {free / 1e9:.1f} GB is free. "
                f"Free some space, halve it with data.store_dtype: fp8, or set {self._unstored}."
            )

    def _drop_damaged(self, shards: Sequence[Shard]) -> None:
        """Read the whole store once, and delete what fails its checksum, so that `collect` computes it again."""
        for layout, name in filter(None, map(self._find, shards)):
            if not layout.is_intact(name):
                rows = layout.folder / f"{name}.bin"
                if layout is not self.own:
                    raise SpecdecError(f"{rows} is damaged. Delete it, and run again to compute those states here.")
                log.warning("%s is damaged, so its hidden states are computed again.", rows)
                rows.unlink()

    @contextmanager
    def writing(self, samples: dict[int, Sample]) -> Iterator[Callable[[int, Tensor], None]]:
        """Takes each sample's states as they come, so that a shard is never in memory. `samples` is full by the end."""
        scratch = self.own.folder / f".{uuid.uuid4().hex}.partial"
        spans: dict[int, tuple[int, int]] = {}
        checksum = 0
        try:
            scratch.touch(OWNER_ONLY)  # A prompt can be recovered from its hidden states.
            with scratch.open("wb") as file:

                def put(index: int, states: Tensor) -> None:
                    nonlocal checksum
                    spans[index] = file.tell() // self.own.row_bytes, len(states)
                    # A head that taps the final state gets it twice; once is enough here.
                    layers = states.unflatten(1, (-1, self.own.width))[:, -len(self.own.layers) :]
                    encoded = self.own.encode(layers).tobytes()
                    checksum = zlib.crc32(encoded, checksum)
                    file.write(encoded)

                yield put
                file.flush()
                os.fsync(file.fileno())
            name = digest([samples[index] for index in range(len(samples))])
            rows = scratch.replace(self.own.folder / f"{name}.bin")
            index = {"spans": torch.tensor([spans[i] for i in sorted(spans)]), "rows_crc32": torch.tensor(checksum)}
            write_tensors(rows.with_suffix(".safetensors"), index)
        finally:
            scratch.unlink(missing_ok=True)

    def collect(self, shards: Sequence[Shard], reader: Callable[[], StateStream], dist: Distributed) -> None:
        """Compute whatever was not stored while the answers were written."""
        missing = dist.shard(self.missing(shards))
        dist.barrier()  # So that every process has divided the same list.
        with collecting_bar(sum(shard.count for shard in missing), dist) as bar:
            for shard in missing:
                samples = read_samples(shard.path)
                with self.writing(dict(enumerate(samples))) as put:
                    for index, states in reader().stream(samples):
                        put(index, states)
                        bar.update()
        dist.barrier()

    def source(self, samples: Samples) -> StateSource:
        homes = [self._find(shard) for shard in samples.shards]

        @lru_cache(maxsize=1024)
        def spans(layout: RowFormat, name: str) -> Tensor:
            return read_tensors(layout.folder / f"{name}.safetensors")["spans"].clone()

        def read(number: int) -> Tensor:
            shard, index = samples.place(number)
            home = homes[shard]
            assert home is not None
            start, count = spans(*home)[index].tolist()
            return home[0].read(home[1], start, count, (*self.taps, FINAL))

        return lambda numbers: [read(number) for number in numbers]
