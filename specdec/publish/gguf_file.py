"""Write a GGUF file, whole or not at all."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import gguf
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.support.formats import replacing

log = logging.getLogger(__name__)

QUANTIZATIONS = {"f16": gguf.LlamaFileType.MOSTLY_F16, "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0}
Q8_BLOCK, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType.Q8_0]
BLOCK_NAMES = {
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{"self_attn.o_proj": "attn_output", "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"},
}
"""The parts of a decoder layer, by transformers' names and by llama.cpp's."""
UNROUNDED = ("_conv_base", "ffn_gate_inp.weight", "conf_proj.weight")
"""Besides vectors, llama.cpp takes these only in float32."""


@contextmanager
def writing_gguf(path: Path, architecture: str, quantization: str) -> Iterator[gguf.GGUFWriter]:
    with replacing(path) as scratch:
        writer = gguf.GGUFWriter(scratch, architecture)
        writer.add_file_type(QUANTIZATIONS[quantization])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        yield writer
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def add_weights(writer: gguf.GGUFWriter, weights: Mapping[str, Tensor], quantization: str) -> None:
    for name, tensor in weights.items():
        kind = _stored_type(name, tensor, quantization)
        if kind == gguf.GGMLQuantizationType.F16 and not tensor.half().isfinite().all():
            raise SpecdecError(f"{name} has values beyond the range of F16. Use --quantization q8_0.")
        writer.add_tensor(name, gguf.quantize(tensor.float().contiguous().numpy(), kind), raw_dtype=kind)


def _stored_type(name: str, tensor: Tensor, quantization: str) -> gguf.GGMLQuantizationType:
    if tensor.ndim == 1 or name.endswith(UNROUNDED):
        return gguf.GGMLQuantizationType.F32
    if quantization == "q8_0" and tensor.shape[-1] % Q8_BLOCK:
        shown = name.removesuffix(".weight")
        log.warning("%s stays in F16: its rows of %d do not divide into Q8_0 blocks.", shown, tensor.shape[-1])
        return gguf.GGMLQuantizationType.F16
    return gguf.GGMLQuantizationType[quantization.upper()]
