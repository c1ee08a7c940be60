"""The registry of head kinds. A kind is a `Head` class: built in, or a plugin's `module:Name`."""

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
"""The built-in kinds. Each comes after any kind that it extends."""
ENGINE_FALLBACK_KINDS = ("dspark", "dflash")
"""The kinds to try when a serving engine cannot run the default one, best accept length first."""


def load_head_class(name: str) -> type[Head]:
    """Return the head class that a recipe's `head.kind` names, importing it if it is a plugin."""
    if name in KINDS:
        return KINDS[name]
    if not PLUGIN.fullmatch(name):
        raise SpecdecError(
            f"head.kind is '{name}'. Use {', '.join(KINDS)}, or name a class of your own as "
            "module:Name."
        )
    return _require_head_class(name, load_plugin(name))


def saved_head_class(name: str) -> type[Head]:
    """Return the head class that a saved config names, without importing anything.

    A config is untrusted, so a plugin's module must have been imported by the user already.
    """
    if name in KINDS:
        return KINDS[name]
    if not PLUGIN.fullmatch(name):
        raise SpecdecError(
            f"The head is of kind '{name}', and this release knows {', '.join(KINDS)}. "
            "Upgrade specdec."
        )
    plugin = imported_plugin(name)
    if plugin is None:
        module = name.partition(":")[0]
        raise SpecdecError(
            f"The head is of kind {name}, whose code is not loaded. If you have that code and "
            f"trust it, pass --plugin {module} (in Python, import {module} first)."
        )
    return _require_head_class(name, plugin)


def _require_head_class(name: str, plugin: Any) -> type[Head]:
    """Return `plugin` if it is a concrete subclass of `Head`, and raise `SpecdecError` if not."""
    if not isinstance(plugin, type) or not issubclass(plugin, Head):
        raise SpecdecError(
            f"{name} is not a kind of head. Name a subclass of specdec.heads.base.Head."
        )
    if inspect.isabstract(plugin):
        missing = ", ".join(sorted(plugin.__abstractmethods__))
        raise SpecdecError(f"{name} is an abstract head class. Define its {missing}.")
    return plugin
