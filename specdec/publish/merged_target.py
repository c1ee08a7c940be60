"""Write a LoRA's base model with the adapter merged in, which engines need beside its head."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path

import torch
from transformers import PreTrainedModel
from transformers.utils import cached_file

from specdec.errors import SpecdecError
from specdec.publish.source import ExportSource, creating_folder
from specdec.support.formats import Format
from specdec.support.hub import is_repo_id
from specdec.support.hub_lookups import CARD
from specdec.support.tensor_files import open_safetensors
from specdec.target.describe import describe_target
from specdec.target.hf_model import load_hf_model
from specdec.target.info import TargetInfo
from specdec.target.lora import (
    ADAPTER_WEIGHTS,
    VISION_TOWER,
    Adapter,
    load_adapter,
    merge_adapter,
)
from specdec.target.model_files import CONFIG, folder_digest
from specdec.target.serving_files import generation_config, load_chat_files

log = logging.getLogger(__name__)

FORMAT = Format("specdec-merged-target", 1)
RECORD = "specdec_merge.json"
"""The file that says which weights and adapter a folder was merged from."""
COPIED_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "LICENSE",
)


def with_merged_target(source: ExportSource, out: str | Path) -> ExportSource:
    """Write the head's target into the folder `out` with its LoRA merged, and return it as target.

    A folder that already holds this merge is reused. If the merged model could not be served as
    the LoRA's, this raises a `SpecdecError` and writes nothing.
    """
    info = source.info
    out = Path(out).expanduser().resolve()
    if info.adapter is None:
        raise SpecdecError(f"{info.name} has no LoRA to merge. Leave out --merged-target.")
    if not _holds_merge(out, info):
        _require_mergeable(info, info.adapter)
        with creating_folder(out) as folder:
            _write_merged(info, info.adapter, folder)
        log.info("Wrote %s, which is %s with %s merged in.", out, info.name, info.adapter.name)
    return replace(source, info=describe_target(out))


def _holds_merge(folder: Path, info: TargetInfo) -> bool:
    """Return whether the folder still has the weights that were merged for the target `info`."""
    if not (folder / RECORD).is_file():
        return False
    record = FORMAT.read(folder / RECORD)
    return record.get("source") == info.identity and record.get("weights") == folder_digest(folder)


def _require_mergeable(info: TargetInfo, adapter: Adapter) -> None:
    """Raise a `SpecdecError` if a merge would round the weights again or lose part of the LoRA."""
    if info.quantization or info.is_gguf:
        raise SpecdecError(
            f"{info.name} is quantised or a GGUF file, so a LoRA cannot be merged into it. Merge "
            "it into the unquantised model with peft, and name the result as --target."
        )
    with open_safetensors(adapter.folder / ADAPTER_WEIGHTS) as file:
        adapts_vision_tower = any(map(VISION_TOWER.search, file.keys()))
    if adapts_vision_tower:
        raise SpecdecError(
            f"The adapter {adapter.name} changes the vision tower too, which specdec does not "
            "merge. Merge it with peft's merge_and_unload, and name the result as --target."
        )


def _write_merged(info: TargetInfo, adapter: Adapter, folder: Path) -> None:
    """Write the merged weights into `folder`, with the tokenizer and configs that the LoRA uses."""
    tokenizer = load_chat_files(info).tokenizer
    model = _merged_model(info, adapter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    # `save_pretrained` would reject settings that engines accept, such as a greedy temperature.
    generation_config(info).to_json_file(folder / "generation_config.json", use_diff=True)
    for filename in COPIED_FILES:
        path = adapter.folder / filename
        base_path = cached_file(
            info.name,
            filename,
            revision=info.hub_revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        if path.is_file() or base_path:
            shutil.copyfile(path if path.is_file() else base_path, folder / filename)
    if is_repo_id(info.name):
        (folder / CARD).write_text(f"---\nbase_model: {info.name}\n---\n", "utf-8")
    for path in folder.glob("*.safetensors"):
        shutil.copymode(folder / CONFIG, path)  # They are created for their owner alone.
    FORMAT.write(folder / RECORD, {"source": info.identity, "weights": folder_digest(folder)})


def _merged_model(info: TargetInfo, adapter: Adapter) -> PreTrainedModel:
    """Load the whole base model on the CPU, in its saved dtype, and merge the adapter into it."""
    dtype = info.whole_config.dtype or info.config.dtype or torch.float32
    multimodal_config = None if info.whole_config is info.config else info.whole_config
    model = load_hf_model(info, dtype, torch.device("cpu"), multimodal_config)
    base_tensor_names = set(model.state_dict())
    model = merge_adapter(load_adapter(model, adapter))
    if added := model.state_dict().keys() - base_tensor_names:
        raise SpecdecError(
            f"The adapter {adapter.name} adds {min(added)}, which the base model's architecture "
            "has no place for, so no engine could load the merge. Train the LoRA without biases."
        )
    if model.get_input_embeddings().weight is not model.get_output_embeddings().weight:
        # If the LoRA untied them, an engine must not load one in place of the other.
        model.config.tie_word_embeddings = False
        model.config.get_text_config(decoder=True).tie_word_embeddings = False
    model.generation_config = type(model.generation_config)()
    return model
