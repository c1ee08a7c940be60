"""What changes the target's logits before the temperature: a grammar's mask, logit bias and penalties, in that order.

Shapes: B rows, T positions, S tokens of text, V vocabulary.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.limits import MOST_BIASED_TOKENS

STRONGEST_REPETITION = 1e6
"""Past this factor either way, a penalised logit could leave the range of float32 once it meets the temperature."""


@dataclass(frozen=True)
class Penalties:
    """One request's, as vLLM defines them."""

    repetition_penalty: float = 1.0
    """Divides a positive logit, and multiplies a negative one, for each token of the prompt and of the answer."""
    presence_penalty: float = 0.0
    """Is subtracted once for each token of the answer."""
    frequency_penalty: float = 0.0
    """Is subtracted for each use of a token in the answer."""
    logit_bias: tuple[tuple[int, float], ...] = ()

    def __post_init__(self) -> None:
        repetition = self.repetition_penalty
        if not (isinstance(repetition, Real) and 1 / STRONGEST_REPETITION <= repetition <= STRONGEST_REPETITION):
            raise SpecdecError(f"repetition-penalty is {repetition!r}. Use a number above 0, such as 1.1; 1 is none.")
        for name, value in (("presence", self.presence_penalty), ("frequency", self.frequency_penalty)):
            if not (isinstance(value, Real) and -2 <= value <= 2):
                raise SpecdecError(f"{name}-penalty is {value!r}. Use a number from -2 to 2; 0 is none.")
        if len(self.logit_bias) > MOST_BIASED_TOKENS:
            raise SpecdecError(f"logit-bias has {len(self.logit_bias)} tokens. Give at most {MOST_BIASED_TOKENS}.")

    @property
    def active(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty or self.logit_bias)


class Preceding(NamedTuple):
    """The text before each of T positions."""

    tokens: Tensor
    """[B, S]."""
    places: Tensor
    """[S]: each one's position, which says whether it belongs to the prompt or to the answer."""
    visible: Tensor
    """[B, T, S]: which of the tokens come before each position. In a tree, those are its ancestors."""

    @classmethod
    def of_draft(cls, text: Tensor, root: Tensor, slots: Tensor, draft: Tensor, tree_mask: Tensor) -> "Preceding":
        """For the root and each token of a `draft` [B, N]. `text` [B, capacity] holds the `root` [B] position."""
        rows, count = draft.shape
        known = (slots <= root[:, None])[:, None].expand(-1, count + 1, -1)
        return cls(
            torch.cat([text[:, slots], draft], 1),
            F.pad(slots, (0, count), value=torch.iinfo(torch.int32).max),
            torch.cat([known, tree_mask[:, :, 1:].expand(rows, -1, -1)], 2),
        )


class BatchPenalties(NamedTuple):
    """Each row's `Penalties`, as tensors. A row whose tensors of shape [B] are all zero is left alone."""

    repetition: Tensor
    presence: Tensor
    frequency: Tensor
    prompt_length: Tensor
    bias_count: Tensor
    bias_tokens: Tensor
    """[B, MOST_BIASED_TOKENS]."""
    bias_values: Tensor

    @classmethod
    def of(cls, rows: Sequence[Penalties], prompt_lengths: Sequence[int]) -> "BatchPenalties":
        """On the host."""
        penalties = [(each.repetition_penalty, each.presence_penalty, each.frequency_penalty) for each in rows]
        repetition, presence, frequency = torch.tensor(penalties, dtype=torch.float32).T.contiguous()
        bias = torch.zeros(len(rows), MOST_BIASED_TOKENS, 2, dtype=torch.float32)
        for own, each in zip(bias, rows, strict=True):
            if each.logit_bias:
                own[: len(each.logit_bias)] = torch.tensor(each.logit_bias)
        lengths, counts = torch.tensor(prompt_lengths), torch.tensor([len(each.logit_bias) for each in rows])
        tensors = repetition, presence, frequency, lengths, counts, bias[..., 0].long(), bias[..., 1]
        return cls._make(each.clone() for each in tensors)

    def apply(self, logits: Tensor, before: Preceding) -> Tensor:
        """New float32 logits [B, T, V]. Only the tokens that occur in the text are read and written."""
        count = logits.shape[1]
        used = torch.arange(MOST_BIASED_TOKENS, device=logits.device) < self.bias_count[:, None]
        bias = (each[:, None].expand(-1, count, -1) for each in (self.bias_tokens, self.bias_values * used))
        logits = logits.float().scatter_add(2, *bias)
        tokens = before.tokens[:, None].expand(-1, count, -1)

        def uses(counted: Tensor) -> Tensor:
            return torch.zeros_like(logits).scatter_add_(2, tokens, counted.float()).gather(2, tokens)

        in_answer = uses(before.visible & (before.places >= self.prompt_length[:, None])[:, None])
        repetition, presence, frequency = (each[:, None, None] for each in self[:3])
        factor = repetition.where((uses(before.visible) > 0) & (repetition > 0), 1.0)
        own = logits.gather(2, tokens)
        own = torch.where(own > 0, own / factor, own * factor) - frequency * in_answer - presence * (in_answer > 0)
        return logits.scatter_(2, tokens, own)


def masked(logits: Tensor, allowed: Tensor, forbidden: float = -math.inf) -> Tensor:
    """Add `forbidden` to each logit whose bit in the bytes `allowed` [..., V / 8 or more] is not set."""
    byte, bit = torch.arange(256, device=logits.device), torch.arange(8, device=logits.device)
    table = torch.where(((byte[:, None] >> bit) & 1).bool(), 0.0, forbidden)
    return logits + F.embedding(allowed.int(), table).flatten(-2)[..., : logits.shape[-1]]
