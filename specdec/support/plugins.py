"""Users' own heads and losses, named as `module:Name`."""

import re
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from specdec.errors import SpecdecError, first_line

PLUGIN = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*")


def import_plugin(module: str) -> ModuleType:
    """Runs the module's code, so `module` must come from the user. It is installed, or in the current folder."""
    # `python -m` looks in the current folder, and a console script does not. Last, so that it shadows nothing.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return import_module(module)
    except (ImportError, SyntaxError, TypeError, ValueError) as error:
        raise SpecdecError(
            f"The module {module} cannot be loaded: {first_line(error)}. "
            "Give its name without .py, and install it or run from the folder that holds it."
        ) from error


def load_plugin(name: str) -> Any:
    module, _, attribute = name.partition(":")
    if (found := getattr(import_plugin(module), attribute, None)) is None:
        raise SpecdecError(f"{name} cannot be loaded: {module} defines no {attribute}. Check the name.")
    return found


def imported_plugin(name: str) -> Any:
    """None unless its module has been imported already. Runs no code, not even a module's `__getattr__`."""
    module, _, attribute = name.partition(":")
    return vars(sys.modules[module]).get(attribute) if sys.modules.get(module) else None
