"""Labels as the verifier will see them: the target's logits under each sample's own schema, bias and penalties.

The temperature, min-p, top-k and top-p stay out of them, since a drafter applies those to its own logits.
"""

import json
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from specdec.engine.options import make_params
from specdec.ops.penalties import BatchPenalties, Preceding, masked
from specdec.support.hardware import send
from specdec.target.grammar import Grammars, is_allowed
from specdec.train.data.packing import Pack
from specdec.train.data.shards import Sample

ROWS = 64
"""Logits are widened to the whole vocabulary for this many positions at a time."""
FORBIDDEN = -1e4
"""Finite, so that a label exists even where the schema allows no token of the draft vocabulary."""


class ServedSample:
    def __init__(self, sample: Sample, grammars: Callable[[], Grammars], vocab_size: int) -> None:
        options = json.loads(sample.options or "{}")
        self._sample, self._grammars, self._vocab_size = sample, grammars, vocab_size
        self._settings, self._prompt_length = make_params(**options), int((~sample.loss_mask).sum())
        self.greedy = self._settings.sampling.greedy if "temperature" in options else None
        """None if the sample does not say."""

    @cached_property
    def _allowed(self) -> np.ndarray:
        """The mask for each token of the answer. A logged answer may leave the grammar, and is free from there on."""
        assert self._settings.schema is not None
        matcher, answer = self._grammars().matcher(self._settings.schema), self._sample.tokens[self._prompt_length :]
        masks = np.full((len(answer), len(matcher.allowed())), 255, np.uint8)
        for number, token in enumerate(answer.tolist()):
            if not is_allowed(bits := matcher.allowed(), token):
                break
            masks[number] = bits
            if token in matcher.stops:
                break
            matcher.advance(token)
        return masks

    @property
    def adjusts(self) -> bool:
        return bool(self._settings.schema or self._settings.adjustments.active)

    def adjusted(self, logits: Tensor, positions: Tensor, ids: Tensor) -> Tensor:
        """`logits` [R, V] are of the tokens `ids`, and are those that the target gives at `positions` [R]."""
        settings, device = self._settings, logits.device
        if not self.adjusts:
            return logits
        whole = logits.new_zeros(len(logits), self._vocab_size, dtype=torch.float32).index_copy_(1, ids, logits.float())
        if settings.schema:
            allowed = torch.from_numpy(self._allowed[positions.numpy() + 1 - self._prompt_length])
            whole = masked(whole, send(allowed, device), FORBIDDEN)
        if settings.adjustments.active:
            own = BatchPenalties.of([settings.adjustments], [self._prompt_length])
            places = torch.arange(int(positions.max()) + 1)
            text = self._sample.tokens[places].long()[None], places, (places <= positions[:, None])[None]
            before = Preceding._make(send(each, device) for each in text)
            whole = BatchPenalties._make(send(each, device) for each in own).apply(whole[None], before)[0]
        return whole[:, ids]


class ServedLabels:
    """For a pack in which some sample has options."""

    def __init__(self, pack: Pack, grammars: Callable[[], Grammars], vocab_size: int) -> None:
        self._samples = [ServedSample(sample, grammars, vocab_size) for sample in pack.samples]
        self._starts = torch.tensor([0, *accumulate(pack.lengths)])

    def pieces(self, logits: Tensor, slots: Tensor, ids: Tensor) -> Iterator[tuple[Tensor, bool | None]]:
        """The adjusted `logits` of the pack's ascending `slots`, in order, each with whether its sample is greedy."""
        if len({sample.greedy for sample in self._samples}) == 1 and not any(each.adjusts for each in self._samples):
            yield logits, self._samples[0].greedy
            return
        owners, counts = (torch.searchsorted(self._starts, slots, right=True) - 1).unique_consecutive(
            return_counts=True
        )
        parts = zip(owners.tolist(), logits.split(counts.tolist()), slots.split(counts.tolist()), strict=True)
        for owner, own_logits, own_slots in parts:
            sample, positions = self._samples[owner], own_slots - self._starts[owner]
            for rows, at in zip(own_logits.split(ROWS), positions.split(ROWS), strict=True):
                yield sample.adjusted(rows, at, ids), sample.greedy
