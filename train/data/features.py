"""Compute the target's states for samples whose tokens are known."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor
from tqdm import tqdm

from specdec.drafters.interface import store_features
from specdec.drafters.ngram_index import agreement
from specdec.engine.blocks import BlockPool
from specdec.engine.scheduler import PREFILL_TOKENS
from specdec.engine.storage import BlockStorage
from specdec.ops.kv_cache import BLOCK_SIZE, NULL_BLOCK, KVCache, blocks_for
from specdec.ops.packed_attention import PackedAttention, Segment
from specdec.support.hardware import send
from specdec.support.terminal import progress_bar
from specdec.target.model import STATES_DTYPE, Target
from specdec.train.data.sampler import bin_by_tokens
from specdec.train.data.shards import Sample
from specdec.train.distributed import Distributed

SHORTEST_PREFIX, MOST_PREFIXES = 16, 4
RAREST_PREFIX = 32
"""A prefix is cached if at least about one in this many of the example prompts begin with it."""


def common_prefixes(prompts: Sequence[list[int]]) -> list[list[int]]:
    """The prefixes that are worth caching, such as system prompts. The most widely shared come first."""
    ordered, prefixes, sharers = sorted(prompts), list[list[int]](), len(prompts)
    while sharers >= max(2, len(prompts) // RAREST_PREFIX):
        # In sorted order, what the first and the last of a run have in common, the whole run has.
        for first in range(0, len(ordered) - sharers + 1, max(1, sharers // 4)):
            prefix = ordered[first][: agreement(ordered[first], ordered[first + sharers - 1])]
            if len(prefix) - max((agreement(prefix, known) for known in prefixes), default=0) > SHORTEST_PREFIX:
                prefixes = [*(known for known in prefixes if known != prefix[: len(known)]), prefix]
            if len(prefixes) == MOST_PREFIXES:
                return prefixes
        sharers = sharers * 2 // 3
    return prefixes


@torch.no_grad()
def _read(target: Target, samples: Sequence[Sample], attend: PackedAttention, taps: tuple[int, ...]) -> list[Tensor]:
    texts = [sample.tokens[segment.past : -1] for sample, segment in zip(samples, attend.segments, strict=True)]
    tokens = send(torch.cat(texts).long(), target.device)
    states = torch.cat(target.prefill(tokens[None], attend, taps, [sample.images for sample in samples]), -1)[0]
    # Rounded as stored states are, so that where they come from does not change the training.
    return list(states.to(STATES_DTYPE).split([len(text) for text in texts]))


def compute_states(target: Target, samples: Sequence[Sample], taps: tuple[int, ...]) -> list[Tensor]:
    """[T - 1, (taps + 1) * H] for each sample: features, then final states. The last token is never read."""
    segments = [Segment(len(sample.tokens) - 1) for sample in samples]
    return _read(target, samples, PackedAttention(segments, target.device), taps)


def _before_images(tokens: Tensor, sample: Sample) -> list[int]:
    """Only text is shared, since different images have the same tokens."""
    return tokens[: sample.images[0].start if sample.images else None].tolist()


class StateStream(Protocol):
    def stream(self, samples: Sequence[Sample]) -> Iterator[tuple[int, Tensor]]:
        """Each sample's index and states, in any order."""


