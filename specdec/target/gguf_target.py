"""Use a GGUF file as the target.

transformers dequantises its weights, so a head is trained on the very rounding that is served.
"""

from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, PreTrainedConfig

from specdec.errors import SpecdecError, first_line
from specdec.support.extras import require_extra


def is_gguf_path(name: str | Path) -> bool:
    """Return whether a target's name ends in `.gguf` and is not a folder. It need not exist."""
    path = Path(name).expanduser()
    return path.suffix.lower() == ".gguf" and not path.is_dir()


def gguf_location(name: str | Path) -> tuple[str, dict[str, Any]]:
    """Return the folder and the keyword arguments with which `from_pretrained` reads this file."""
    return str(Path(name).parent), {"gguf_file": str(name)}


def read_gguf_config(path: Path) -> PreTrainedConfig:
    """Build a transformers config from the metadata of a local GGUF file."""
    if not path.is_file():
        raise SpecdecError(
            f"There is no file {path}. For one on the Hub, fetch it first, with `hf download`."
        )
    require_extra("gguf", "gguf", "A GGUF target")
    folder, kwargs = gguf_location(path.absolute())
    try:
        return AutoConfig.from_pretrained(folder, **kwargs, trust_remote_code=False)
    except Exception as error:  # The GGUF readers raise whatever their parsing does.
        raise SpecdecError(
            f"transformers cannot read {path}: {first_line(error)}. Give a whole GGUF file of a "
            "family that it knows, or the model's original checkpoint."
        ) from error


def gguf_dequantize_kwargs() -> dict[str, Any]:
    """Return the `from_pretrained` arguments that make transformers dequantise GGUF weights.

    Its later releases would keep them quantised, and run them with kernels from the Hub.
    """
    config_class = getattr(transformers, "GgufConfig", None)
    return {"quantization_config": config_class(dequantize=True)} if config_class else {}
