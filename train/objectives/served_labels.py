"""Labels as the verifier sees them: after each sample's JSON schema, logit bias and penalties.

Temperature, min-p, top-k and top-p are left out, since a drafter applies those to its own logits.
"""

import json
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from specdec.engine.options import make_params
from specdec.ops.penalties import BatchPenalties, PrecedingTokens, apply_token_bitmask
from specdec.support.hardware import copy_to_device
from specdec.target.grammar import Grammars, is_allowed
from specdec.train.data.packing import Pack
from specdec.train.data.shards import Sample

MAX_EXPANDED_ROWS = 64
"""Logits are expanded to the full vocabulary for this many positions at a time."""
FORBIDDEN_LOGIT = -1e4
"""It is finite, so that a label exists even where the schema allows no draft token."""


class ServedSample:
    """Applies one sample's JSON schema, logit bias and penalties to the target's logits."""

    def __init__(
        self, sample: Sample, get_grammars: Callable[[], Grammars], vocab_size: int
    ) -> None:
        options = json.loads(sample.options or "{}")
        self._sample = sample
        self._get_grammars = get_grammars
        self._vocab_size = vocab_size
        self._params = make_params(**options)
        self._prompt_length = int((~sample.loss_mask).sum())
        self.greedy = self._params.sampling.greedy if "temperature" in options else None
        """Whether the sample was decoded greedily, or None if it states no temperature."""

    @cached_property
    def _grammar_bitmasks(self) -> np.ndarray:
        """The bitmask of the tokens that the schema allows, at each position of the completion.

        A logged completion may leave the grammar, and is unconstrained from there on.
        """
        assert self._params.schema is not None
        matcher = self._get_grammars().matcher(self._params.schema, self._sample.prompt())
        completion = self._sample.tokens[self._prompt_length :]
        bitmasks = np.full((len(completion), len(matcher.allowed())), 255, np.uint8)
        for index, token in enumerate(completion.tolist()):
            bitmask = matcher.allowed()
            if not is_allowed(bitmask, token):
                break
            bitmasks[index] = bitmask
            if token in matcher.stops:
                break
            matcher.advance(token)
        return bitmasks

    @property
    def changes_logits(self) -> bool:
        """Whether the sample has a schema, a logit bias or a penalty."""
        return bool(self._params.schema or self._params.adjustments.active)

    def process(self, logits: Tensor, positions: Tensor, ids: Tensor) -> Tensor:
        """Return `logits` [R, len(ids)] after the sample's schema, logit bias and penalties.

        They are the target's logits for the tokens `ids`, at the sample's `positions` [R].
        """
        if not self.changes_logits:
            return logits
        full_logits = logits.new_zeros(len(logits), self._vocab_size, dtype=torch.float32)
        full_logits.index_copy_(1, ids, logits.float())
        if self._params.schema:
            bitmasks = self._grammar_bitmasks[positions.numpy() + 1 - self._prompt_length]
            allowed = copy_to_device(torch.from_numpy(bitmasks), logits.device)
            full_logits = apply_token_bitmask(full_logits, allowed, FORBIDDEN_LOGIT)
        if self._params.adjustments.active:
            full_logits = self._apply_penalties(full_logits, positions)
        return full_logits[:, ids]

    def _apply_penalties(self, logits: Tensor, positions: Tensor) -> Tensor:
        """Apply the penalties and logit bias to full-vocabulary `logits` at `positions`."""
        device = logits.device
        host_penalties = BatchPenalties.of([self._params.adjustments], [self._prompt_length])
        token_positions = torch.arange(int(positions.max()) + 1)
        tokens = self._sample.tokens[token_positions].long()[None]
        visible = (token_positions <= positions[:, None])[None]
        preceding = PrecedingTokens._make(
            copy_to_device(x, device) for x in (tokens, token_positions, visible)
        )
        penalties = BatchPenalties._make(copy_to_device(x, device) for x in host_penalties)
        return penalties.apply(logits[None], preceding)[0]


class ServedLabels:
    """Processes the target's logits for a packed micro-batch whose samples have request options."""

    def __init__(self, pack: Pack, get_grammars: Callable[[], Grammars], vocab_size: int) -> None:
        self._samples = [ServedSample(sample, get_grammars, vocab_size) for sample in pack.samples]
        self._sample_starts = torch.tensor([0, *accumulate(pack.lengths)])

    def processed_logits(
        self, logits: Tensor, slots: Tensor, ids: Tensor
    ) -> Iterator[tuple[Tensor, bool | None]]:
        """Yield `logits` in consecutive pieces, each after its sample's schema, bias and penalties.

        Each piece comes with whether its sample is greedy. `logits` are those of the tokens `ids`,
        at the micro-batch's ascending `slots`.
        """
        same_greediness = len({sample.greedy for sample in self._samples}) == 1
        if same_greediness and not any(sample.changes_logits for sample in self._samples):
            yield logits, self._samples[0].greedy
            return
        sample_of_slot = torch.searchsorted(self._sample_starts, slots, right=True) - 1
        sample_indices, counts = sample_of_slot.unique_consecutive(return_counts=True)
        sizes = counts.tolist()
        for index, sample_logits, sample_slots in zip(
            sample_indices.tolist(), logits.split(sizes), slots.split(sizes), strict=True
        ):
            sample = self._samples[index]
            positions = sample_slots - self._sample_starts[index]
            for start in range(0, len(positions), MAX_EXPANDED_ROWS):
                piece = slice(start, start + MAX_EXPANDED_ROWS)
                yield sample.process(sample_logits[piece], positions[piece], ids), sample.greedy
