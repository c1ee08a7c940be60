"""An EAGLE-3 head as a GGUF file, in llama.cpp's `eagle3` architecture."""

import logging
from pathlib import Path

import gguf
import torch
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.heads.base import Head
from specdec.heads.config import HeadConfig
from specdec.heads.layers import Rotary
from specdec.support.formats import replacing

log = logging.getLogger(__name__)

ARCHITECTURE = "eagle3"
QUANTIZATIONS = {"f16": gguf.LlamaFileType.MOSTLY_F16, "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0}
Q8_BLOCK, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType.Q8_0]
NAMES = {
    "embed_tokens": "token_embd",
    "input_norm": "enc.output_norm",
    "fc": "fc",
    "layers.0.input_layernorm": "blk.0.attn_norm",
    "layers.0.hidden_norm": "blk.0.attn_norm_2",
    "layers.0.self_attn.q_proj": "blk.0.attn_q",
    "layers.0.self_attn.k_proj": "blk.0.attn_k",
    "layers.0.self_attn.v_proj": "blk.0.attn_v",
    "layers.0.self_attn.o_proj": "blk.0.attn_output",
    "layers.0.post_attention_layernorm": "blk.0.ffn_norm",
    "layers.0.mlp.gate_proj": "blk.0.ffn_gate",
    "layers.0.mlp.up_proj": "blk.0.ffn_up",
    "layers.0.mlp.down_proj": "blk.0.ffn_down",
    "norm": "output_norm",
    "lm_head": "output",
}


def write_gguf(head: Head, path: Path, quantization: str) -> None:
    with replacing(path) as scratch:
        writer = gguf.GGUFWriter(scratch, ARCHITECTURE)
        writer.add_file_type(QUANTIZATIONS[quantization])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _describe(writer, head.config)
        for name, tensor in _weights(head).items():
            kind = _stored_type(name, tensor, quantization)
            if kind == gguf.GGMLQuantizationType.F16 and not tensor.half().isfinite().all():
                raise SpecdecError(f"{name} has values beyond the range of F16. Use --quantization q8_0.")
            writer.add_tensor(f"{name}.weight", gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
        if head.config.draft_vocab_size < head.config.vocab_size:
            writer.add_tensor("d2t", head.target_ids().numpy())  # Tokens here, where every other engine has offsets.
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def _describe(writer: gguf.GGUFWriter, config: HeadConfig) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_array(f"{ARCHITECTURE}.target_layers", list(config.taps))
    writer.add_uint32(f"{ARCHITECTURE}.target_hidden_size", config.hidden_size)
    writer.add_bool(f"{ARCHITECTURE}.norm_before_residual", config.norm_before_residual)
    writer.add_bool(f"{ARCHITECTURE}.norm_before_fc", config.norm_before_fc)
    # A head sees only token ids, so it needs the size of the target's vocabulary and none of its text.
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)


def _weights(head: Head) -> dict[str, Tensor]:
    config, saved = head.config, head.to_files()
    weights = {name: saved[f"{ours}.weight"].float() for ours, name in NAMES.items() if f"{ours}.weight" in saved}
    rotary = Rotary(config)
    for name in ("blk.0.attn_q", "blk.0.attn_k"):
        # llama.cpp turns neighbouring pairs, where we turn elements half a head apart. YaRN's gain goes in here too.
        halves = weights[name].unflatten(0, (-1, 2, config.head_dim // 2))
        weights[name] = halves.transpose(1, 2).flatten(0, 2) * rotary.scale
    if config.rope_parameters["rope_type"] != "default":
        # Any fixed scaling is a divisor for each frequency, so nothing rests on how llama.cpp reads its parameters.
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        weights["rope_freqs"] = plain / rotary.frequencies
    return weights


def _stored_type(name: str, tensor: Tensor, quantization: str) -> gguf.GGMLQuantizationType:
    if tensor.ndim == 1:
        return gguf.GGMLQuantizationType.F32
    if quantization == "q8_0" and tensor.shape[-1] % Q8_BLOCK:
        log.warning("%s stays in F16: its rows of %d do not divide into Q8_0 blocks.", name, tensor.shape[-1])
        return gguf.GGMLQuantizationType.F16
    return gguf.GGMLQuantizationType[quantization.upper()]
