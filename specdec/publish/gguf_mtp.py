"""A fine-tuned Qwen MTP module as a GGUF file: the target's own, with that module in place of its layers."""

from collections.abc import Mapping
from pathlib import Path

import gguf
import torch
from torch import Tensor

from specdec.errors import SpecdecError, first_line
from specdec.heads.mtp_layouts import split_experts
from specdec.publish.gguf_file import BLOCK_NAMES, add_weights, writing_gguf
from specdec.publish.source import ExportSource

PROJECTIONS = ("gate", "up", "down")
NAMES = {
    **{"fc": "nextn.eh_proj", "norm": "nextn.shared_head_norm"},
    **{"pre_fc_norm_embedding": "nextn.enorm", "pre_fc_norm_hidden": "nextn.hnorm"},
    **BLOCK_NAMES,
    **{"post_attention_layernorm": "post_attention_norm", "mlp.gate": "ffn_gate_inp"},
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in PROJECTIONS},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
COPIED = ("token_embd.weight", "output_norm.weight", "output.weight")
OWN_FIELDS = ("GGUF.", "split.", "general.architecture", "general.file_type", "general.quantization_version")


def write_mtp(found: ExportSource, target_gguf: str | None, path: Path, quantization: str) -> None:
    target, layers = _open_target(found, target_gguf), found.info.layers
    family = target.fields["general.architecture"].contents()
    counts = {f"{family}.block_count": layers + 1, f"{family}.nextn_predict_layers": 1}
    with writing_gguf(path, family, quantization) as writer:
        for name, field in target.fields.items():
            if name not in counts and not name.startswith(OWN_FIELDS):
                value = field.contents()
                if name.endswith(".recurrent_layers"):  # The module attends.
                    value = [*value[:layers], False]
                writer.add_key_value(name, value, field.types[0], field.types[-1] if field.types[1:] else None)
        for name, count in counts.items():
            writer.add_uint32(name, count)
        for tensor in target.tensors:
            if tensor.name in COPIED:
                writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
        renamed = _renamed(found.load()[0].to_files())
        add_weights(writer, {f"blk.{layers}.{name}.weight": tensor for name, tensor in renamed.items()}, quantization)


def _open_target(found: ExportSource, name: str | None) -> gguf.GGUFReader:
    remedy = f"Give --target-gguf, a GGUF file of {found.info.name} in one part"
    if name is None:
        raise SpecdecError(f"An MTP file repeats its target's settings, tokenizer and output layer. {remedy}.")
    try:
        target = gguf.GGUFReader(Path(name).expanduser())
    except (OSError, ValueError, IndexError) as error:
        raise SpecdecError(f"{name} cannot be read: {first_line(error)}. {remedy}.") from error
    widths = [int(tensor.shape[0]) for tensor in target.tensors if tensor.name in COPIED[:2]]
    if widths != [found.info.width] * 2 or not target.fields["general.architecture"].contents().startswith("qwen"):
        raise SpecdecError(f"{name} is of another model, or lacks some of its tensors. {remedy}.")
    return target


def _renamed(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    modules = {
        name.removeprefix("mtp.").removeprefix("layers.0.").removesuffix(".weight"): tensor.float()
        for name, tensor in split_experts(tensors).items()
    }
    # Qwen's norms scale by one plus their weight, and llama.cpp's by the weight.
    weights = {NAMES[name]: each + ("norm" in name) for name, each in modules.items() if ".experts." not in name}
    if "ffn_gate_inp" in weights:
        weights["ffn_gate_inp_shexp"] = weights["ffn_gate_inp_shexp"].flatten()
        for part in PROJECTIONS:
            experts = (modules[f"mlp.experts.{number}.{part}_proj"] for number in range(len(weights["ffn_gate_inp"])))
            weights[f"ffn_{part}_exps"] = torch.stack(list(experts))
    return weights
