"""Compute the target's states for samples whose tokens are known."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from specdec.attention import PackedAttention, Scoring, Segment, causal_attention
from specdec.decoder.call import PREFILL_TOKENS
from specdec.decoder.requests import STATES_DTYPE
from specdec.target.model import Target
from specdec.terminal import progress_bar

from .batches import fill
from .prefixes import best_prefix, shared_prefixes
from .shards import Sample
from .team import Team

SHORTEST_PREFIX = 16
Memory = dict[int, tuple[Tensor, Tensor]]
"""Each layer's keys and values for a prefix."""


class _Prefixed(PackedAttention):
    """Each segment follows the first `past` tokens of a prefix. An empty `memory` is filled with the segment's own."""

    def __init__(self, segments: Sequence[Segment], device: torch.device, memory: Memory) -> None:
        super().__init__(segments, device)
        self._memory = memory

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        known = self._memory.setdefault(layer, (k, v))
        lengths, outputs = [segment.length for segment in self._segments], []
        for segment, queries, *own in zip(self._segments, *(x.split(lengths, 2) for x in (q, k, v)), strict=True):
            keys, values = (torch.cat([old[:, :, : segment.past], new], 2) for old, new in zip(known, own, strict=True))
            outputs.append(causal_attention(queries, keys, values, scoring))
        return torch.cat(outputs, 1)


@torch.no_grad()
def _read(target: Target, texts: Sequence[Tensor], attend: PackedAttention, taps: tuple[int, ...]) -> list[Tensor]:
    tokens = torch.cat(list(texts)).to(target.device, torch.long)
    states = torch.cat(target(tokens[None], attend.positions, attend, taps), -1)[0]
    # Rounded as stored states are, so that where they come from does not change the training.
    return list(states.to(STATES_DTYPE).split([len(text) for text in texts]))


def compute_states(target: Target, samples: Sequence[Sample], taps: tuple[int, ...]) -> list[Tensor]:
    """[T - 1, (taps + 1) * H] for each sample: features, then final states. The last token is never read."""
    texts = [sample.tokens[:-1] for sample in samples]
    return _read(target, texts, PackedAttention([Segment(len(text)) for text in texts], target.device), taps)


class StateReader:
    """`compute_states` in bounded calls, with the prefixes that the `examples` share read only once."""

    def __init__(self, target: Target, taps: tuple[int, ...], examples: Sequence[Sample]) -> None:
        self.target, self.taps = target, taps
        prompts = [sample.tokens[~sample.loss_mask] for sample in examples]
        # A recurrent state cannot be cut back to the part of a prefix that a sample shares.
        self.prefixes = [] if target.hybrid else shared_prefixes(prompts, SHORTEST_PREFIX)
        self._known: dict[int, tuple[Memory, Tensor]] = {}

    def __call__(self, samples: Sequence[Sample]) -> list[Tensor]:
        found = dict(self.stream(samples))
        return [found[index] for index in range(len(samples))]

    def stream(self, samples: Sequence[Sample]) -> Iterator[tuple[int, Tensor]]:
        """Each sample's index and states, in any order."""
        matches = [best_prefix(sample.tokens[:-2], self.prefixes, SHORTEST_PREFIX) for sample in samples]
        lengths = [len(sample.tokens) - 1 - past for sample, (_, past) in zip(samples, matches, strict=True)]
        groups = defaultdict(list)
        for index, (prefix, _) in enumerate(matches):
            groups[prefix].append(index)
        for prefix, members in groups.items():
            for run in fill(members, lengths, PREFILL_TOKENS):
                if prefix is None:
                    yield from zip(run, compute_states(self.target, [samples[i] for i in run], self.taps), strict=True)
                    continue
                memory, start = self._prefix(prefix)
                segments = [Segment(lengths[index], past=matches[index][1]) for index in run]
                texts = [samples[index].tokens[matches[index][1] : -1] for index in run]
                rests = _read(self.target, texts, _Prefixed(segments, self.target.device, memory), self.taps)
                for index, segment, rest in zip(run, segments, rests, strict=True):
                    yield index, torch.cat([start[: segment.past], rest])

    def _prefix(self, number: int) -> tuple[Memory, Tensor]:
        if number not in self._known:
            text, memory = self.prefixes[number], Memory()
            attend = _Prefixed([Segment(len(text))], self.target.device, memory)
            self._known[number] = memory, _read(self.target, [text], attend, self.taps)[0]
        return self._known[number]


def collecting_bar(total: int, team: Team) -> tqdm:
    return progress_bar(total=total, desc="Collecting hidden states", unit="sample", disable=not (team.main and total))


def states_in_memory(reader: StateReader, samples: Sequence[Sample], team: Team) -> list[Tensor]:
    """Every sample's states on the host. Each process computes a share."""
    every = list(samples)
    runs = fill(range(len(every)), [len(sample.tokens) for sample in every], PREFILL_TOKENS)
    found = []
    with collecting_bar(sum(map(len, team.own(runs))), team) as bar:
        for run in team.own(runs):
            found += [(run[i], states.to("cpu", copy=True)) for i, states in reader.stream([every[n] for n in run])]
            bar.update(len(run))
    return [states for _, states in sorted(team.gather(found), key=lambda pair: pair[0])]
