"""Change the target's logits before the temperature: grammar mask, logit bias, then penalties.

Shapes: B rows, T positions, S tokens of text, V vocabulary.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.limits import MAX_BIASED_TOKENS
from specdec.sampling_params import SamplingParams


@dataclass(frozen=True)
class Penalties:
    """One request's penalties and logit bias, as vLLM defines them.

    These are the `penalties` fields of `SamplingParams`.
    """

    repetition_penalty: float = 1.0
    """Divides the positive logit, or multiplies the negative one, of each token that occurs in the
    prompt or the output."""
    presence_penalty: float = 0.0
    """Is subtracted once from the logit of each token that occurs in the output."""
    frequency_penalty: float = 0.0
    """Is subtracted from a token's logit for each time that it occurs in the output."""
    logit_bias: tuple[tuple[int, float], ...] = ()
    """Pairs of a token id and what is added to its logit."""

    def __post_init__(self) -> None:
        SamplingParams.parse(vars(self) | {"logit_bias": dict(self.logit_bias)})

    @property
    def active(self) -> bool:
        """Whether any penalty or bias would change a logit."""
        return bool(
            self.repetition_penalty != 1
            or self.presence_penalty
            or self.frequency_penalty
            or self.logit_bias
        )


class PrecedingTokens(NamedTuple):
    """The tokens that come before each of T positions, which the penalties count."""

    tokens: Tensor
    """[B, S]: token ids."""
    places: Tensor
    """[S]: each token's position, which tells the prompt's tokens from the output's."""
    visible: Tensor
    """[B, T, S]: which tokens come before each position. In a tree, those are its ancestors."""

    @classmethod
    def of_draft(
        cls, text: Tensor, root: Tensor, slots: Tensor, draft: Tensor, tree_mask: Tensor
    ) -> "PrecedingTokens":
        """Return the tokens seen by the root and by each token of a `draft` [B, N], so T = N + 1.

        `text` [B, capacity] holds each row's token ids up to and including position `root` [B],
        and `slots` lists the positions of it to read. A draft token also sees itself and its
        ancestors in `tree_mask` [B or 1, N + 1, N + 1]. Draft tokens always count as output.
        """
        batch_size, draft_length = draft.shape
        sees_text = (slots <= root[:, None])[:, None].expand(-1, draft_length + 1, -1)
        sees_draft = tree_mask[:, :, 1:].expand(batch_size, -1, -1)
        return cls(
            tokens=torch.cat([text[:, slots], draft], 1),
            places=F.pad(slots, (0, draft_length), value=torch.iinfo(torch.int32).max),
            visible=torch.cat([sees_text, sees_draft], 2),
        )


class BatchPenalties(NamedTuple):
    """Each row's `Penalties` as tensors. A row whose [B] tensors are all zero is left unchanged."""

    repetition: Tensor
    presence: Tensor
    frequency: Tensor
    prompt_length: Tensor
    bias_count: Tensor
    """[B]: how many entries of `bias_tokens` and `bias_values` are in use."""
    bias_tokens: Tensor
    """[B, MAX_BIASED_TOKENS]."""
    bias_values: Tensor
    """[B, MAX_BIASED_TOKENS]."""

    @classmethod
    def of(cls, rows: Sequence[Penalties], prompt_lengths: Sequence[int]) -> "BatchPenalties":
        """Stack the requests' penalties and logit biases into CPU tensors."""
        bias = torch.zeros(len(rows), MAX_BIASED_TOKENS, 2, dtype=torch.float32)
        for bias_row, penalties in zip(bias, rows, strict=True):
            if penalties.logit_bias:
                bias_row[: len(penalties.logit_bias)] = torch.tensor(penalties.logit_bias)
        return cls(
            repetition=torch.tensor([row.repetition_penalty for row in rows], dtype=torch.float32),
            presence=torch.tensor([row.presence_penalty for row in rows], dtype=torch.float32),
            frequency=torch.tensor([row.frequency_penalty for row in rows], dtype=torch.float32),
            prompt_length=torch.tensor(prompt_lengths),
            bias_count=torch.tensor([len(row.logit_bias) for row in rows]),
            bias_tokens=bias[..., 0].long(),
            bias_values=bias[..., 1].clone(),
        )

    def apply(self, logits: Tensor, before: PrecedingTokens) -> Tensor:
        """Return a float32 copy of `logits` [B, T, V] with the bias and then the penalties applied.

        The penalties read and write only the logits of the tokens that occur in `before`.
        """
        num_positions = logits.shape[1]
        bias_slots = torch.arange(MAX_BIASED_TOKENS, device=logits.device)
        bias_values = self.bias_values * (bias_slots < self.bias_count[:, None])
        logits = logits.float().scatter_add(
            2,
            self.bias_tokens[:, None].expand(-1, num_positions, -1),
            bias_values[:, None].expand(-1, num_positions, -1),
        )
        tokens = before.tokens[:, None].expand(-1, num_positions, -1)

        def count_occurrences(counted: Tensor) -> Tensor:
            """Return how often each of `tokens` [B, T, S] occurs where `counted` is true."""
            counts = torch.zeros_like(logits).scatter_add_(2, tokens, counted.float())
            return counts.gather(2, tokens)

        is_output = before.places >= self.prompt_length[:, None]
        output_counts = count_occurrences(before.visible & is_output[:, None])
        has_occurred = count_occurrences(before.visible) > 0
        repetition = self.repetition[:, None, None]
        factor = repetition.where(has_occurred & (repetition > 0), 1.0)
        token_logits = logits.gather(2, tokens)
        token_logits = torch.where(token_logits > 0, token_logits / factor, token_logits * factor)
        token_logits = token_logits - self.frequency[:, None, None] * output_counts
        token_logits = token_logits - self.presence[:, None, None] * (output_counts > 0)
        return logits.scatter_(2, tokens, token_logits)


def apply_token_bitmask(logits: Tensor, allowed: Tensor, forbidden: float = -math.inf) -> Tensor:
    """Apply a grammar's token bitmask: add `forbidden` to each logit whose bit is not set.

    `allowed` [..., V / 8 or more] holds bytes, with the lowest token id in the lowest bit.
    """
    byte_values = torch.arange(256, device=logits.device)
    bit_indices = torch.arange(8, device=logits.device)
    bit_is_set = ((byte_values[:, None] >> bit_indices) & 1).bool()
    offsets_by_byte = torch.where(bit_is_set, 0.0, forbidden)
    offsets = F.embedding(allowed.int(), offsets_by_byte).flatten(-2)
    return logits + offsets[..., : logits.shape[-1]]
