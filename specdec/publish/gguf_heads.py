"""Convert EAGLE-3 heads to llama.cpp's `eagle3` architecture, and block heads to its `dflash`."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.heads.base import Head
from specdec.heads.config import HeadConfig
from specdec.heads.dflash import DFlashConfig
from specdec.heads.dflash2 import DFLASH2_KEYS, DFlash2Config
from specdec.heads.dspark import DSparkConfig
from specdec.heads.layers import Rotary
from specdec.publish.gguf_file import LAYER_MODULE_NAMES, add_weights, import_gguf, writing_gguf
from specdec.publish.gguf_mtp import write_mtp
from specdec.publish.source import ExportSource
from specdec.serving_engines.llama_cpp import needs_conversion
from specdec.target.info import TargetInfo
from specdec.target.serving_files import load_chat_files

if TYPE_CHECKING:
    from gguf import GGUFWriter

TOP_LEVEL_NAMES = {
    "embed_tokens": "token_embd",
    "fc": "fc",
    "norm": "output_norm",
    "lm_head": "output",
    "input_norm": "enc.output_norm",
    "hidden_norm": "enc.output_norm",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    "confidence_head.proj": "conf_proj",
    "candidate_selector.hidden_projection": "selector_hidden",
    "candidate_selector.predecessor_codebook": "selector_predecessor",
    "candidate_selector.successor_codebook": "selector_successor",
}
"""llama.cpp's names for the modules outside a head's decoder layers."""
IN_LAYER_NAMES = LAYER_MODULE_NAMES | {
    "hidden_norm": "attn_norm_2",
    "attention_conv.base_kernel": "attn_conv_base",
    "attention_conv.kernel_projection": "attn_conv_proj",
    "mlp_conv.base_kernel": "ffn_conv_base",
    "mlp_conv.kernel_projection": "ffn_conv_proj",
}
"""llama.cpp's names for the modules inside them."""
TENSOR_NAME = re.compile(r"(?:layers\.(\d+)\.)?(.*?)(\.weight|\.bias)?")
"""Splits a saved tensor's name into its layer index, its module and its suffix."""
HeadConverter = Callable[[ExportSource], Head]
"""Gives the equivalent of an EAGLE-3 head without the 3.1 norms, or raises a `SpecdecError`."""


def write_gguf(
    source: ExportSource,
    path: Path,
    quantization: str,
    target_gguf: str | None,
    convert: HeadConverter,
) -> None:
    """Write a head's GGUF file, of the result of `convert` if llama.cpp lacks the head's norms.

    Only a native MTP head needs the target's GGUF file, `target_gguf`.
    """
    import_gguf()  # A missing extra should show before a conversion's long work.
    if source.config.specdec.native:
        write_mtp(source, target_gguf, path, quantization)
        return
    head = convert(source) if needs_conversion(source.config) else source.load()[0]
    write_head(head, source.info, path, quantization)


def write_head(head: Head, info: TargetInfo, path: Path, quantization: str) -> None:
    """Write an EAGLE-3, DFlash, DFlash 2 or DSpark head to `path` as a GGUF file for llama.cpp."""
    config = head.config
    weights = _gguf_weights(head)
    architecture = "dflash" if isinstance(config, DFlashConfig) else "eagle3"
    with writing_gguf(path, architecture, quantization) as writer:
        _add_hyperparameters(writer, config)
        if isinstance(config, DFlashConfig):
            _convert_block_head(writer, config, info, weights)
        else:
            _convert_eagle3(writer, config, weights)
        if config.rope_parameters["rope_type"] != "default":
            weights["rope_freqs.weight"] = _rope_divisors(config)
        add_weights(writer, weights, quantization)
        if config.draft_vocab_size < config.vocab_size:
            # llama.cpp's map holds target token ids, where every other engine's holds offsets.
            writer.add_tensor("d2t", head.target_ids().numpy())


