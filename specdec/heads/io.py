"""Find, load and save heads. Ours are saved in the plain layout that serving engines load."""

import json
import pickle
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from specdec.errors import SpecdecError, first_line
from specdec.heads.base import CONFIG, Head, TensorMismatch, TensorReader
from specdec.heads.config import HeadConfig, HeadProvenance
from specdec.heads.foreign_config import translate_config
from specdec.heads.kinds import saved_head_class
from specdec.heads.mtp_checkpoint import MissingMtp, find_mtp_lender
from specdec.heads.peagle import SPECFORGE_ARCHITECTURE
from specdec.support.formats import Format, write_text
from specdec.support.hardware import dtype_name
from specdec.support.hub import INDEX, WEIGHTS, fetch_head, local_head_folder, weights_digest
from specdec.support.tensor_files import read_tensors, write_tensors
from specdec.target.describe import describe_target
from specdec.target.info import TargetInfo
from specdec.target.model import Target
from specdec.target.model_files import model_files

FORMAT = Format("specdec-head", 1)
PICKLE = "pytorch_model.bin"
NATIVE = "mtp"
"""The drafter name, and the kind, of the MTP weights in the target's own checkpoint."""


@dataclass(frozen=True)
class HeadSource:
    """A head that has been located, with its config, but whose weights are not loaded yet."""

    name: str
    config: HeadConfig
    read: TensorReader
    digest: str | None = None
    """The digest of its safetensors files, by which a report identifies the head it measured."""
    is_in_target: bool = False
    """Whether the weights are part of the target's checkpoint."""

    def fitted(self, info: TargetInfo, to_train: bool = False) -> "HeadSource":
        """Check the head against the target `info`, and return it with its config filled in."""
        return replace(self, config=self.config.fitted(info, self.name, to_train))

    def load(self, target: Target) -> Head:
        """Build the head for `target` and load its weights, in float32 on the CPU.

        Raises `SpecdecError` if they do not match the config, or are not all finite.
        """
        head = new_head(self.config, target)
        try:
            head.from_files(self.read())
        except TensorMismatch as error:
            raise SpecdecError(
                f"The weights of {self.name} do not match its config: {error}. "
                "Use a whole, unquantised copy."
            ) from error
        non_finite = [
            name for name, tensor in head.state_dict().items() if not tensor.isfinite().all()
        ]
        if non_finite:
            raise SpecdecError(
                f"The head {self.name} has NaN or infinite values in {', '.join(non_finite[:3])}. "
                "Use an undamaged copy."
            )
        return head


def new_head(config: HeadConfig, target: Target) -> Head:
    """Build a randomly initialised head of the kind that `config` names."""
    return saved_head_class(config.specdec.kind)(config, target)


def save_head(head: Head, folder: Path, dtype: torch.dtype) -> None:
    """Write a head's weights, cast to `dtype`, and its JSON config files into `folder`."""
    # Vocabulary maps keep their dtype. So do buffers such as a router's bias, whose precision is
    # the model family's choice.
    buffer_addresses = {buffer.data_ptr() for buffer in head.buffers()}
    tensors = {}
    for name, tensor in head.to_files().items():
        is_weight = tensor.is_floating_point() and tensor.data_ptr() not in buffer_addresses
        saved_dtype = dtype if is_weight else tensor.dtype
        tensors[name] = tensor.to("cpu", saved_dtype, copy=True).contiguous()
    write_tensors(folder / WEIGHTS, tensors, {"format": "pt"}, private=False)
    documents = head.documents(dtype_name(dtype))
    FORMAT.write(folder / CONFIG, documents.pop(CONFIG))
    for name, fields in documents.items():
        write_text(folder / name, json.dumps(fields, indent=2) + "\n")