class StateReader:
    """`compute_states` in bounded calls, with the prefixes that the `examples` share read only once.

    On a GPU a call takes `call_tokens`. A CPU gains nothing from large calls, and keeps to the size of a prefill.
    """

    def __init__(
        self, target: Target, taps: tuple[int, ...], examples: Sequence[Sample], call_tokens: int = PREFILL_TOKENS
    ) -> None:
        self.target, self.taps = target, taps
        self.call_tokens = call_tokens if target.device.type == "cuda" else PREFILL_TOKENS
        prompts = [_before_images(sample.tokens[~sample.loss_mask], sample) for sample in examples]
        # A recurrent state cannot be cut back to the part of a prefix that a sample shares.
        self.prefixes = [] if target.hybrid else common_prefixes(prompts)

    def __call__(self, samples: Sequence[Sample]) -> list[Tensor]:
        return [states for _, states in self.stream(samples)]

    def stream(self, samples: Sequence[Sample]) -> Iterator[tuple[int, Tensor]]:
        """Each sample's index and states, in order."""
        # A prefix counts too, since each sample's attention gets its own copy of those keys and values.
        for run in bin_by_tokens(range(len(samples)), [len(sample.tokens) - 1 for sample in samples], self.call_tokens):
            yield from zip(run, self._after_prefixes([samples[index] for index in run]), strict=True)

    def _after_prefixes(self, samples: Sequence[Sample]) -> list[Tensor]:
        if not self.prefixes:
            return compute_states(self.target, samples, self.taps)
        pool, storage = self._prefix_cache
        matches = [pool.match(_before_images(sample.tokens[:-2], sample)) for sample in samples]
        tables = [[block.id for block in (*match.shared, match.partial) if block] for match in matches]
        pasts = [match.length if match.length >= SHORTEST_PREFIX else 0 for match in matches]
        segments = [Segment(len(sample.tokens) - 1 - pasts[row], row, pasts[row]) for row, sample in enumerate(samples)]
        attend = PackedAttention(segments, self.target.device, self._cache(storage, tables), store=False)
        rests = _read(self.target, samples, attend, self.taps)
        blocks = [block for table in tables for block in table]
        cached = storage.states(blocks, len(blocks) * BLOCK_SIZE, self.taps).to(STATES_DTYPE)
        starts = cached.split([len(table) * BLOCK_SIZE for table in tables])
        return [torch.cat([start[:past], rest]) for start, past, rest in zip(starts, pasts, rests, strict=True)]

    @cached_property
    @torch.no_grad()
    def _prefix_cache(self) -> tuple[BlockPool, BlockStorage]:
        """Filled once and then only read, so that a sample's states do not depend on what was read before it."""
        pool = BlockPool(sum(blocks_for(len(prefix)) for prefix in self.prefixes))
        storage, device = BlockStorage(self.target, self.taps, pool.size), self.target.device
        for prefix in self.prefixes:
            blocks = pool.allocate(blocks_for(len(prefix)))
            attend = PackedAttention([Segment(len(prefix))], device, self._cache(storage, [[b.id for b in blocks]]))
            features, _ = self.target(send(torch.tensor([prefix]), device), attend.positions, attend, storage.taps)
            assert attend.slots is not None
            store_features(storage.features, attend.slots, features[0])
            pool.publish(blocks, prefix, len(prefix) - 1, drafted=0)
        return pool, storage

    def _cache(self, storage: BlockStorage, tables: list[list[int]]) -> KVCache:
        """The target's KV cache in `storage`, with these blocks in each row."""
        width = max(map(len, tables))
        table = torch.tensor([own + [NULL_BLOCK] * (width - len(own)) for own in tables], dtype=torch.long)
        return storage.attach("target", self.target.new_cache(len(tables), 0), send(table, self.target.device))


def collecting_bar(total: int, dist: Distributed) -> tqdm:
    return progress_bar(
        total=total, desc="Collecting hidden states", unit="sample", disable=not (dist.is_main and total)
    )


def states_in_memory(reader: StateReader, samples: Sequence[Sample], dist: Distributed) -> list[Tensor]:
    """Every sample's states on the host. Each process computes a share."""
    every = list(samples)
    runs = bin_by_tokens(range(len(every)), [len(sample.tokens) for sample in every], PREFILL_TOKENS)
    found = []
    with collecting_bar(sum(map(len, dist.shard(runs))), dist) as bar:
        for run in dist.shard(runs):
            found += [(run[i], states.to("cpu", copy=True)) for i, states in reader.stream([every[n] for n in run])]
            bar.update(len(run))
    return [states for _, states in sorted(dist.all_gather(found), key=lambda pair: pair[0])]
