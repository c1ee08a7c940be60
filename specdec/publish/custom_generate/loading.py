"""Find the head that `custom_generate` names, check it against the model, and load it once."""

import inspect
import json
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from safetensors.torch import load_file
from transformers import PreTrainedModel
from transformers.utils import cached_file

from .head import Head

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
KINDS = ("eagle3", "peagle")

_loaded: WeakKeyDictionary[PreTrainedModel, dict[Path, tuple[Any, Head]]] = WeakKeyDictionary()
"""Each model's heads by their weights' path, with what they were loaded from and for."""


def requested_head() -> str:
    """Return the folder or Hub id that the running `generate` call got as `custom_generate`.

    transformers runs a copy of this code from its own cache, and passes on every argument but that
    one. Heads in folders of the same name even share the copy. So it is read from the call stack.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "transformers.generation.utils":
            name = frame.f_locals.get("custom_generate")
            if isinstance(name, str):
                return name
        frame = frame.f_back
    raise ValueError(
        "The draft head's weights cannot be found. Call this function as "
        "model.generate(..., custom_generate=FOLDER_OR_HUB_ID, trust_remote_code=True)."
    )


def load_head(name: str, model: PreTrainedModel, hub_options: dict[str, Any]) -> Head:
    """Return the head in the folder or Hub repository `name`, on the model's device.

    It stays loaded while the model lives, unless its file or the model's device or dtype changes.
    """
    if not Path(name).is_dir():
        # transformers keeps this code in a folder named after its commit. Pinning that commit
        # keeps the weights in step with the code, and saves asking the Hub at each call.
        hub_options = hub_options | {"revision": Path(__file__).parents[1].name}
    config = json.loads(Path(cached_file(name, CONFIG, **hub_options)).read_bytes())
    _require_fit(name, config, model)

    path = Path(cached_file(name, WEIGHTS, **hub_options)).resolve()
    embedding = model.get_input_embeddings().weight
    version = (config, path.stat().st_mtime_ns, embedding.device, embedding.dtype)
    heads = _loaded.setdefault(model, {})
    if path not in heads or heads[path][0] != version:
        heads[path] = version, Head(config, load_file(path), embedding.device, embedding.dtype)
    return heads[path][1]


def _require_fit(name: str, config: dict[str, Any], model: PreTrainedModel) -> None:
    """Raise a `ValueError` unless the head is of a known kind, and made for the model's sizes."""
    provenance = config.get("specdec", {})
    if provenance.get("kind") not in KINDS:
        raise ValueError(
            f"{name} holds no EAGLE-3 or P-EAGLE head. Write the folder with "
            "`specdec export HEAD OUT --format transformers`."
        )
    target = model.config.get_text_config()
    aux_hidden_size = config.get("target_hidden_size", config["hidden_size"])
    head_and_target_sizes = {
        "hidden size": (aux_hidden_size, target.hidden_size),
        "vocabulary size": (config["vocab_size"], target.vocab_size),
        "layer count": (provenance["target_layers"], target.num_hidden_layers),
    }
    mismatches = [
        f"{label} {head_size}, not {target_size}"
        for label, (head_size, target_size) in head_and_target_sizes.items()
        if head_size != target_size
    ]
    if mismatches:
        raise ValueError(
            f"The draft head {name} does not fit this model: it needs {'; '.join(mismatches)}. "
            f"Use it with {provenance.get('target', 'its own target')}, or a fine-tune of that."
        )
    if model.get_input_embeddings().weight.is_meta:
        raise ValueError(
            "A draft head runs on the device of the model's embedding, which is offloaded. "
            "Give that module a device in device_map."
        )
