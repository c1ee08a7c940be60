"""Choose the keys that the user has left unset, so that the engines in `head.engines` can run a new head."""

from contextlib import suppress
from itertools import product
from typing import Any

from specdec.errors import SpecdecError
from specdec.heads.kinds import KINDS
from specdec.publish.engines import parse_engine
from specdec.publish.rules import Fault
from specdec.support.terminal import quietly
from specdec.target.info import TargetInfo
from specdec.train.fit.checkpoint import StateFile
from specdec.train.fit.head_init import HeadPlan
from specdec.train.recipe import DEFAULT_KIND, RANDOM, Recipe
from specdec.train.recipe_io import FOR_ENGINES

OTHER_KINDS = ("dspark", "dflash")
"""In the order of their accept length. A recipe of any kind but the default was chosen for its kind, and keeps it."""


def keys_for_engines(recipe: Recipe, info: TargetInfo) -> dict[str, Any]:
    """Only those that change. A run that has begun gets what it began with. If nothing would do, none."""
    if not recipe.head.engines or recipe.head.init not in (None, RANDOM):
        return {}
    free, now = [key for key in FOR_ENGINES if not recipe.is_set(key)], recipe.settings("head")
    if begun := StateFile(recipe).stored_settings():
        return {key: begun[key] for key in free if begun[key] != now[key]}
    may_change = "head.kind" in free and recipe.head.kind == DEFAULT_KIND
    shaped = {key for key in KINDS[DEFAULT_KIND].recipe_keys if recipe.is_set(f"head.{key}")}
    others = [kind for kind in OTHER_KINDS if may_change and shaped <= set(KINDS[kind].recipe_keys)]
    for cautious, keys in product((True, False), ({}, *({"head.kind": kind} for kind in others))):
        with suppress(SpecdecError):  # The user has set a value that this kind refuses.
            faults = engine_faults(recipe.choosing(keys), info, cautious)
            asked = {key: value for fault in faults for key, value in fault.keys.items()}
            if not engine_faults(recipe.choosing(keys | asked), info, cautious):
                return keys | asked
    return {}


def engine_faults(recipe: Recipe, info: TargetInfo, cautious: bool = False) -> list[Fault]:
    """`cautious` adds those that only some builds of an engine have."""
    if not recipe.head.engines:
        return []
    with quietly():
        config = HeadPlan(recipe, info).config
    engines = [parse_engine(name)[1] for name in recipe.head.engines]
    faults = [fault for engine in engines for fault in engine.faults(config, info)]
    return faults + [fault for engine in engines if cautious for fault in engine.cautions(config, info)]
