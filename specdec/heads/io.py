"""A head on disk: config.json and model.safetensors, in the plain layout that serving engines load."""

from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from specdec.errors import SpecdecError, first_line
from specdec.formats import Format, replacing
from specdec.hardware import dtype_name
from specdec.heads.base import Head
from specdec.heads.config import HeadConfig
from specdec.heads.eagle3 import Eagle3Head

FORMAT = Format("specdec-head", 1)
CONFIG, WEIGHTS = "config.json", "model.safetensors"
KINDS: dict[str, type[Head]] = {"eagle3": Eagle3Head}


def new_head(config: HeadConfig) -> Head:
    return KINDS[config.specdec.kind](config)


def save_head(head: Head, folder: Path, dtype: torch.dtype) -> None:
    tensors = {
        name: tensor.detach().to("cpu", dtype if tensor.is_floating_point() else tensor.dtype).contiguous()
        for name, tensor in head.state_dict().items()
    }
    with replacing(folder / WEIGHTS) as scratch:
        save_file(tensors, scratch, metadata={"format": "pt"})
    rope = head.config.rope_parameters
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    fields = {
        **head.engine_keys(),
        **head.config.model_dump(mode="json"),
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "dtype": dtype_name(dtype),
        # Engines built on transformers 4 read RoPE from these two keys instead.
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if rope["rope_type"] == "default" else scaling,
    }
    FORMAT.write(folder / CONFIG, fields)


def find_head(name: str | Path) -> Path:
    """The folder of a head that is on disk or on the Hub."""
    folder = Path(name).expanduser()
    if not folder.exists():
        try:
            folder = Path(snapshot_download(str(name), allow_patterns=[CONFIG, WEIGHTS]))
        except (OSError, ValueError) as error:
            raise SpecdecError(
                f"The drafter {name} is neither a folder nor a Hub repository that can be reached. Give a head's "
                "folder, such as <output>/head, or its Hub id; for a private one, run `hf auth login` first."
            ) from error
    missing = [file for file in (CONFIG, WEIGHTS) if not (folder / file).is_file()]
    if missing:
        guess = folder / "head" if (folder / "head").is_dir() else "<output>/head"
        raise SpecdecError(f"{name} is not a head: it lacks {' and '.join(missing)}. Give a folder such as {guess}.")
    return folder


def read_config(folder: Path) -> HeadConfig:
    try:
        config = HeadConfig.model_validate(FORMAT.read(folder / CONFIG))
    except ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        raise SpecdecError(f"{folder / CONFIG} is damaged ({faults}). Restore it from a copy.") from error
    if config.specdec.kind not in KINDS:
        raise SpecdecError(
            f"The head {folder} is of kind '{config.specdec.kind}', and this release knows {', '.join(KINDS)}. "
            "Upgrade specdec."
        )
    return config


def load_head(folder: Path) -> Head:
    """The head in float32 on the CPU. A missing tensor is an error: a random one would only draft badly."""
    head = new_head(read_config(folder))
    try:
        tensors = load_file(folder / WEIGHTS)
    except SafetensorError as error:
        raise SpecdecError(f"{folder / WEIGHTS} is damaged: {first_line(error)}. Restore it from a copy.") from error
    expected = head.state_dict()
    faults = {
        "missing": expected.keys() - tensors.keys(),
        "unknown": tensors.keys() - expected.keys(),
        "misshapen": {name for name in tensors.keys() & expected.keys() if tensors[name].shape != expected[name].shape},
    }
    if any(faults.values()):
        details = "; ".join(f"{fault} tensors {', '.join(sorted(names))}" for fault, names in faults.items() if names)
        raise SpecdecError(f"{folder / WEIGHTS} does not match its config: {details}. Restore the head from a copy.")
    head.load_state_dict(tensors)
    if not torch.equal(head.target_ids(), head.t2d.nonzero()[:, 0]):
        raise SpecdecError(f"In {folder / WEIGHTS}, d2t and t2d name different tokens. Restore the head from a copy.")
    return head
