"""Compute the target's states for samples whose tokens are known."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor
from tqdm import tqdm

from specdec.engine.scheduler import PREFILL_TOKENS
from specdec.ops.attention import PackedAttention, Segment
from specdec.ops.kv_cache import KVCache
from specdec.support.hardware import send
from specdec.support.terminal import progress_bar
from specdec.target.model import STATES_DTYPE, Target
from specdec.train.data.prefixes import best_prefix, shared_prefixes
from specdec.train.data.sampler import bin_by_tokens
from specdec.train.data.shards import Sample
from specdec.train.distributed import Distributed

SHORTEST_PREFIX = 16


@torch.no_grad()
def _read(target: Target, texts: Sequence[Tensor], attend: PackedAttention, taps: tuple[int, ...]) -> list[Tensor]:
    tokens = send(torch.cat(list(texts)).long(), target.device)
    states = torch.cat(target(tokens[None], attend.positions, attend, taps), -1)[0]
    # Rounded as stored states are, so that where they come from does not change the training.
    return list(states.to(STATES_DTYPE).split([len(text) for text in texts]))


def compute_states(target: Target, samples: Sequence[Sample], taps: tuple[int, ...]) -> list[Tensor]:
    """[T - 1, (taps + 1) * H] for each sample: features, then final states. The last token is never read."""
    texts = [sample.tokens[:-1] for sample in samples]
    return _read(target, texts, PackedAttention([Segment(len(text)) for text in texts], target.device), taps)


class StateReader:
    """`compute_states` in bounded calls, with the prefixes that the `examples` share read only once.

    On a GPU a call takes `call_tokens`. A CPU gains nothing from large calls, and keeps to the size of a prefill.
    """

    def __init__(
        self, target: Target, taps: tuple[int, ...], examples: Sequence[Sample], call_tokens: int = PREFILL_TOKENS
    ) -> None:
        self.target, self.taps = target, taps
        self.call_tokens = call_tokens if target.device.type == "cuda" else PREFILL_TOKENS
        prompts = [sample.tokens[~sample.loss_mask] for sample in examples]
        # A recurrent state cannot be cut back to the part of a prefix that a sample shares.
        self.prefixes = [] if target.hybrid else shared_prefixes(prompts, SHORTEST_PREFIX)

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
        cache, starts = self._known
        segments, texts = [], []
        for sample in samples:
            prefix, past = best_prefix(sample.tokens[:-2], self.prefixes, SHORTEST_PREFIX)
            texts.append(sample.tokens[past:-1])
            segments.append(Segment(len(texts[-1]), prefix or 0, past))
        rests = _read(self.target, texts, PackedAttention(segments, self.target.device, cache, store=False), self.taps)
        return [torch.cat([starts[row][:past], rest]) for (_, row, past), rest in zip(segments, rests, strict=True)]

    @cached_property
    def _known(self) -> tuple[KVCache, list[Tensor]]:
        """The prefixes' keys and values, a row for each, and their states."""
        segments = [Segment(len(text), row) for row, text in enumerate(self.prefixes)]
        cache = self.target.new_cache(len(segments), max(map(len, self.prefixes)))
        return cache, _read(self.target, self.prefixes, PackedAttention(segments, self.target.device, cache), self.taps)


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
