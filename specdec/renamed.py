"""Released names that have since moved or changed. Plug-ins that use them keep working through this module alone."""

import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

Inputs = ParamSpec("Inputs")
Output = TypeVar("Output")

MODULES = {
    "specdec.attention": ("specdec.ops.attention", "specdec.ops.cached_attention", "specdec.ops.packed_attention"),
    "specdec.cache": ("specdec.ops.kv_cache",),
    "specdec.rotary": ("specdec.ops.rope",),
    "specdec.sampling": ("specdec.ops.sampling",),
    "specdec.verify": ("specdec.ops.verify",),
    "specdec.drafters.base": ("specdec.drafters.interface",),
    "specdec.drafters.growth": ("specdec.drafters.expansion",),
    "specdec.train.packs": ("specdec.train.data.packing",),
}
"""Each old module, and the modules that now hold its contents."""
NAMES = {"Ask": "DraftParams", "Scene": "DraftContext", "chain_lineage": "chain_mask"}
KEYWORDS = {"ask": "params", "scene": "context", "lineage": "tree_mask"}


class _OldModules(MetaPathFinder, Loader):
    """Python asks this finder last, so it only sees the imports that would otherwise fail."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        own = vars(module)
        for home in MODULES[module.__name__]:
            own.update({name: value for name, value in vars(import_module(home)).items() if not name.startswith("_")})
        own.update({old: own[new] for old, new in NAMES.items() if new in own})


def serve_old_modules() -> None:
    sys.meta_path.append(_OldModules())


def takes_old_keywords(function: Callable[Inputs, Output]) -> Callable[Inputs, Output]:
    """Let a public method be called with the names that its parameters were released under."""

    @wraps(function)
    def call(*args: Any, **keywords: Any) -> Output:
        return function(*args, **{KEYWORDS.get(name, name): value for name, value in keywords.items()})

    return call
