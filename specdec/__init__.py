"""Train speculative-decoding draft heads for Hugging Face models, and measure them."""

import gc
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specdec.api import Completion, Model, Piece, load
    from specdec.errors import SpecdecError
    from specdec.evaluation.api import evaluate
    from specdec.prompts.reading import Reading
    from specdec.report.model import Report
    from specdec.report.results import Result
    from specdec.train.api import train_head
    from specdec.train.callback import DraftHeadCallback
    from specdec.train.checks.parity import check_parity
    from specdec.train.convert.publishing import export_head, push_head
    from specdec.train.pipeline import run_recipe

__version__ = "0.1.0"
__all__ = [
    "Completion",
    "DraftHeadCallback",
    "Model",
    "Piece",
    "Reading",
    "Report",
    "Result",
    "SpecdecError",
    "check_parity",
    "evaluate",
    "export_head",
    "load",
    "push_head",
    "run_recipe",
    "train_head",
]

_MODULE_BY_NAME = {
    "SpecdecError": "errors",
    "evaluate": "evaluation.api",
    "Reading": "prompts.reading",
    "export_head": "train.convert.publishing",
    "push_head": "train.convert.publishing",
    "Report": "report.model",
    "Result": "report.results",
    "check_parity": "train.checks.parity",
    "run_recipe": "train.pipeline",
    "train_head": "train.api",
    "DraftHeadCallback": "train.callback",
}
"""The module that defines each public name. The others are in `specdec.api`."""


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `specdec --help` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'specdec' has no attribute '{name}'")
    # torch and transformers create many lasting objects. Scanning them for cycles adds a second.
    gc_was_enabled = gc.isenabled()
    gc.disable()
    try:
        module = import_module(f"specdec.{_MODULE_BY_NAME.get(name, 'api')}")
        return getattr(module, name)
    finally:
        if gc_was_enabled:
            gc.enable()
