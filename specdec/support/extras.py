"""Import the packages that only some features need, which are installed as extras."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from specdec.errors import MissingExtra


def require_extra(module: str, extra: str, purpose: str) -> Any:
    """Import and return an optional module, or raise an error that names the extra to install.

    `purpose` begins the error's sentence, as in "Reading a workbook".
    """
    package = module.partition(".")[0]
    if find_spec(package) is None:
        raise MissingExtra(
            f"{purpose} needs {package}, which the `{extra}` extra brings. "
            f'Run `pip install ".[{extra}]"` in the folder that you installed specdec from.'
        )
    return import_module(module)
