"""EAGLE-3 in llama.cpp's `eagle3` architecture, and the block heads in its `dflash`."""

import re
from pathlib import Path

import gguf
import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.heads.base import Head
from specdec.heads.config import HeadConfig
from specdec.heads.dflash import DFlashConfig
from specdec.heads.dflash2 import OWN_KEYS, DFlash2Config
from specdec.heads.dspark import DSparkConfig
from specdec.heads.layers import Rotary
from specdec.publish.gguf_file import BLOCK_NAMES, add_weights, writing_gguf
from specdec.target.info import TargetInfo
from specdec.target.serving_files import load_chat_files

NAMES = {
    **{"embed_tokens": "token_embd", "fc": "fc", "norm": "output_norm", "lm_head": "output"},
    **dict.fromkeys(("input_norm", "hidden_norm"), "enc.output_norm"),
    **{f"markov_head.markov_w{number}": f"markov_w{number}" for number in (1, 2)},
    "confidence_head.proj": "conf_proj",
    "candidate_selector.hidden_projection": "selector_hidden",
    **{f"candidate_selector.{side}_codebook": f"selector_{side}" for side in ("predecessor", "successor")},
}
IN_BLOCKS = BLOCK_NAMES | {
    "hidden_norm": "attn_norm_2",
    **{"attention_conv.base_kernel": "attn_conv_base", "attention_conv.kernel_projection": "attn_conv_proj"},
    **{"mlp_conv.base_kernel": "ffn_conv_base", "mlp_conv.kernel_projection": "ffn_conv_proj"},
}
SAVED = re.compile(r"(?:layers\.(\d+)\.)?(.*?)(\.weight|\.bias)?")


def write_head(head: Head, info: TargetInfo, path: Path, quantization: str) -> None:
    config, weights = head.config, _renamed(head)
    with writing_gguf(path, "dflash" if isinstance(config, DFlashConfig) else "eagle3", quantization) as writer:
        _describe(writer, config)
        if isinstance(config, DFlashConfig):
            _as_dflash(writer, config, info, weights)
        else:
            _as_eagle3(writer, config, weights)
        if config.rope_parameters["rope_type"] != "default":
            # Any fixed scaling is a divisor for each frequency, so nothing rests on how llama.cpp reads its parameters.
            plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
            weights["rope_freqs.weight"] = plain / Rotary(config).frequencies
        add_weights(writer, weights, quantization)
        if config.draft_vocab_size < config.vocab_size:
            writer.add_tensor("d2t", head.target_ids().numpy())  # Tokens here, where every other engine has offsets.


def _renamed(head: Head) -> dict[str, Tensor]:
    weights = {}
    for name, tensor in head.to_files().items():
        if name not in ("d2t", "t2d") and (parts := SAVED.fullmatch(name)):
            layer, module, ending = parts.groups()
            new = NAMES[module] if layer is None else f"blk.{layer}.{IN_BLOCKS[module]}"
            weights[new if new.endswith("_base") else new + (ending or ".weight")] = tensor.float()
    return weights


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
    writer.add_array(f"{writer.arch}.target_layers", list(config.taps))
    writer.add_vocab_size(config.vocab_size)


def _as_eagle3(writer: gguf.GGUFWriter, config: HeadConfig, weights: dict[str, Tensor]) -> None:
    writer.add_uint32("eagle3.target_hidden_size", config.hidden_size)
    writer.add_bool("eagle3.norm_before_residual", config.norm_before_residual)
    writer.add_bool("eagle3.norm_before_fc", config.norm_before_fc)
    writer.add_tokenizer_model("none")  # It sees only token ids, so it needs none of their text.
    for name in ("blk.0.attn_q.weight", "blk.0.attn_k.weight"):
        # llama.cpp turns neighbouring pairs, where we turn elements half a head apart. YaRN's gain goes in here too.
        halves = weights[name].unflatten(0, (-1, 2, config.head_dim // 2))
        weights[name] = halves.transpose(1, 2).flatten(0, 2) * Rotary(config).scale


def _as_dflash(writer: gguf.GGUFWriter, config: DFlashConfig, info: TargetInfo, weights: dict[str, Tensor]) -> None:
    writer.add_uint32("dflash.block_size", config.block_size)
    _add_mask_token(writer, config, info)
    if "mrope_section" in info.rope:  # Such a target's positions have several axes. The head reads the first.
        writer.add_rope_dimension_sections([config.head_dim // 2, 0, 0, 0])
    for name in (name for name in weights if name.endswith(("attn_q_norm.weight", "attn_k_norm.weight"))):
        weights[name] = weights[name] * Rotary(config).scale  # YaRN's gain.
    if config.draft_vocab_size == config.vocab_size and not config.specdec.own_output:
        del weights["output.weight"]  # llama.cpp then takes the target's.
    if isinstance(config, DFlash2Config):
        for key in OWN_KEYS:
            writer.add_uint32(f"dflash.{key}", getattr(config, key))
    if isinstance(config, DSparkConfig):
        writer.add_bool("dflash.sample_from_anchor", config.sample_from_anchor)
        writer.add_bool("dflash.has_confidence_head", config.enable_confidence_head)
        if config.enable_confidence_head and not config.confidence_head_with_markov:
            weights["conf_proj.weight"] = F.pad(weights["conf_proj.weight"], (0, config.markov_rank))


def _add_mask_token(writer: gguf.GGUFWriter, config: DFlashConfig, info: TargetInfo) -> None:
    """llama.cpp keeps it with the tokenizer. It never tokenises with a head's, so the simplest kind will do."""
    named = {token: text for text, token in load_chat_files(info).tokenizer.get_vocab().items()}
    writer.add_tokenizer_model("llama")
    writer.add_token_list([named.get(token) or f"[PAD{token}]" for token in range(config.vocab_size)])
    writer.add_mask_token_id(config.mask_token_id or 0)
