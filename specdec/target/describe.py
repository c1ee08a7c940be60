"""Describe a target model from its config. No weights are loaded, so mistakes surface at once."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from transformers import PreTrainedConfig

from specdec.errors import SpecdecError
from specdec.support.hub import files_digest
from specdec.target.config_files import SIZE_KEYS, read_config
from specdec.target.gguf_target import is_gguf_path, read_gguf_config
from specdec.target.info import TargetInfo
from specdec.target.load_errors import explaining_load_errors
from specdec.target.lora import find_adapter, resolve_base_model
from specdec.target.model_files import (
    ADAPTER_CONFIG,
    folder_digest,
    model_files,
    read_json,
)

MTP_LAYER_COUNT_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def inspect_target(
    name: str | Path, revision: str | None = None, adapter: str | Path | None = None
) -> TargetInfo:
    """Describe a target as `describe_target` does, and raise if our decoder cannot run it."""
    info = describe_target(name, revision, adapter)
    info.require_supported()
    return info


def describe_target(
    name: str | Path, revision: str | None = None, adapter: str | Path | None = None
) -> TargetInfo:
    """Read a target's config into a `TargetInfo`, even if only a serving engine can run it.

    `name` is a Hub id, a folder or a GGUF file. If it holds only a LoRA, the result describes that
    LoRA's base model with the LoRA as its adapter.
    """
    path = Path(name).expanduser()
    if is_gguf_path(name):
        config = read_gguf_config(path)
        lora = None if adapter is None else find_adapter(adapter)
        return TargetInfo(str(path.absolute()), files_digest([path]), config, lora)

    name = str(path.resolve()) if path.is_dir() else str(name)
    with explaining_load_errors(name):
        lora_config = read_json(name, ADAPTER_CONFIG, revision)
        # Weights beside an adapter are merged ones. A config.json proves nothing, as Axolotl saves
        # the base model's beside a bare adapter.
        if lora_config is not None and not model_files(name, revision):
            if adapter is not None:
                raise SpecdecError(
                    f"The target {name} is itself a LoRA. Name its base model, or leave out the "
                    "adapter."
                )
            return _describe_lora(name, revision, lora_config)
        if path.is_dir() and not (path / "config.json").is_file():
            raise SpecdecError(
                f"The target folder {name} has no config.json. {_suggest_checkpoints(path)}"
            )
        config_dict, _ = PreTrainedConfig.get_config_dict(name, revision=revision)
        config = read_config(name, revision, config_dict)
    if "draft_vocab_size" in config_dict:
        raise SpecdecError(f"{name} is a draft head, not a target. Pass it as the drafter.")

    info = TargetInfo(
        name,
        revision=folder_digest(path) if path.is_dir() else _cached_commit(name, revision),
        whole_config=config,
        adapter=None if adapter is None else find_adapter(adapter),
        declares_mtp=_declares_mtp(config_dict),
        has_remote_code="auto_map" in config_dict,
    )
    if not all(getattr(info.config, key, None) for key in SIZE_KEYS):
        raise info.unsupported_error(
            info.unsupported_reason or "its config lacks the sizes of a transformer"
        )
    return info


def _describe_lora(name: str, revision: str | None, lora_config: dict[str, Any]) -> TargetInfo:
    """Describe the base model that a LoRA's config names, with the LoRA `name` as its adapter."""
    base = describe_target(resolve_base_model(name, lora_config), lora_config.get("revision"))
    if base.adapter:
        raise SpecdecError(
            f"The base of the LoRA {name} is a LoRA too. Merge that one, and name it as target."
        )
    return replace(base, adapter=find_adapter(name, revision))


def _declares_mtp(config_dict: dict[str, Any]) -> bool:
    """Return whether config.json, or the text config in it, gives a number of MTP layers."""
    sections = (config_dict, config_dict.get("text_config") or {})
    return any(section.get(key) for section in sections for key in MTP_LAYER_COUNT_KEYS)


def _suggest_checkpoints(folder: Path) -> str:
    """Return advice that lists the three newest checkpoints inside a trainer's output folder.

    Only the user knows which of them is wanted, so none is chosen.
    """
    checkpoints = {
        path.parent
        for subfolders in ("*", "*/*")
        for filename in ("config.json", ADAPTER_CONFIG)
        for path in folder.glob(f"{subfolders}/{filename}")
    }
    newest = sorted(checkpoints, key=lambda path: path.stat().st_mtime, reverse=True)[:3]
    if not newest:
        return "Give the folder of a transformers model or of a LoRA."
    listed = ", ".join(map(str, newest))
    return f"Name one of the checkpoints inside it, of which the newest is first: {listed}."


def _cached_commit(name: str, revision: str | None) -> str | None:
    """Return the commit to which the Hub cache resolves `revision`, or else `revision` itself."""
    config_path = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config_path).parent.name if isinstance(config_path, str) else revision
