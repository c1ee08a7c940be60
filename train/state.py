"""The training state: one safetensors file with the weights, the optimisers' moments and how far the run has come."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch.optim import Optimizer

from specdec.errors import SpecdecError, first_line
from specdec.formats import Format, replacing
from specdec.heads.base import Head

from .manifest import require_same
from .recipe import Recipe

FORMAT = Format("specdec-state", 1)
FREE_TO_CHANGE = ("max_steps", "epochs", "max_minutes", "pack_rows", "checkpoint_steps", "validation_steps", "wandb")


@dataclass
class Progress:
    step: int = 0
    tokens: int = 0
    """Answer tokens trained on, counted once for each pass over them."""
    seconds: float = 0.0
    resumed_from_step: int = 0
    best: dict[str, Any] | None = None
    """The validation of the head that is kept."""


class StateFile:
    def __init__(self, recipe: Recipe) -> None:
        self.path = recipe.output / "state" / "state.safetensors"
        self.settings = recipe.settings("head") | recipe.settings("train", ignore=FREE_TO_CHANGE)

    def progress(self) -> Progress:
        """Where the run stands. Refuses a state that was trained with other settings."""
        if not self.path.exists():
            return Progress()
        try:
            with safe_open(self.path, "pt") as file:
                fields = FORMAT.parse(file.metadata()["specdec"], self.path)
        except SafetensorError as error:
            raise SpecdecError(f"{self.path} is damaged: {first_line(error)}. Delete it to train afresh.") from error
        require_same(fields["settings"], self.settings, self.path.parent)
        return Progress(**fields["progress"])

    def save(self, head: Head, optimizers: Sequence[Optimizer], progress: Progress) -> None:
        tensors = {f"head/{name}": tensor for name, tensor in head.state_dict().items()}
        for name, parameter in head.named_parameters():
            for optimizer in optimizers:
                tensors |= {f"moments/{name}/{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
        fields = FORMAT.stamp({"settings": self.settings, "progress": asdict(progress)})
        with replacing(self.path) as scratch:
            save_file(tensors, scratch, metadata={"specdec": json.dumps(fields)})

    def restore(self, head: Head, optimizers: Sequence[Optimizer]) -> None:
        tensors = load_file(self.path)
        head.load_state_dict(_under("head/", tensors))
        names = {parameter: name for name, parameter in head.named_parameters()}
        for optimizer in optimizers:
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            moments = {index: _under(f"moments/{names[p]}/", tensors) for index, p in enumerate(parameters)}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})


def _under(prefix: str, tensors: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): tensor.clone() for name, tensor in tensors.items() if name.startswith(prefix)}
