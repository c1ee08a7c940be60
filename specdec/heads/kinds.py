"""The kinds of head. A kind is a `Head` class: one of these, or the user's own, named as `module:Name`."""

import inspect
from typing import Any

from specdec.errors import SpecdecError
from specdec.heads.assistant import AssistantHead
from specdec.heads.base import Head
from specdec.heads.dflash import DFlashHead
from specdec.heads.dflash2 import DFlash2Head
from specdec.heads.dspark import DSparkHead
from specdec.heads.eagle1 import Eagle1Head
from specdec.heads.eagle3 import Eagle3Head
from specdec.heads.mtp import MtpHead
from specdec.heads.peagle import PEagleHead
from specdec.support.plugins import PLUGIN, imported_plugin, load_plugin

KINDS: dict[str, type[Head]] = {
    "eagle3": Eagle3Head,
    "peagle": PEagleHead,
    "mtp": MtpHead,
    "dflash": DFlashHead,
    "dspark": DSparkHead,
    "dflash2": DFlash2Head,
    "eagle1": Eagle1Head,
    "assistant": AssistantHead,
}
ENGINE_FALLBACK_KINDS = ("dspark", "dflash")
"""The kinds to try when a serving engine cannot run the default one, best accept length first."""


def chosen_kind(name: str) -> type[Head]:
    """The kind that the user's recipe names. A plugin's module is imported."""
    if name in KINDS:
        return KINDS[name]
    if not PLUGIN.fullmatch(name):
        raise SpecdecError(
            f"head.kind is '{name}'. Use {', '.join(KINDS)}, or name a class of your own as module:Name."
        )
    return _require_head(name, load_plugin(name))


def saved_kind(name: str) -> type[Head]:
    """The kind that a head's config names. Anyone may have written that, so nothing is imported."""
    if name in KINDS:
        return KINDS[name]
    if not PLUGIN.fullmatch(name):
        raise SpecdecError(f"The head is of kind '{name}', and this release knows {', '.join(KINDS)}. Upgrade specdec.")
    if (found := imported_plugin(name)) is None:
        module = name.partition(":")[0]
        raise SpecdecError(
            f"The head is of kind {name}, whose code is not loaded. If you have that code and trust it, "
            f"pass --plugin {module} (in Python, import {module} first)."
        )
    return _require_head(name, found)


def _require_head(name: str, found: Any) -> type[Head]:
    if not isinstance(found, type) or not issubclass(found, Head):
        raise SpecdecError(f"{name} is not a kind of head. Name a subclass of specdec.heads.base.Head.")
    if inspect.isabstract(found):
        raise SpecdecError(f"{name} is not a whole head. Define its {', '.join(sorted(found.__abstractmethods__))}.")
    return found