def find_head(name: str | Path, allow_pickle: bool = False) -> HeadSource:
    """Locate a head, ours or another trainer's, in a folder or on the Hub, and read its config.

    `name` may also be `reference`, `OWNER/NAME:SUBFOLDER`, or `MODEL:mtp` for the MTP weights in
    a model's checkpoint. Files are downloaded if need be. `allow_pickle` accepts weights in a
    pytorch_model.bin.
    """
    if model := mtp_model(name):
        head = find_native_head(describe_target(model), borrow=False)
        if head is None:
            raise SpecdecError(f"{model} ships no MTP weights. Name a head, or a model with them.")
        return replace(head, name=str(name), is_in_target=False)
    folder = fetch_head(name, [CONFIG])
    if not (folder / CONFIG).is_file():
        example = folder / "head" if (folder / "head").is_dir() else "<output>/head"
        raise SpecdecError(
            f"{name} is not a head: it has no {CONFIG}. Give a folder such as {example}."
        )
    config = read_head_config(folder / CONFIG, str(name))
    folder = fetch_head(name, [WEIGHTS, INDEX, "model-*.safetensors"])
    if shards := model_files(str(folder)):
        read = partial(_read_safetensors, folder, shards)
        digest = weights_digest(folder)
    elif allow_pickle and (pickle_path := fetch_head(name, [PICKLE]) / PICKLE).is_file():
        read = partial(_read_pickle, pickle_path)
        digest = None
    else:
        raise SpecdecError(
            f"The head {name} has no {WEIGHTS}. If it has a {PICKLE} instead, and you trust its "
            "author, pass --allow-pickle (in a recipe, head.allow_pickle: true)."
        )
    config = saved_head_class(config.specdec.kind).complete_config(config, str(name), read)
    return HeadSource(str(name), config, read, digest)


def mtp_model(name: str | Path) -> str | None:
    """Return the model in a head's name of the form `MODEL:mtp`, or None for any other name."""
    model, _, part = str(name).rpartition(":")
    return model if model and part == NATIVE and local_head_folder(name) is None else None


def trained_target(origin: HeadProvenance, adapter: str | Path | None = None) -> TargetInfo:
    """Describe the target that a head was trained for, at that revision if it is still available.

    `adapter` replaces the adapter that the head names.
    """
    assert origin.target is not None
    adapter = adapter or origin.adapter
    if origin.revision and not Path(origin.target).exists():
        # The revision may be gone, or missing from an offline cache. Then the newest is used, and
        # `fitted` checks whether its weights are the same.
        with suppress(SpecdecError):
            return describe_target(origin.target, origin.revision, adapter)
    return describe_target(origin.target, None, adapter)


def find_native_head(
    info: TargetInfo, kind: str = NATIVE, *, borrow: bool = True
) -> HeadSource | None:
    """Return the head of this kind inside the target's checkpoint, or None if there is none.

    With `borrow`, a fine-tune that has lost its MTP weights gets its nearest ancestor's, as the
    head `ANCESTOR:mtp`. Raises `MissingMtp` if they are lost and not borrowed.
    """
    try:
        config_and_reader = saved_head_class(kind).find_in_target(info)
    except MissingMtp:
        lender = find_mtp_lender(info) if borrow and kind == NATIVE else None
        if lender is None:
            raise
        return find_head(f"{lender}:{NATIVE}")
    if config_and_reader is None:
        return None
    return HeadSource(kind, *config_and_reader, is_in_target=True)


def read_head_config(path: Path, name: str) -> HeadConfig:
    """Parse and validate the config.json of the head `name`, in our format or another trainer's."""
    try:
        document: Any = json.loads(path.read_bytes())
        fields = FORMAT.read(path) if "format" in document else translate_config(document, name)
        provenance = HeadProvenance.model_validate(fields.get("specdec"))
        head_class = saved_head_class(provenance.kind)
        config = head_class.config_class.model_validate(fields)
    except ValidationError as error:
        details = "; ".join(
            f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors()
        )
        raise SpecdecError(
            f"{path} is incomplete or damaged ({details}). Restore it from a copy."
        ) from error
    except (json.JSONDecodeError, UnicodeError, TypeError, AttributeError) as error:
        raise SpecdecError(
            f"{path} is damaged: {first_line(error)}. Restore it from a copy."
        ) from error
    # SpecForge omits the mask token, and `fitted` then chooses it as that trainer does.
    is_specforge = document.get("architectures") == [SPECFORGE_ARCHITECTURE]
    needs_mask_token = "mask_token" in head_class.recipe_keys and not is_specforge
    if needs_mask_token and config.mask_token_id is None:
        raise SpecdecError(
            f"{path} lacks the mask_token_id that a {head_class.title} head needs. "
            "Restore it from a copy."
        )
    return config


def _read_safetensors(folder: Path, shards: list[str]) -> dict[str, Tensor]:
    """Read all tensors of the safetensors files `shards` in `folder`."""
    tensors: dict[str, Tensor] = {}
    for shard in shards:
        tensors.update(read_tensors(folder / shard))
    return tensors


def _read_pickle(path: Path) -> dict[str, Tensor]:
    """Read the tensors of a pytorch_model.bin, without running any code that it holds."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise SpecdecError(
            f"{path} is damaged, or holds more than tensors. Use another copy."
        ) from error