def _gguf_weights(head: Head) -> dict[str, Tensor]:
    """Return the head's weights in float32 under llama.cpp's names, without the vocabulary maps."""
    weights = {}
    for name, tensor in head.to_files().items():
        match = TENSOR_NAME.fullmatch(name)
        if name in ("d2t", "t2d") or not match:
            continue
        layer, module, suffix = match.groups()
        if layer is None:
            gguf_name = TOP_LEVEL_NAMES[module]
        else:
            gguf_name = f"blk.{layer}.{IN_LAYER_NAMES[module]}"
        if not gguf_name.endswith("_base"):
            gguf_name += suffix or ".weight"
        weights[gguf_name] = tensor.float()
    return weights


def _rope_divisors(config: HeadConfig) -> Tensor:
    """Return the factor by which the head's RoPE scaling divides each unscaled frequency.

    Any fixed scaling can be stated so, whichever way llama.cpp would read its parameters.
    """
    exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
    unscaled = config.rope_parameters["rope_theta"] ** -exponents
    return unscaled / Rotary(config).frequencies


def _add_hyperparameters(writer: "GGUFWriter", config: HeadConfig) -> None:
    """Add the metadata that every head has: its sizes, RoPE base, norm epsilon and layer ids."""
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


def _convert_eagle3(writer: "GGUFWriter", config: HeadConfig, weights: dict[str, Tensor]) -> None:
    """Add EAGLE-3's metadata, and permute the Q and K `weights` in place for llama.cpp's RoPE."""
    writer.add_uint32("eagle3.target_hidden_size", config.aux_hidden_size)
    writer.add_bool("eagle3.norm_before_residual", config.norm_before_residual)
    writer.add_bool("eagle3.norm_before_fc", config.norm_before_fc)
    writer.add_tokenizer_model("none")  # The head sees only token ids, so it needs no vocabulary.
    for name in ("blk.0.attn_q.weight", "blk.0.attn_k.weight"):
        # llama.cpp rotates adjacent pairs, where specdec rotates elements half a head apart.
        halves = weights[name].unflatten(0, (-1, 2, config.head_dim // 2))
        interleaved = halves.transpose(1, 2).flatten(0, 2)
        weights[name] = interleaved * Rotary(config).scale  # YaRN's attention factor.


def _convert_block_head(
    writer: "GGUFWriter", config: DFlashConfig, info: TargetInfo, weights: dict[str, Tensor]
) -> None:
    """Add a DFlash, DFlash 2 or DSpark head's metadata, and adjust its `weights` in place."""
    writer.add_uint32("dflash.block_size", config.block_size)
    _add_mask_token(writer, config, info)
    if "mrope_section" in info.rope:
        # M-RoPE positions have several axes, of which the head reads the first.
        writer.add_rope_dimension_sections([config.head_dim // 2, 0, 0, 0])
    for name in weights:
        if name.endswith(("attn_q_norm.weight", "attn_k_norm.weight")):
            weights[name] = weights[name] * Rotary(config).scale  # YaRN's attention factor.
    if config.draft_vocab_size == config.vocab_size and not config.specdec.own_output:
        del weights["output.weight"]  # llama.cpp then uses the target's LM head.
    if isinstance(config, DFlash2Config):
        for key in DFLASH2_KEYS:
            writer.add_uint32(f"dflash.{key}", getattr(config, key))
    if isinstance(config, DSparkConfig):
        writer.add_bool("dflash.sample_from_anchor", config.sample_from_anchor)
        writer.add_bool("dflash.has_confidence_head", config.enable_confidence_head)
        if config.enable_confidence_head and not config.confidence_head_with_markov:
            padding = (0, config.markov_rank)
            weights["conf_proj.weight"] = F.pad(weights["conf_proj.weight"], padding)


def _add_mask_token(writer: "GGUFWriter", config: DFlashConfig, info: TargetInfo) -> None:
    """Add a block head's mask token id, with the tokenizer metadata that llama.cpp keeps it in.

    llama.cpp never tokenises with a head's tokenizer, so a bare list of tokens is enough.
    """
    vocab = load_chat_files(info).tokenizer.get_vocab()
    text_by_id = {token_id: text for text, token_id in vocab.items()}
    tokens = [text_by_id.get(index) or f"[PAD{index}]" for index in range(config.vocab_size)]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_mask_token_id(config.mask_token_id or 0)
