"""The training state: one safetensors file with the weights, the optimisers' moments and how far the run has come.

It holds whole tensors, so a run may resume on any number of processes, with or without FSDP.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from specdec.errors import SpecdecError
from specdec.heads.base import Head
from specdec.heads.kinds import chosen_kind
from specdec.support.formats import Format
from specdec.support.tensor_files import is_intact, opened, read_tensors, write_tensors
from specdec.train.data.manifest import require_same
from specdec.train.fit.parallel import placed_like, whole
from specdec.train.recipe import RANDOM, Recipe

FORMAT = Format("specdec-state", 1)
REMEDY = "Delete it to train afresh"
VOCABULARY = "head.draft_vocab"
NEWER_KEYS = ("head.sliding_window", "train.loss_vocab", "train.long_context")
"""A state that lacks one was trained as if it were null."""
FREE_TO_CHANGE = (
    *("max_steps", "epochs", "max_minutes", "pack_rows", "checkpoint_activations", "compile"),
    *("checkpoint_steps", "checkpoint_minutes", "validation_steps", "wandb"),
)


@dataclass
class Progress:
    step: int = 0
    tokens: int = 0
    """Answer tokens trained on, counted once for each pass over them."""
    seconds: float = 0.0
    resumed_from_step: int = 0
    best: dict[str, Any] | None = None
    """The validation of the head that is kept."""
    shards: list[str] = field(default_factory=list)
    """The digest of each shard's prompts."""
    answers: int = 0
    answer_tokens: int = 0
    """Distinct ones, without those held out."""


class StateFile:
    def __init__(self, recipe: Recipe) -> None:
        self.path = recipe.output / "state" / "state.safetensors"
        self.settings = recipe.settings("head", ignore=("engines",)) | recipe.settings("train", ignore=FREE_TO_CHANGE)
        keys = recipe.head
        # Output rows that are still the target's can be chosen again, and nothing learnt is lost.
        self._resizable = (
            chosen_kind(keys.kind).vocabulary_tensors and keys.init in (None, RANDOM) and not keys.train_output
        )

    def progress(self) -> Progress:
        """Where the run stands. Refuses a state that was trained with other settings."""
        if not self.path.exists():
            return Progress()
        fields = self._fields()
        stored = fields["settings"] | ({VOCABULARY: self.settings[VOCABULARY]} if self._resizable else {})
        require_same(dict.fromkeys(NEWER_KEYS) | stored, self.settings, self.path.parent)
        return Progress(**fields["progress"])

    def stored_settings(self) -> dict[str, Any]:
        return self._fields()["settings"] if self.path.exists() else {}

    def saved_shape(self, name: str) -> list[int] | None:
        """That of one of the head's tensors, if training has begun."""
        if not self.path.exists():
            return None
        with opened(self.path, REMEDY) as file:
            return file.get_slice(f"head/{name}").get_shape() if f"head/{name}" in set(file.keys()) else None

    def require_shards(self, digests: Sequence[str]) -> None:
        """Refuses data that lacks some of what the state was trained on."""
        if lost := set(self.progress().shards) - set(digests):
            require_same({"data.samples": f"{len(lost)} shards"}, {"data.samples": "others"}, self.path.parent)

    def require_intact(self) -> None:
        if self.path.exists() and not is_intact(self.path):
            raise SpecdecError(f"{self.path} is damaged: it fails its checksum. {REMEDY}, or restore a copy.")

    def resized(self) -> bool:
        """Whether the recipe now asks for another size of draft vocabulary."""
        return self.path.exists() and self._fields()["settings"][VOCABULARY] != self.settings[VOCABULARY]

    def _fields(self) -> dict[str, Any]:
        with opened(self.path, REMEDY) as file:
            return FORMAT.parse(file.metadata()["specdec"], self.path)

    def token_counts(self) -> Tensor:
        """Those that the head's vocabulary was chosen by. They stand even when more data comes."""
        return read_tensors(self.path, "token_counts")["token_counts"].clone()

    def save(
        self, head: Head, optimizers: Sequence[Optimizer], counts: Tensor, progress: Progress, write: bool
    ) -> None:
        """Every process must call this, and one must `write`."""
        tensors = {f"head/{name}": tensor for name, tensor in head.state_dict().items()} | {"token_counts": counts}
        for name, parameter in head.named_parameters():
            for optimizer in optimizers:
                tensors |= {f"moments/{name}/{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
        # One at a time, so that a device never holds them all.
        gathered = ((name, whole(tensor)) for name, tensor in tensors.items())
        tensors = {name: tensor.cpu().contiguous() for name, tensor in gathered if write}
        if write:
            fields = FORMAT.stamp({"settings": self.settings, "progress": asdict(progress)})
            write_tensors(self.path, tensors, {"specdec": json.dumps(fields)})

    def restore(self, head: Head, optimizers: Sequence[Optimizer]) -> None:
        tensors = read_tensors(self.path)
        fresh = head.vocabulary_tensors if self.resized() else ()
        head.load_state_dict(
            {
                name: own if name in fresh else placed_like(tensors[f"head/{name}"], own)
                for name, own in head.state_dict().items()
            }
        )
        names = {parameter: name for name, parameter in head.named_parameters()}
        for optimizer in optimizers:
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            moments = {index: _moments(tensors, f"moments/{names[p]}/", p) for index, p in enumerate(parameters)}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})


def _moments(tensors: Mapping[str, Tensor], prefix: str, parameter: Tensor) -> dict[str, Tensor]:
    own = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    return {name: placed_like(tensor.clone(), parameter) for name, tensor in own.items()}
