"""Train speculative-decoding draft heads for Hugging Face models, and measure them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specdec.api import Completion, Model, Piece, load
    from specdec.errors import SpecdecError
    from specdec.evaluation.run import evaluate
    from specdec.report.model import Report, Result
    from specdec.train.parity import check_parity
    from specdec.train.pipeline import run_recipe

__version__ = "0.1.0"
__all__ = [
    "Completion",
    "Model",
    "Piece",
    "Report",
    "Result",
    "SpecdecError",
    "check_parity",
    "evaluate",
    "load",
    "run_recipe",
]

_HOMES = {
    "SpecdecError": "errors",
    "evaluate": "evaluation.run",
    "Report": "report.model",
    "Result": "report.model",
    "check_parity": "train.parity",
    "run_recipe": "train.pipeline",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `specdec --help` does not wait for torch.
    if name not in __all__:
        raise AttributeError(f"module 'specdec' has no attribute '{name}'")
    return getattr(import_module(f"specdec.{_HOMES.get(name, 'api')}"), name)
