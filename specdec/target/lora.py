"""A LoRA adapter on top of a target, through peft."""

import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from specdec.errors import SpecdecError, first_line
from specdec.support.hub import fetch, weights_digest
from specdec.support.tensor_files import opened

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BESIDE = ["*token*", "vocab.json", "merges.txt", "*chat_template*", "generation_config.json", "processor_config.json"]
"""What a fine-tune may save beside its adapter, and serve with."""
TABLES = ("embed_tokens", "wte", "lm_head")


@dataclass(frozen=True)
class Adapter:
    name: str
    """A Hub id or an absolute folder."""
    folder: Path
    digest: str
    vocab_size: int | None
    """The rows of the embedding or output layer, if it saved one whole. It may have added tokens."""


def find_adapter(name: str | Path) -> Adapter:
    if find_spec("peft") is None:
        raise SpecdecError("An adapter needs the package peft. Run `pip install peft`.")
    folder = fetch(name, [CONFIG, WEIGHTS, *BESIDE], "adapter")
    if missing := [file for file in (CONFIG, WEIGHTS) if not (folder / file).is_file()]:
        raise SpecdecError(f"The adapter {name} lacks {' and '.join(missing)}. Give a LoRA saved as safetensors.")
    with opened(folder / WEIGHTS) as file:
        names = file.keys()
        whole = [
            key for key in names if key.endswith("weight") and "lora_" not in key and set(key.split(".")) & {*TABLES}
        ]
        rows = max((file.get_slice(key).get_shape()[0] for key in whole), default=None)
    local = Path(name).expanduser().exists()
    return Adapter(str(folder.resolve() if local else name), folder, weights_digest(folder), rows)


def load_adapter(model: PreTrainedModel, adapter: Adapter) -> Any:
    """Returns peft's model, with the adapter beside the weights."""
    from peft import PeftConfig, PeftModel  # Optional, and needed only here.

    try:
        config = PeftConfig.from_pretrained(str(adapter.folder))
        if config.peft_type != "LORA" or getattr(config, "alora_invocation_tokens", None):
            raise ValueError("it is not a LoRA that applies to every token")
        if adapter.vocab_size not in (None, len(model.get_input_embeddings().weight)):
            model.resize_token_embeddings(adapter.vocab_size, mean_resizing=False)
        with warnings.catch_warnings():
            # peft only warns when tensors are missing, and would leave the target as it was.
            warnings.filterwarnings("error", ".*missing adapter keys")
            adapted = PeftModel.from_pretrained(model, str(adapter.folder), config=config)
        # Only this call tells of the tensors that found no place.
        unexpected = adapted.load_adapter(str(adapter.folder), adapted.active_adapter).unexpected_keys
        # When the vocabulary grew, peft saves a table that was trained whole a second time, under its wrapper's name.
        if unused := [key for key in unexpected if not {"modules_to_save", "original_module"} & set(key.split("."))]:
            raise ValueError(f"nothing uses its tensors {', '.join(sorted(unused)[:3])}")
    except (ValueError, TypeError, RuntimeError, UserWarning) as error:
        raise SpecdecError(
            f"The adapter {adapter.name} does not fit the target: {first_line(error)[:300]}. "
            "Give a LoRA that was trained on this target."
        ) from error
    return adapted


def merge_adapter(adapted: Any) -> PreTrainedModel:
    """Fold the adapter into the weights, so that it costs nothing at run time."""
    ends = adapted.get_input_embeddings(), adapted.get_output_embeddings()
    if any(type(end).__module__.startswith("peft") for end in ends):
        # Merging into a tied table would change both ends of the model, where peft changes only the adapted one.
        table = {parameter.data_ptr() for parameter in ends[0].parameters()}
        for module in ends[1].modules():
            if isinstance(module, nn.Linear) and module.weight.data_ptr() in table:
                module.weight = nn.Parameter(module.weight.detach().clone(), requires_grad=False)
    return adapted.merge_and_unload()
