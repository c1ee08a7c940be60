"""What goes into the decoder, and what comes out."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from specdec.errors import SpecdecError
from specdec.sampling import Sampling


@dataclass(frozen=True)
class Settings:
    max_new_tokens: int = 128
    draft_tokens: int | None = None
    """None drafts as many as the drafter was made for."""
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    batch_size: int = 1
    stop_tokens: tuple[int, ...] | None = None
    """None stops where the target's generation config does."""

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "draft_tokens", "batch_size"):
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < 1):
                raise SpecdecError(f"{name.replace('_', '-')} is {value}. Use a whole number, 1 or more.")
        if not 0 <= self.seed < 2**63:
            raise SpecdecError(f"The seed is {self.seed}. Use a whole number from 0 to 2**63 - 1.")


class Round(NamedTuple):
    drafted: int
    accepted: int


@dataclass
class Answer:
    prompt_ids: list[int]
    token_ids: list[int] = field(default_factory=list)
    """A stop token is included."""
    from_draft: list[bool] = field(default_factory=list)
    """For each token, whether the drafter proposed it."""
    rounds: list[Round] = field(default_factory=list)
    finish: str | None = None
    """`stop` or `length`, once it has ended."""
    states: list[Tensor] = field(default_factory=list, repr=False, compare=False)
    """If kept: pieces [tokens, (taps + 1) * H] on the CPU, which cover every position but the last."""


class Update(NamedTuple):
    """The answer to prompt number `prompt` has grown by `added` tokens."""

    prompt: int
    answer: Answer
    added: int


def require_room(prompt_length: int, context: int) -> None:
    if prompt_length == 0:
        raise SpecdecError("The prompt is empty. Give some text for the target to answer.")
    if prompt_length >= context:
        raise SpecdecError(
            f"The prompt has {prompt_length} tokens, which leaves no room for an answer in the target's context of "
            f"{context}. Shorten the prompt, or use a target with a longer context."
        )
