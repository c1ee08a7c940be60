"""Load users' own heads and losses, which are named as `module:Name`."""

import pkgutil
import re
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from specdec.errors import SpecdecError, first_line

PLUGIN = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*")
"""Matches a plug-in's name, such as `my_package.heads:GatedHead`."""


def import_plugin(module: str) -> ModuleType:
    """Import a user's module, which is either installed or in the current folder.

    This runs the module's code, so the name must come from the user, never from a downloaded file.
    """
    # `python -m` searches the current folder, but a console script does not. The folder goes last,
    # so that it shadows nothing.
    current_folder = str(Path.cwd())
    if current_folder not in sys.path:
        sys.path.append(current_folder)
    try:
        return import_module(module)
    except (ImportError, SyntaxError, TypeError, ValueError) as error:
        raise SpecdecError(
            f"The module {module} cannot be loaded: {first_line(error)}. "
            "Give its name without .py, and install it or run from the folder that holds it."
        ) from error


def load_plugin(name: str) -> Any:
    """Return the object called `module:Name`, importing the module and so running its code."""
    module, _, attribute = name.partition(":")
    # The import comes first, so that an AttributeError inside it is not taken for a missing name.
    import_plugin(module)
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ValueError) as error:
        raise SpecdecError(
            f"{name} cannot be loaded: {module} defines no {attribute}. Check the name."
        ) from error


def imported_plugin(name: str) -> Any:
    """Return the object called `module:Name` if its module is already imported, or else None.

    This runs no code, not even the module's `__getattr__`, so `name` may be untrusted.
    """
    module_name, _, attribute = name.partition(":")
    module = sys.modules.get(module_name)
    return vars(module).get(attribute) if module else None
