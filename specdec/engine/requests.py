"""What goes into the decoder, and what comes out."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from specdec.errors import SpecdecError
from specdec.ops.sampling import Sampling

AUTO = "auto"
"""How users and reports write a draft length of None."""


@dataclass(frozen=True)
class Settings:
    max_new_tokens: int = 128
    draft_tokens: int | None = None
    """The length of a chain, or the depth of a tree. None chooses it for each round."""
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    batch_size: int = 1
    stop_tokens: tuple[int, ...] | None = None
    """None stops where the target's generation config does."""
    draft_rule: str | None = None
    """When sampling: `sample` draws each draft token, and `best` takes the drafter's likeliest. Both are exact. None
    is `sample` for a fixed chain and otherwise `best`, under which an answer follows its seed whatever is drafted."""
    tree_nodes: int | None = None
    """Draft a tree of this many tokens in place of a chain."""
    probe: bool = False
    """Emit one token a round, so that the rounds record what a draft from every position would have gained."""

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "draft_tokens", "batch_size", "tree_nodes"):
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < 1):
                raise SpecdecError(f"{name.replace('_', '-')} is {value}. Use a whole number, 1 or more.")
        if self.draft_rule not in (None, "sample", "best"):
            raise SpecdecError(f"The draft rule is '{self.draft_rule}'. Use sample or best.")
        if self.draft_rule == "sample" and self.tree_nodes:
            raise SpecdecError("A tree holds the likeliest tokens, not drawn ones. Leave out the draft rule.")
        if not 0 <= self.seed < 2**63:
            raise SpecdecError(f"The seed is {self.seed}. Use a whole number from 0 to 2**63 - 1.")

    @property
    def rule(self) -> str:
        return self.draft_rule or ("sample" if self.draft_tokens and not self.tree_nodes else "best")

    @property
    def draws(self) -> bool:
        return self.rule == "sample" and not self.sampling.greedy


class Round(NamedTuple):
    drafted: int
    accepted: int
    proposer: int = 0
    """Which part of a mix drafted."""


@dataclass
class Answer:
    prompt_ids: list[int]
    token_ids: list[int] = field(default_factory=list)
    """A stop token is included."""
    from_draft: list[bool] = field(default_factory=list)
    """For each token, whether the drafter proposed it."""
    rounds: list[Round] = field(default_factory=list)
    arrivals: list[float] = field(default_factory=list, repr=False, compare=False)
    """For each token, the seconds from the start of the call until it was known."""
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
