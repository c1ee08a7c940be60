"""Convert a fine-tuned Qwen MTP module to a GGUF file for llama.cpp.

The file is the target's own, with the MTP module in place of the target's decoder layers.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from specdec.errors import SpecdecError, first_line
from specdec.heads.mtp_layouts import split_experts
from specdec.publish.gguf_file import LAYER_MODULE_NAMES, add_weights, import_gguf, writing_gguf
from specdec.publish.source import ExportSource
from specdec.target.info import TargetInfo

if TYPE_CHECKING:
    from gguf import GGUFReader, GGUFWriter

MODULE_NAMES = LAYER_MODULE_NAMES | {
    "fc": "nextn.eh_proj",
    "norm": "nextn.shared_head_norm",
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "post_attention_layernorm": "post_attention_norm",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
"""llama.cpp's names for the parts of an MTP module, keyed by the checkpoint's names."""
REQUIRED_TENSORS = ("token_embd.weight", "output_norm.weight")
COPIED_TENSORS = (*REQUIRED_TENSORS, "output.weight")
"""The target's tensors that the file repeats. A target with tied embeddings lacks the last."""
WRITER_FIELDS = (
    "GGUF.",
    "split.",
    "general.architecture",
    "general.file_type",
    "general.quantization_version",
)
"""The prefixes of metadata that describes the target's file itself, and so is not copied."""


def write_mtp(source: ExportSource, target_gguf: str | None, path: Path, quantization: str) -> None:
    """Write a native MTP head to `path` as a GGUF file.

    The metadata, tokenizer, embeddings, final norm and LM head are copied from `target_gguf`, the
    target's GGUF file. If that is None, this raises a `SpecdecError` that asks for it.
    """
    target = _open_target(source.info, target_gguf)
    num_layers = source.info.layers
    architecture = target.fields["general.architecture"].contents()
    with writing_gguf(path, architecture, quantization) as writer:
        _copy_metadata(target, writer, architecture, num_layers)
        for tensor in target.tensors:
            if tensor.name in COPIED_TENSORS:
                writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
        head, _ = source.load()
        modules = _convert_modules(head.to_files())
        weights = {f"blk.{num_layers}.{name}.weight": weight for name, weight in modules.items()}
        add_weights(writer, weights, quantization)


def _open_target(info: TargetInfo, target_gguf: str | None) -> "GGUFReader":
    """Open the target's GGUF file, and check that it is a Qwen model of the right hidden size."""
    gguf = import_gguf()
    remedy = f"Give --target-gguf, a GGUF file of {info.name} in one part"
    if target_gguf is None:
        raise SpecdecError(
            f"An MTP file repeats its target's settings, tokenizer and output layer. {remedy}."
        )
    try:
        target: GGUFReader = gguf.GGUFReader(Path(target_gguf).expanduser())
    except (OSError, ValueError, IndexError) as error:
        raise SpecdecError(
            f"{target_gguf} cannot be read: {first_line(error)}. {remedy}."
        ) from error
    hidden_sizes = [
        int(tensor.shape[0]) for tensor in target.tensors if tensor.name in REQUIRED_TENSORS
    ]
    has_tensors = hidden_sizes == [info.hidden_size] * len(REQUIRED_TENSORS)
    if not has_tensors or not target.fields["general.architecture"].contents().startswith("qwen"):
        raise SpecdecError(
            f"{target_gguf} is of another model, or lacks some of its tensors. {remedy}."
        )
    return target


def _copy_metadata(
    target: "GGUFReader", writer: "GGUFWriter", architecture: str, num_layers: int
) -> None:
    """Copy the target's metadata to `writer`, declaring one MTP layer after its `num_layers`."""
    layer_counts = {
        f"{architecture}.block_count": num_layers + 1,
        f"{architecture}.nextn_predict_layers": 1,
    }
    for name, field in target.fields.items():
        if name in layer_counts or name.startswith(WRITER_FIELDS):
            continue
        value = field.contents()
        if name.endswith(".recurrent_layers"):
            value = [*value[:num_layers], False]  # The MTP layer is an attention layer.
        item_type = field.types[-1] if len(field.types) > 1 else None
        writer.add_key_value(name, value, field.types[0], item_type)
    for name, count in layer_counts.items():
        writer.add_uint32(name, count)


def _convert_modules(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert an MTP module's tensors to llama.cpp's module names, norms and stacked experts."""
    modules = {
        name.removeprefix("mtp.").removeprefix("layers.0.").removesuffix(".weight"): tensor.float()
        for name, tensor in split_experts(tensors).items()
    }
    weights = {}
    for name, weight in modules.items():
        if ".experts." not in name:
            # Qwen's norms scale by one plus their weight, and llama.cpp's by the weight.
            offset = 1 if "norm" in name else 0
            weights[MODULE_NAMES[name]] = weight + offset
    if "ffn_gate_inp" in weights:
        num_experts = len(weights["ffn_gate_inp"])
        weights["ffn_gate_inp_shexp"] = weights["ffn_gate_inp_shexp"].flatten()
        for projection in ("gate", "up", "down"):
            names = [f"mlp.experts.{index}.{projection}_proj" for index in range(num_experts)]
            weights[f"ffn_{projection}_exps"] = torch.stack([modules[name] for name in names])
    return weights
