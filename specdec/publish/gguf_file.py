"""Write a GGUF file atomically, with its weights in F16 or Q8_0."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from specdec.errors import SpecdecError
from specdec.support.extras import require_extra
from specdec.support.formats import atomic_write

if TYPE_CHECKING:
    from gguf import GGUFWriter

log = logging.getLogger(__name__)

QUANTIZATIONS = ("f16", "q8_0")
LAYER_MODULE_NAMES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
}
"""llama.cpp's names for the modules of a decoder layer, keyed by transformers' names."""
FLOAT32_SUFFIXES = ("_conv_base", "ffn_gate_inp.weight", "conf_proj.weight")
"""The matrices that llama.cpp accepts only in float32, as it does all vectors."""


def import_gguf() -> Any:
    """Import and return the optional `gguf` package, or raise an error that names its extra."""
    return require_extra("gguf", "gguf", "Exporting a GGUF file")


@contextmanager
def writing_gguf(path: Path, architecture: str, quantization: str) -> Iterator["GGUFWriter"]:
    """Yield a writer to add metadata and tensors to. `path` appears only if the block succeeds."""
    gguf = import_gguf()
    with atomic_write(path) as scratch:
        writer = gguf.GGUFWriter(scratch, architecture)
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quantization.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        yield writer
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def add_weights(writer: "GGUFWriter", weights: Mapping[str, Tensor], quantization: str) -> None:
    """Quantise `weights`, which are keyed by llama.cpp's names, and add them to `writer`.

    Raises a `SpecdecError` if a tensor would overflow F16.
    """
    gguf = import_gguf()
    for name, tensor in weights.items():
        type_name = _storage_type(name, tensor, quantization)
        if type_name == "F16" and not tensor.half().isfinite().all():
            raise SpecdecError(
                f"{name} has values beyond the range of F16. Use --quantization q8_0."
            )
        ggml_type = gguf.GGMLQuantizationType[type_name]
        quantized = gguf.quantize(tensor.float().contiguous().numpy(), ggml_type)
        writer.add_tensor(name, quantized, raw_dtype=ggml_type)


def _storage_type(name: str, tensor: Tensor, quantization: str) -> str:
    """Return the name of the GGML type to store a tensor in: `F32`, `F16` or `Q8_0`.

    A matrix whose rows do not divide into Q8_0 blocks falls back to F16, with a warning.
    """
    if tensor.ndim == 1 or name.endswith(FLOAT32_SUFFIXES):
        return "F32"
    gguf = import_gguf()
    block_size, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType.Q8_0]
    if quantization == "q8_0" and tensor.shape[-1] % block_size:
        log.warning(
            "%s stays in F16: its rows of %d do not divide into Q8_0 blocks.",
            name.removesuffix(".weight"),
            tensor.shape[-1],
        )
        return "F16"
    return quantization.upper()
