"""A LoRA adapter on top of a target, through peft."""

import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from transformers import PreTrainedModel

from specdec.errors import SpecdecError, first_line
from specdec.support.hub import fetch, weights_digest

FILES = ["adapter_config.json", "adapter_model.safetensors"]


@dataclass(frozen=True)
class Adapter:
    name: str
    """A Hub id or an absolute folder."""
    folder: Path
    digest: str


def find_adapter(name: str | Path) -> Adapter:
    if find_spec("peft") is None:
        raise SpecdecError("An adapter needs the package peft. Run `pip install peft`.")
    folder = fetch(name, FILES, "adapter")
    missing = [file for file in FILES if not (folder / file).is_file()]
    if missing:
        raise SpecdecError(f"The adapter {name} lacks {' and '.join(missing)}. Give a LoRA saved as safetensors.")
    local = Path(name).expanduser().exists()
    return Adapter(str(folder.resolve() if local else name), folder, weights_digest(folder))


def apply_adapter(model: PreTrainedModel, adapter: Adapter, merge: bool) -> PreTrainedModel:
    """Merged, the adapter costs nothing at run time. Quantised weights would be rounded again, so there it stays."""
    from peft import PeftConfig, PeftModel  # Optional, and needed only here.

    try:
        config = PeftConfig.from_pretrained(str(adapter.folder))
        if config.peft_type != "LORA":
            raise ValueError("it is not a LoRA")
        with warnings.catch_warnings():
            # peft only warns when tensors are missing, and would leave the target as it was.
            warnings.filterwarnings("error", ".*missing adapter keys")
            adapted = PeftModel.from_pretrained(model, str(adapter.folder), config=config)
    except (ValueError, RuntimeError, UserWarning) as error:
        raise SpecdecError(
            f"The adapter {adapter.name} does not fit the target: {first_line(error)[:300]}. "
            "Give a LoRA that was trained on this target."
        ) from error
    return adapted.merge_and_unload() if merge else adapted.get_base_model()
