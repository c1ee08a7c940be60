"""Fit a head's `fc` so that a new target's hidden states give what the old target's gave.

Both targets read the same text. The regression goes from the new target's auxiliary hidden states,
as `fc` reads them, to the fused state that the old head makes of the old target's.

Shapes: N rows, I the input size of the new `fc`, H the head's hidden size.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from specdec.drafters.ngram_index import common_prefix_length
from specdec.errors import SpecdecError
from specdec.heads.tapped import TappedHead
from specdec.support.terminal import progress_bar
from specdec.target.model import Target
from specdec.train.data.features import StateReader
from specdec.train.data.packing import Packer
from specdec.train.data.sampler import bin_by_tokens
from specdec.train.data.shards import Sample, new_sample
from specdec.train.distributed import Distributed
from specdec.train.start.ridge import FIRST_PENALTY, Ridge
from specdec.train.start.token_bridge import TokenBridge

log = logging.getLogger(__name__)

TOKENS_PER_INPUT = 32
"""The most completion tokens to fit on for each input of `fc`. Up to about here, they add as much
as training does in the same time, and training does not make up for them."""
MIN_TOKENS = 8192
HELD_OUT_TOKENS = 2048
"""The completion tokens that choose the penalty."""
GROUP_TOKENS = 2048
"""The tokens whose hidden states are in memory at once."""


def tokens_to_fit(inputs: int) -> int:
    """Return the most completion tokens that a regression with this many inputs is fitted on."""
    return max(MIN_TOKENS, TOKENS_PER_INPUT * inputs)


@dataclass
class FusionFit:
    """Fits the `fc` of `head` to imitate `old_head` on `old_target`, over the samples of `packer`.

    Both heads must be on the device of `dist`.
    """

    head: TappedHead
    old_head: TappedHead
    old_target: Target
    bridge: TokenBridge
    packer: Packer
    dist: Distributed

    @torch.no_grad()
    def fit(self) -> Tensor:
        """Return the weight of `fc`, [H, I]. Every process must call this, and reads a share."""
        fc = self.head.fc
        trained = self._spread(self.packer.trained, tokens_to_fit(fc.in_features))
        held_out = self._spread(self.packer.held_out, HELD_OUT_TOKENS)
        examples = [self.packer.samples[number] for number in trained]
        old_reader = StateReader(
            self.old_target, self.old_head.config.taps, list(map(self._respell, examples))
        )
        ridge = Ridge(fc.in_features, fc.out_features, self.dist.device)
        total = len(self.dist.shard(trained)) + len(self.dist.shard(held_out))
        with progress_bar(
            total=total, desc="Mapping the head", unit="sample", disable=not self.dist.is_main
        ) as bar:
            for inputs, outputs, count in self._rows(trained, old_reader):
                ridge.add(inputs, outputs)
                bar.update(count)
            held_out_rows = []
            for inputs, outputs, count in self._rows(held_out, old_reader):
                held_out_rows.append((inputs, outputs))
                bar.update(count)
        ridge.all_reduce(self.dist.all_reduce)
        if not ridge.rows or not math.isfinite(ridge.gram.trace() + ridge.cross.sum()):
            raise SpecdecError(
                "The head cannot be mapped: the two targets gave no finite hidden states for the "
                "same text. Use a target.dtype other than float16, or --head.init random."
            )

        def held_out_error(weight: Tensor) -> float:
            errors = [(x @ weight.T - y).square().sum() for x, y in held_out_rows]
            return float(self.dist.all_reduce(sum(errors, weight.new_zeros(()))))

        if held_out:
            weight, penalty = ridge.solve_best(held_out_error)
        else:
            weight, penalty = ridge.solve(FIRST_PENALTY), FIRST_PENALTY
        log.debug("Fitted the map on %d tokens, with a penalty of %g.", ridge.rows, penalty)
        return weight

    def _spread(self, numbers: np.ndarray, tokens: int) -> list[int]:
        """Return evenly spaced ones of the samples `numbers`, with about `tokens` to draft from."""
        available = self.packer.anchor_counts[numbers].sum()
        if available <= tokens:
            return numbers.tolist()
        count = int(np.ceil(len(numbers) * tokens / available))
        return numbers[np.linspace(0, len(numbers) - 1, count).astype(int)].tolist()

    def _respell(self, sample: Sample) -> Sample:
        """Return the sample's text as a prompt of the old target, cut to what that can read."""
        old_tokens = self.bridge.align(sample.tokens.tolist()).old_tokens
        # A sample's last token gets no hidden states, so one more is added.
        return new_sample([*old_tokens[: self.old_target.max_model_len - 1], 0, 0])

    def _rows(
        self, numbers: Sequence[int], old_reader: StateReader
    ) -> Iterator[tuple[Tensor, Tensor, int]]:
        """Yield the regression's inputs [N, I] and outputs [N, H] for groups of samples.

        They are this process's share of `numbers`. The third item is the group's size.
        """
        samples = self.packer.samples
        earlier = dict(zip(numbers[1:], numbers, strict=False))
        for group in bin_by_tokens(self.dist.shard(numbers), self.packer.lengths, GROUP_TOKENS):
            batch = {number: samples[number] for number in group}
            states = self.packer.fetch(batch, self.dist.device)
            old_states = old_reader(list(map(self._respell, batch.values())))
            pairs = [
                self._pair(sample, samples[earlier.get(number, numbers[-1])], states[number], old)
                for (number, sample), old in zip(batch.items(), old_states, strict=True)
            ]
            inputs, outputs = map(torch.cat, zip(*pairs, strict=True))
            yield inputs, outputs, len(group)

    def _pair(
        self, sample: Sample, other: Sample, states: Tensor, old_states: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the inputs and outputs at the positions of a sample that both targets have.

        The part of its prompt that it shares with the `other` sample, such as a system prompt, is
        left out, and so is what would make the prompt outweigh the completion.
        """
        tokens = sample.tokens.tolist()
        completion_length = int(sample.loss_mask.sum())
        prompt_length = len(tokens) - completion_length
        shared_length = min(common_prefix_length(tokens, other.tokens.tolist()), prompt_length - 1)
        # The states of a first position are huge and unlike all others.
        start = max(1, shared_length, prompt_length - completion_length)
        # A head reads the states at one position beside the next token, and reads a new token as
        # its last old piece. So the old states to imitate are those just before that piece.
        old_positions = self.bridge.align(tokens).old_positions[1:] - 1
        is_paired = (old_positions > 0) & (old_positions < len(old_states))
        is_paired[:start] = False

        device = self.dist.device
        features = states[is_paired.nonzero()[:, 0], : self.head.fc.in_features]
        old_features = old_states[old_positions[is_paired], : self.old_head.fc.in_features]
        inputs = self.head.fc_input(features.to(device))
        outputs = self.old_head.fc(self.old_head.fc_input(old_features.to(device)))
        # Each row counts by its relative error, so that a few with outliers cannot dominate.
        scale = outputs.norm(dim=-1, keepdim=True).clamp(min=1e-6)
        return inputs / scale, outputs / scale
