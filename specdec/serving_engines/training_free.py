"""A training-free drafter, in the terms in which engines decide whether they have one like it."""

from dataclasses import dataclass

from specdec.drafters.lookup import Lookup
from specdec.drafters.names import drafter_arguments, drafter_kind
from specdec.drafters.parse import Proposer
from specdec.errors import SpecdecError

COMMON_NGRAM_VARIANTS = ("longest", "simple")
"""The variants of `ngram` that most engines have. Only llama.cpp has the others."""


@dataclass(frozen=True)
class TrainingFreeSpec:
    """A lookup, a draft model or another drafter that needs no head."""

    name: str
    """The drafter as the user wrote it, such as `ngram:simple,n=3` or `model:ID,cross`."""
    proposer: Proposer

    @property
    def kind(self) -> str:
        """The part of the name before the colon, such as `ngram`, `suffix` or `model`."""
        return drafter_kind(self.name)

    @property
    def is_lookup(self) -> bool:
        """Whether it drafts by n-gram or suffix lookup."""
        return self.kind in ("ngram", "suffix")

    @property
    def variant(self) -> str:
        """The variant of an `ngram` drafter, which defaults to `longest`."""
        return next((word for word in drafter_arguments(self.name) if "=" not in word), "longest")

    @property
    def draft_model(self) -> str:
        """The Hub id or the path of a `model` drafter's draft model."""
        return drafter_arguments(self.name)[0]

    @property
    def is_cross_vocab(self) -> bool:
        """Whether it is a draft model with options, such as `cross` for another vocabulary."""
        return self.kind == "model" and len(drafter_arguments(self.name)) > 1

    def require_same_vocab(self) -> None:
        """Raise a `SpecdecError` if it is a draft model of another vocabulary than the target's."""
        if self.is_cross_vocab:
            raise SpecdecError("It has no draft models of another vocabulary.")

    def require_no_lookup_options(self) -> None:
        """Raise a `SpecdecError` if it is a lookup with tuning options, a corpus or a cache."""
        lookup = self.proposer
        if isinstance(lookup, Lookup) and (lookup.tuning or lookup.has_memory):
            raise SpecdecError("Its lookups take no such options.")

    def as_common_ngram(self) -> Lookup:
        """Return the lookup of a plain n-gram drafter, or raise that the engine lacks this one."""
        self.require_no_lookup_options()
        if self.kind != "ngram":
            raise SpecdecError(f"It has no {self.kind} drafter.")
        if not isinstance(self.proposer, Lookup) or self.variant not in COMMON_NGRAM_VARIANTS:
            raise SpecdecError(f"It has no ngram:{self.variant} drafter.")
        return self.proposer
