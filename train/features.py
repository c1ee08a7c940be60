"""The target's states for training: recomputed, held in memory, or read from the run folder."""

import logging
import shutil
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from tqdm import tqdm

from specdec.attention import PackedAttention, Segment
from specdec.decoder.loop import PREFILL_TOKENS, STATES_DTYPE
from specdec.errors import SpecdecError
from specdec.formats import Format
from specdec.target.info import TargetInfo
from specdec.target.model import Target

from . import manifest
from .batches import fill
from .corpus import Corpus, Shard
from .packs import StateSource
from .recipe import Recipe
from .shards import Sample, has_states, write_states

log = logging.getLogger(__name__)

FORMAT = Format("specdec-features", 1)
MEMORY_BYTES = 4 * 10**9


def state_bytes(tokens: int, info: TargetInfo, taps: tuple[int, ...]) -> int:
    return tokens * (len(taps) + 1) * info.width * STATES_DTYPE.itemsize


@torch.no_grad()
def compute_states(target: Target, samples: Sequence[Sample], taps: tuple[int, ...]) -> list[Tensor]:
    lengths = [len(sample.tokens) - 1 for sample in samples]
    attend = PackedAttention([Segment(length) for length in lengths], target.device)
    tokens = torch.cat([sample.tokens[:-1] for sample in samples]).to(target.device, torch.long)
    states = torch.cat(target(tokens[None], attend.positions, attend, taps), -1)[0]
    # Rounded as stored states are, so that where they come from does not change the training.
    return list(states.to(STATES_DTYPE).split(lengths))


def _compute_all(target: Target, samples: Sequence[Sample], taps: tuple[int, ...], bar: tqdm) -> list[Tensor]:
    states = []
    for pack in fill(range(len(samples)), [len(sample.tokens) for sample in samples], PREFILL_TOKENS):
        states += [tensor.to("cpu", copy=True) for tensor in compute_states(target, [samples[i] for i in pack], taps)]
        bar.update(len(pack))
    return states


def _bar(total: int, quiet: bool) -> tqdm:
    return tqdm(total=total, desc="Collecting hidden states", unit="sample", disable=quiet or not total)


def computed_source(
    target: Target, samples: Sequence[Sample], taps: tuple[int, ...], mode: str, quiet: bool
) -> StateSource:
    size = state_bytes(sum(len(sample.tokens) for sample in samples), target.info, taps)
    if mode == "online" or (mode == "auto" and size > MEMORY_BYTES):
        log.info("Hidden states (%.2f GB) are recomputed for each batch.", size / 1e9)
        return lambda numbers: compute_states(target, [samples[number] for number in numbers], taps)
    log.info("Hidden states (%.2f GB) are held in memory.", size / 1e9)
    with _bar(len(samples), quiet) as bar:
        states = _compute_all(target, samples, taps, bar)
    return lambda numbers: [states[number] for number in numbers]


class FeatureStore:
    """A states file for each shard of samples."""

    def __init__(self, recipe: Recipe, info: TargetInfo, taps: tuple[int, ...]) -> None:
        self.folder, self.info, self.taps = recipe.output / "features", info, taps
        self.shard_size, self.max_new_tokens = recipe.data.shard_size, recipe.data.max_new_tokens
        self.settings = {"target.model (its weights)": info.identity, "head.taps": list(taps)}
        manifest.read_manifest(FORMAT, self.folder, self.settings)

    def reserve(self, corpus: Corpus) -> None:
        """State the size, and refuse if the disk cannot hold it."""
        missing = [shard for shard in corpus.shards if not (self.folder / shard.name).exists()]
        tokens = sum(len(prompt.tokens) + self.max_new_tokens for shard in missing for prompt in shard.prompts)
        size, free = state_bytes(tokens, self.info, self.taps), shutil.disk_usage(self.folder.parent).free
        if size > free:
            raise SpecdecError(
                f"Storing hidden states needs up to {size / 1e9:.1f} GB in {self.folder}, and {free / 1e9:.1f} GB is "
                "free. Free some space, or set data.features to online."
            )
        if missing:
            log.info("Hidden states will take up to %.2f GB in %s.", size / 1e9, self.folder)
        FORMAT.write(self.folder / manifest.NAME, {"settings": self.settings})

    def collect(self, corpus: Corpus, shards: Sequence[Shard], target: Target, quiet: bool) -> None:
        """Compute whatever was not stored while the answers were written."""
        missing = [shard for shard in shards if not has_states(self.folder / shard.name, corpus.read(shard))]
        with _bar(sum(len(shard.prompts) for shard in missing), quiet) as bar:
            for shard in missing:
                samples = corpus.read(shard)
                write_states(self.folder / shard.name, samples, _compute_all(target, samples, self.taps, bar))

    def source(self, corpus: Corpus) -> StateSource:
        @lru_cache(maxsize=512)
        def mapped(shard: int) -> Any:
            return safe_open(self.folder / corpus.shards[shard].name, "pt")

        return lambda numbers: [mapped(n // self.shard_size).get_tensor(str(n % self.shard_size)) for n in numbers]
