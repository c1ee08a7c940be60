"""Users' own heads and losses, named as `module:Name`."""

import re
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError, first_line

PLUGIN = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*")


def load_plugin(name: str) -> Any:
    """Runs the module's code, so `name` must come from the user. It is installed, or in the current folder."""
    module, _, attribute = name.partition(":")
    # `python -m` looks in the current folder, and a console script does not. Last, so that it shadows nothing.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return getattr(import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise SpecdecError(
            f"{name} cannot be loaded: {first_line(error)}. Install the module, or run from the folder that holds it."
        ) from error
