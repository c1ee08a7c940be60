"""A LoRA adapter on top of a target, through peft."""

import re
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors.torch import save_file
from torch import nn
from transformers import PreTrainedModel

from specdec.errors import SpecdecError, first_line
from specdec.support.hub import fetch, weights_digest
from specdec.support.tensor_files import opened, read_tensors

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BESIDE = ["*token*", "vocab.json", "merges.txt", "*chat_template*", "generation_config.json", "processor_config.json"]
"""What a fine-tune may save beside its adapter, and serve with."""
TABLES = ("embed_tokens", "wte", "lm_head")
TOWERS = re.compile(r"(^|\.)(visual|\w*vision\w*|multi_?modal_projector|mm_projector|connector)\.")
WRAPPERS = re.compile(r"^((base_model|model|language_model|text_model)\.)+")
"""How a tensor's name begins depends on the class that the model was loaded as, and on the release of transformers."""
PEFT_PREFIX = "base_model.model."


@dataclass(frozen=True)
class Adapter:
    name: str
    """A Hub id or an absolute folder."""
    folder: Path
    digest: str
    vocab_size: int | None
    """The rows of the embedding or output layer, if it saved one whole. It may have added tokens."""


def base_of(name: str, config: dict[str, Any]) -> str:
    """Return the base model that a LoRA's config names. A relative path is also looked for from the folders above."""
    base = config.get("base_model_name_or_path")
    folders = [Path(), *Path(name).parents] if Path(name).is_dir() else []
    if base and isinstance(base, str):
        base = next((str((each / base).resolve()) for each in folders if (each / base / "config.json").is_file()), base)
        if base != name and (Path(base).is_dir() or not base.startswith(("/", "."))):
            return base
    fault = f"its base model {base} is not on this machine" if base and base != name else "it names no base model"
    raise SpecdecError(
        f"{name} is a LoRA, and {fault}. Name the base as the target, and this as --adapter (target.adapter)."
    )


def find_adapter(name: str | Path, revision: str | None = None) -> Adapter:
    if find_spec("peft") is None:
        raise SpecdecError("An adapter needs the package peft. Run `pip install peft`.")
    folder = fetch(name, [CONFIG, WEIGHTS, *BESIDE], "adapter", revision)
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
        with TemporaryDirectory(prefix="specdec-") as scratch, warnings.catch_warnings():
            folder = str(_renamed_for(model, adapter.folder, config, Path(scratch)))
            # peft only warns when tensors are missing, and would leave the target as it was.
            warnings.filterwarnings("error", ".*missing adapter keys")
            warnings.filterwarnings("ignore", ".*lora_bias=True")  # `merge_adapter` gives such layers a bias.
            adapted = PeftModel.from_pretrained(model, folder, config=config)
            # Only this call tells of the tensors that found no place.
            unexpected = adapted.load_adapter(folder, adapted.active_adapter).unexpected_keys
        # When the vocabulary grew, peft saves a table that was trained whole a second time, under its wrapper's name.
        if unused := [key for key in unexpected if not {"modules_to_save", "original_module"} & set(key.split("."))]:
            raise ValueError(f"nothing uses its tensors {', '.join(sorted(unused)[:3])}")
    except (ValueError, TypeError, RuntimeError, UserWarning) as error:
        raise SpecdecError(
            f"The adapter {adapter.name} does not fit the target: {first_line(error)[:300]}. "
            "Give a LoRA that was trained on this target."
        ) from error
    return adapted


def _renamed_for(model: PreTrainedModel, folder: Path, config: Any, scratch: Path) -> Path:
    """Return a folder with the adapter's tensors under this model's names, and change peft's `config` to match.

    A LoRA that was trained on a multimodal class has other names than the language model alone. Its tensors for the
    vision tower are left out, and `Vision` refuses images then.
    """
    from peft.utils.other import get_pattern_key

    tensors = read_tensors(folder / WEIGHTS)
    roots = {WRAPPERS.sub("", name): name for name, _ in model.named_modules() if not TOWERS.search(f"{name}.")}

    def rename(name: str) -> str:
        root, dot, rest = WRAPPERS.sub("", name).partition(".")
        return roots[root] + dot + rest if root in roots else name

    is_multimodal = any("language_model." in name or "text_model." in name for name in tensors)
    names = {name: name.removeprefix(PEFT_PREFIX) for name in tensors if not (is_multimodal and TOWERS.search(name))}
    if len(names) == len(tensors) and all(rename(path) == path for path in names.values()):
        return folder
    modules = {path.partition(".lora_")[0] for path in names.values() if ".lora_" in path}
    if config.target_parameters:  # Those are no modules, so the tensors do not tell which modules were adapted.
        config.target_parameters = [WRAPPERS.sub("", name) for name in config.target_parameters]
    else:
        config.target_modules = set(map(rename, modules))
        config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    for pattern in (config.rank_pattern, config.alpha_pattern):
        pattern |= {
            rename(name): pattern[key] for name in modules if (key := get_pattern_key(pattern, name)) in pattern
        }
    config.modules_to_save = config.modules_to_save and [WRAPPERS.sub("", name) for name in config.modules_to_save]
    config.save_pretrained(str(scratch))
    save_file({PEFT_PREFIX + rename(path): tensors[name].clone() for name, path in names.items()}, scratch / WEIGHTS)
    return scratch


def merge_adapter(adapted: Any) -> PreTrainedModel:
    """Fold the adapter into the weights, so that it costs nothing at run time."""
    ends = adapted.get_input_embeddings(), adapted.get_output_embeddings()
    if any(type(end).__module__.startswith("peft") for end in ends):
        # Merging into a tied table would change both ends of the model, where peft changes only the adapted one.
        table = {parameter.data_ptr() for parameter in ends[0].parameters()}
        for module in ends[1].modules():
            if isinstance(module, nn.Linear) and module.weight.data_ptr() in table:
                module.weight = nn.Parameter(module.weight.detach().clone(), requires_grad=False)
    for module in adapted.modules():
        if any(getattr(module, "lora_bias", {}).values()) and (layer := module.get_base_layer()).bias is None:
            layer.bias = nn.Parameter(layer.weight.new_zeros(module.out_features), requires_grad=False)
    return adapted.merge_and_unload()
