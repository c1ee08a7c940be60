"""A GGUF file as the target. transformers expands its weights, so a head learns the very rounding that is served."""

from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, PreTrainedConfig

from specdec.errors import SpecdecError, first_line


def names_gguf(name: str | Path) -> bool:
    path = Path(name).expanduser()
    return path.suffix.lower() == ".gguf" and not path.is_dir()


def gguf_location(name: str | Path) -> tuple[str, dict[str, Any]]:
    return str(Path(name).parent), {"gguf_file": str(name)}


def read_gguf_config(path: Path) -> PreTrainedConfig:
    if not path.is_file():
        raise SpecdecError(f"There is no file {path}. For one on the Hub, fetch it first, with `hf download`.")
    folder, keywords = gguf_location(path.absolute())
    try:
        return AutoConfig.from_pretrained(folder, **keywords, trust_remote_code=False)
    except Exception as error:  # Its readers raise whatever their parsing does.
        raise SpecdecError(
            f"transformers cannot read {path}: {first_line(error)}. Give a whole GGUF file of a family that it "
            "knows, or the model's original checkpoint."
        ) from error


def expanding_keywords() -> dict[str, Any]:
    """Later releases of transformers would keep the weights quantised, and run them with kernels from the Hub."""
    config = getattr(transformers, "GgufConfig", None)
    return {"quantization_config": config(dequantize=True)} if config else {}
