"""Former names of what is now in `specdec.serving_engines`, until their importers have moved."""

from specdec.serving_engines.base import ServingEngine
from specdec.serving_engines.registry import ENGINES, get_engine
from specdec.serving_engines.registry import engines_at_releases as named_engines
from specdec.serving_engines.registry import validate_engine_name as known_engine
from specdec.serving_engines.support import warn_about_engines, warn_if_unchecked

__all__ = [
    "ENGINES",
    "known_engine",
    "named_engines",
    "parse_engine",
    "warn_about_engines",
    "warn_if_unchecked",
]


def parse_engine(text: str) -> tuple[str, ServingEngine]:
    engine = get_engine(text)
    return engine.key, engine
