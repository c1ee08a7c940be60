"""Store hidden states on disk: a flat file for each shard, named by the digest of its samples."""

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
from specdec.train.data.features import StateStream, hidden_states_bar
from specdec.train.data.packing import StateSource
from specdec.train.data.shards import Sample, Samples, Shard, digest, read_samples
from specdec.train.distributed import Distributed
from specdec.train.recipe import Recipe

log = logging.getLogger(__name__)

FORMAT = Format("specdec-features", 1)
FP8 = torch.float8_e4m3fn
SCALE_BYTES = 4
"""The size of the float32 scale that follows each FP8 hidden state."""


@dataclass(frozen=True)
class RowFormat:
    """The folder and binary layout of one run's stored hidden states.

    A row is one token position: each auxiliary hidden state, and then the final one. In FP8 each is
    followed by its scale. A shard has a data file of rows, and an index of each sample's span.
    """

    folder: Path
    layers: tuple[int, ...]
    hidden_size: int
    dtype: str

    @property
    def row_bytes(self) -> int:
        """The bytes that one token position takes."""
        if self.dtype == "fp8":
            return len(self.layers) * (self.hidden_size + SCALE_BYTES)
        return len(self.layers) * 2 * self.hidden_size

    def data_path(self, shard_digest: str) -> Path:
        """Return the path of the file that holds a shard's hidden states."""
        return self.folder / f"{shard_digest}.bin"

    def index_path(self, shard_digest: str) -> Path:
        """Return the path of the file that says where each sample's hidden states lie."""
        return self.folder / f"{shard_digest}.safetensors"

    def encode(self, states: Tensor) -> np.ndarray:
        """Convert hidden states of [T, layers, H] to their stored bytes, quantized if in FP8."""
        if self.dtype != "fp8":
            return states.to(STATES_DTYPE).view(torch.uint8).cpu().numpy()
        # Layers differ in size by orders of magnitude, so each has its own scale.
        absmax = states.float().abs().amax(-1, keepdim=True)
        scales = (absmax / torch.finfo(FP8).max).clamp(min=1e-30)
        quantized = (states / scales).to(FP8)
        return torch.cat([quantized.view(torch.uint8), scales.view(torch.uint8)], -1).cpu().numpy()

    def read(self, shard_digest: str, start: int, count: int, layers: Sequence[int]) -> Tensor:
        """Read `count` positions from `start` in a shard's file. Return [count, layers * H].

        The memory map lasts only for this read, so its pages never pile up in the process.
        """
        shape = (count, len(self.layers), self.row_bytes // len(self.layers))
        offset = start * self.row_bytes
        mapped = np.memmap(self.data_path(shard_digest), np.uint8, "r", offset, shape)
        layer_indices = [self.layers.index(layer) for layer in layers]
        rows = torch.from_numpy(np.take(mapped, layer_indices, 1))
        if self.dtype != "fp8":
            return rows.view(STATES_DTYPE).flatten(1)
        value_bytes, scale_bytes = rows.split([self.hidden_size, SCALE_BYTES], -1)
        values = value_bytes.contiguous().view(FP8).float()
        scales = scale_bytes.contiguous().view(torch.float32)
        return (values * scales).to(STATES_DTYPE).flatten(1)

    def has_shard(self, shard_digest: str, samples: Sequence[Sample]) -> bool:
        """Return whether a shard's index and data exist, with the right size for its `samples`."""
        data_path = self.data_path(shard_digest)
        if not (self.index_path(shard_digest).exists() and data_path.exists()):
            return False
        num_rows = sum(len(sample.tokens) - 1 for sample in samples)
        return data_path.stat().st_size == num_rows * self.row_bytes

    def is_intact(self, shard_digest: str) -> bool:
        """Return whether a shard's files match their checksums. Data stored without one passes."""
        index_path = self.index_path(shard_digest)
        if not is_intact(index_path):
            return False
        expected = read_tensors(index_path).get("rows_crc32")
        if expected is None:
            return True
        checksum = 0
        with self.data_path(shard_digest).open("rb") as file:
            while block := file.read(2**24):
                checksum = zlib.crc32(block, checksum)
        return checksum == int(expected)


def own_layout(recipe: Recipe, info: TargetInfo, taps: tuple[int, ...]) -> RowFormat:
    """Return the layout in which this run stores the layers `taps` and the final hidden state."""
    layers = (*(tap for tap in taps if tap != FINAL), FINAL)
    return RowFormat(recipe.output / "features", layers, info.hidden_size, recipe.data.store_dtype)


class FeatureStore:
    """A run's hidden states on disk.

    It writes only to its own run. It also reads the stores of `reused_runs` that have the same
    target and every layer in `taps`.
    """

    def __init__(
        self,
        recipe: Recipe,
        info: TargetInfo,
        taps: tuple[int, ...],
        reused_runs: Sequence[Path] = (),
    ) -> None:
        """Find the usable stores, and raise if this run's own was made with other settings."""
        self.taps = taps
        self.own = own_layout(recipe, info, taps)
        """The layout of this run's store."""
        self.max_new_tokens = recipe.data.max_new_tokens
        self._from_server = recipe.data.features == "server"
        self.settings = {
            manifest.WEIGHTS: info.identity,
            "head.taps": list(self.own.layers[:-1]),
            "data.store_dtype": self.own.dtype,
        }
        self.layouts = [self.own]
        """The layouts of all stores that can be read, with this run's first."""
        for folder in (self.own.folder, *(run / "features" for run in reused_runs)):
            manifest_path = folder / manifest.NAME
            if not manifest_path.exists():
                continue
            stored = manifest.update_weights_identity(FORMAT.read(manifest_path)["settings"], info)
            if folder == self.own.folder:
                manifest.require_same(stored, self.settings, folder)
                continue
            layers = (*stored["head.taps"], FINAL)
            if stored[manifest.WEIGHTS] == info.identity and set(taps) <= set(layers):
                dtype = stored["data.store_dtype"]
                self.layouts.append(RowFormat(folder, layers, info.hidden_size, dtype))

    def _find_shard(self, shard: Shard) -> tuple[RowFormat, str] | None:
        """Return the store that holds a shard's hidden states and the shard's digest, or None."""
        if not shard.path.exists():
            return None
        samples = read_samples(shard.path)
        shard_digest = digest(samples)
        for layout in self.layouts:
            if layout.has_shard(shard_digest, samples):
                return layout, shard_digest
        return None

    def missing(self, shards: Sequence[Shard]) -> list[Shard]:
        """Return the shards whose hidden states are in no store."""
        return [shard for shard in shards if self._find_shard(shard) is None]

    def bytes_needed(self, shards: Sequence[Shard]) -> int:
        """Return an upper bound on the disk space that the shards' missing hidden states need.

        Completions that are yet to be generated count as reaching their length limit.
        """
        num_tokens = 0
        for shard in self.missing(shards):
            if shard.path.exists():
                num_tokens += sum(len(sample.tokens) for sample in read_samples(shard.path))
            else:
                num_tokens += shard.tokens + shard.count * self.max_new_tokens
        return num_tokens * self.own.row_bytes

    def reserve(self, shards: Sequence[Shard]) -> None:
        """Prepare to store the shards' hidden states, or raise if the disk cannot hold them.

        This deletes partial and damaged files, logs the size, and writes the manifest.
        """
        folder = self.own.folder
        for leftover in folder.glob(".*.partial"):
            leftover.unlink()
        self._delete_damaged(shards)
        size = self.bytes_needed(shards)
        self.require_room(size)
        if size:
            log.info("Hidden states will take up to %.2f GB in %s.", size / 1e9, folder)
            FORMAT.write(folder / manifest.NAME, {"settings": self.settings})

    def require_room(self, size: int) -> None:
        """Raise `SpecdecError` if the store's disk has fewer than `size` bytes free."""
        folder = self.own.folder
        existing_parent = next(filter(Path.exists, folder.resolve().parents))
        free = shutil.disk_usage(existing_parent).free
        if size > free:
            no_store = "data.stream to true" if self._from_server else "data.features to online"
            raise SpecdecError(
                f"Storing hidden states needs up to {size / 1e9:.1f} GB in {folder}, and "
                f"{free / 1e9:.1f} GB is free. Free some space, halve it with data.store_dtype: "
                f"fp8, or set {no_store}."
            )

    def _delete_damaged(self, shards: Sequence[Shard]) -> None:
        """Verify the shards' stored states, and delete damaged ones for `collect` to recompute.

        This reads the whole store once. Damage in another run's store raises `SpecdecError`.
        """
        for layout, shard_digest in filter(None, map(self._find_shard, shards)):
            if layout.is_intact(shard_digest):
                continue
            path = layout.data_path(shard_digest)
            if layout is not self.own:
                raise SpecdecError(
                    f"{path} is damaged. Delete it, and run again to compute those states here."
                )
            log.warning("%s is damaged, so its hidden states are computed again.", path)
            path.unlink()

    @contextmanager
    def writing(self, samples: dict[int, Sample]) -> Iterator[Callable[[int, Tensor], None]]:
        """Open a shard's file, and yield a function that writes one sample's hidden states to it.

        The function takes the sample's index and states, in any order, so that a shard is never in
        memory. `samples` must be complete when the block ends, since its digest names the file.
        """
        layout = self.own
        partial_path = layout.folder / f".{uuid.uuid4().hex}.partial"
        spans: dict[int, tuple[int, int]] = {}
        checksum = 0
        try:
            partial_path.touch(OWNER_ONLY)  # A prompt can be recovered from its hidden states.
            with partial_path.open("wb") as file:

                def write_states(index: int, states: Tensor) -> None:
                    """Append a sample's states to the file, and record where they start."""
                    nonlocal checksum
                    spans[index] = (file.tell() // layout.row_bytes, len(states))
                    by_layer = states.unflatten(1, (-1, layout.hidden_size))
                    # A head that takes the final state as input gets it twice. It is stored once.
                    encoded = layout.encode(by_layer[:, -len(layout.layers) :]).tobytes()
                    checksum = zlib.crc32(encoded, checksum)
                    file.write(encoded)

                yield write_states
                file.flush()
                os.fsync(file.fileno())
            shard_digest = digest([samples[index] for index in range(len(samples))])
            partial_path.replace(layout.data_path(shard_digest))
            index_tensors = {
                "spans": torch.tensor([spans[index] for index in sorted(spans)]),
                "rows_crc32": torch.tensor(checksum),
            }
            write_tensors(layout.index_path(shard_digest), index_tensors)
        finally:
            partial_path.unlink(missing_ok=True)

    def collect(
        self, shards: Sequence[Shard], get_reader: Callable[[], StateStream], dist: Distributed
    ) -> None:
        """Compute and store the hidden states that were not stored during generation.

        The processes divide the shards. `get_reader` is called only if states are missing.
        """
        missing = dist.shard(self.missing(shards))
        dist.barrier()  # So that every process has divided the same list.
        with hidden_states_bar(sum(shard.count for shard in missing), dist) as bar:
            for shard in missing:
                samples = read_samples(shard.path)
                with self.writing(dict(enumerate(samples))) as write_states:
                    for index, states in get_reader().stream(samples):
                        write_states(index, states)
                        bar.update()
        dist.barrier()

    def source(self, samples: Samples) -> StateSource:
        """Return a function that reads the stored hidden states of `samples`, by their numbers."""
        locations = [self._find_shard(shard) for shard in samples.shards]

        @lru_cache(maxsize=1024)
        def read_spans(layout: RowFormat, shard_digest: str) -> Tensor:
            """Return the first row and the number of rows of each sample in a shard's file."""
            return read_tensors(layout.index_path(shard_digest))["spans"].clone()

        def read_states(number: int) -> Tensor:
            """Read one sample's auxiliary and final hidden states from disk."""
            shard_index, index = samples.locate(number)
            location = locations[shard_index]
            assert location is not None
            layout, shard_digest = location
            start, count = read_spans(layout, shard_digest)[index].tolist()
            return layout.read(shard_digest, start, count, (*self.taps, FINAL))

        return lambda numbers: [read_states(number) for number in numbers]
