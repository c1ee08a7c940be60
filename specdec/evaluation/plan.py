"""What an evaluation measures, checked before any weights load."""

from collections.abc import Sequence
from dataclasses import dataclass

from specdec.engine.requests import RequestParams
from specdec.errors import SpecdecError
from specdec.evaluation.oracle import require_oracle_setting
from specdec.evaluation.records import MIN_OUTPUT_TOKENS
from specdec.evaluation.workload import HELD_OUT
from specdec.prompts.sources import is_builtin
from specdec.report.results import OWN_DECODER
from specdec.serving_engines.registry import engines_at_releases, get_engine
from specdec.serving_engines.support import warn_if_unchecked

DEFAULT_BUILTIN_QUOTES = 3
"""How many `builtin` prompts the page quotes by default."""


@dataclass
class Plan:
    """The settings and options of an evaluation. The constructor validates them."""

    settings: list[RequestParams]
    """Every setting to measure, in order."""
    repeats: int = 1
    engines: Sequence[str] = ()
    """The engines that the user serves with, or none for any. Their names become their titles."""
    oracle: bool = False
    """Whether to compute the oracle bound on the speedup."""
    samples: int | None = None
    """How many prompts of each source the page quotes. None quotes only public `builtin` ones."""
    timed: bool = True
    """Whether to time the drafters against plain decoding, or only to measure their acceptance."""
    newest_first: bool = False
    """Whether comparisons measure an earlier drafter against a later one, and not the reverse."""

    def __post_init__(self) -> None:
        """Validate the plan, and look up the serving engines that it names."""
        self._validate()
        serving_names = [name for name in self.engines if name.lower() != OWN_DECODER]
        self.serving_engines = engines_at_releases(serving_names)
        """Every serving engine by name, at the release that the user gave, if any."""
        for engine in self.serving_engines.values():
            warn_if_unchecked(engine)
        self.engines = [
            get_engine(name).title if name in serving_names else OWN_DECODER
            for name in self.engines
        ]

    def _validate(self) -> None:
        """Raise a `SpecdecError` for a value that is out of range, or for options that conflict."""
        if self.repeats < 1:
            raise SpecdecError(f"Repeats is {self.repeats}. It must be 1 or more.")
        if self.settings[0].max_new_tokens < MIN_OUTPUT_TOKENS:
            raise SpecdecError(
                "A completion's first token is never drafted. Set max-new-tokens to 2 or more."
            )
        if (self.samples or 0) < 0:
            raise SpecdecError(f"The number of samples is {self.samples}. Use 0 for none, or more.")
        has_auto_length = not all(setting.draft_tokens for setting in self.settings)
        if not self.timed and (self.oracle or has_auto_length):
            raise SpecdecError(
                "--oracle and --draft-tokens auto rest on timings, which --acceptance-only does "
                "not take. Leave out one or the other."
            )
        if self.oracle:
            require_oracle_setting(self.settings)

    def quote_count(self, source: str) -> int:
        """Return how many of this source's prompts the page quotes. Held-out ones never are."""
        if self.samples is None:
            return DEFAULT_BUILTIN_QUOTES if is_builtin(source) else 0
        return 0 if source == HELD_OUT else self.samples
