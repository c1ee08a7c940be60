"""Run the commonest model families as `FusedLayer`s, which take over the Hugging Face weights."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.ops.attention import Attend, Scoring
from specdec.ops.cpu_linear import pack_linears
from specdec.ops.fused_layer import FusedLayer, FusedNorm, GatedMLP, LayerNorms
from specdec.ops.fused_stack import LayerCall, run_layers
from specdec.ops.rope import Rotation, rotation, signed
from specdec.target.families import Family
from specdec.target.hf_body import Windows
from specdec.target.info import TargetInfo
from specdec.target.vision import ImageInputs

if TYPE_CHECKING:
    from transformers import PreTrainedModel

NO_ROPE = "none"
"""The key of a RoPE that rotates by nothing, for the layers that have none, as in SmolLM3."""


def can_fuse(info: TargetInfo) -> bool:
    """Return whether `FusedBody` supports the target's family and activation function."""
    layout = info.family.fused_layout
    if layout == "gemma":
        return info.config.hidden_activation == "gelu_pytorch_tanh"
    return layout == "llama" and info.config.hidden_act == "silu"


class FusedBody(nn.Module):
    """A target's embedding, decoder layers and final norm, run with our fused kernels.

    Building it removes the layers from `model`, which cannot be used afterwards.
    """

    def __init__(self, model: "PreTrainedModel", info: TargetInfo, backend: str) -> None:
        super().__init__()
        decoder = model.get_decoder()
        family = info.family
        is_gemma = family.fused_layout == "gemma"
        self.embedding = decoder.embed_tokens.weight.detach()
        self.embedding_scale = None
        if is_gemma:
            self.embedding_scale = decoder.embed_tokens.embed_scale.to(self.embedding).clone()

        # Gemma 3 has a RoPE for each layer type, whose attributes have that type as their prefix.
        hf_rope = decoder.rotary_emb
        has_one_rope = hasattr(hf_rope, "inv_freq")
        self.rope_prefixes = ["" if has_one_rope else f"{kind}_" for kind in info.layer_types]
        self.ropes: dict[str, tuple[Tensor, float]] = {}
        """The signed inverse frequencies and the attention scaling of each RoPE, by prefix."""
        for prefix in dict.fromkeys(self.rope_prefixes):
            frequencies = signed(getattr(hf_rope, f"{prefix}inv_freq"))
            self.ropes[prefix] = frequencies, float(getattr(hf_rope, f"{prefix}attention_scaling"))
        for index in range(info.layers):
            if not getattr(decoder.layers[index].self_attn, "use_rope", True):
                self.rope_prefixes[index] = NO_ROPE
                self.ropes[NO_ROPE] = torch.zeros_like(self.ropes[""][0]), 1.0
        self.hf_mrope = hf_rope if info.uses_mrope else None

        eps = info.config.rms_norm_eps
        fuse_norm = partial(_fuse_norm, eps=eps, backend=backend, offset=is_gemma)
        self.norm = fuse_norm(decoder, "norm")
        self.layers: Any = nn.ModuleList()
        for index in range(info.layers):
            # Popping frees each original layer at once, so its weights are not held twice for long.
            fused_layer = _fuse_layer(index, decoder.layers.pop(0), fuse_norm, family, backend)
            self.layers.append(fused_layer)
            pack_linears(fused_layer, backend, self.embedding.dtype)
            # The weights that were concatenated leave holes that are too small for the next layer.
            torch.cuda.empty_cache()

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        aux_layers: tuple[int, ...],
        windows: Windows,
        images: ImageInputs | None,
    ) -> tuple[list[Tensor], Tensor]:
        """Run `tokens` [B, T], and return the inputs of `aux_layers` and the normed final states.

        Each result is [B, T, H]. An index equal to the number of layers stands for the last
        layer's output, before the final norm.
        """
        hidden = F.embedding(tokens, self.embedding)
        if self.embedding_scale is not None:
            hidden = hidden * self.embedding_scale
        rotations = {
            prefix: rotation(positions, *rope, hidden.dtype) for prefix, rope in self.ropes.items()
        }
        if images is not None and images.positions is not None:
            rotations = {"": self._mrope_rotation(hidden, images.positions)}
        calls = [
            LayerCall(layer, rotations[self.rope_prefixes[layer.index]], windows[layer.index])
            for layer in self.layers
        ]

        deepstack_aux_states: dict[int, Tensor] = {}
        if images is not None:
            hidden = hidden.index_copy(1, images.token_indices, images.embeddings[:1])
            # Qwen3-VL's DeepStack adds further image embeddings after each of the first layers.
            for addition in images.embeddings[1:]:
                aux_states, hidden = run_layers([calls.pop(0)], hidden, attend, None, aux_layers)
                deepstack_aux_states |= aux_states
                hidden = hidden.index_add(1, images.token_indices, addition[None])

        num_layers = len(windows)
        if num_layers in aux_layers:
            aux_states, hidden = run_layers(calls, hidden, attend, None, aux_layers)
            aux_states = aux_states | {num_layers: hidden}
            final = self.norm(hidden)
        else:
            aux_states, final = run_layers(calls, hidden, attend, self.norm, aux_layers)
        aux_states |= deepstack_aux_states
        return [aux_states[layer] for layer in aux_layers], final

    def _mrope_rotation(self, hidden: Tensor, positions: Tensor) -> Rotation:
        """Return the cosines and signed sines for M-RoPE `positions` [3, 1, T].

        Families differ in which frequencies follow which axis, so transformers' module computes
        them. `hidden` gives only the dtype and the device.
        """
        assert self.hf_mrope is not None
        cos, sin = (part[:, :, None] for part in self.hf_mrope(hidden, positions))
        signed_frequencies, _ = self.ropes[""]
        return cos, sin * signed_frequencies.sign().to(sin)


def _fuse_norm(parent: nn.Module, name: str, eps: float, backend: str, offset: float) -> Any:
    """Return a `FusedNorm` for the RMS norm `parent.<name>`, or None if there is no such norm.

    `offset` is added to the norm's weight: 1 in Gemma, and 0 elsewhere.
    """
    if not hasattr(parent, name):
        return None
    return FusedNorm(getattr(parent, name).weight, eps, backend, offset)


def _fuse_layer(
    index: int,
    hf_layer: Any,
    fuse_norm: Callable[[nn.Module, str], Any],
    family: Family,
    backend: str,
) -> FusedLayer:
    """Convert the Hugging Face decoder layer number `index` to a `FusedLayer`."""
    attention = hf_layer.self_attn
    is_gemma = family.fused_layout == "gemma"
    mlp_norm_name = "pre_feedforward_layernorm" if is_gemma else "post_attention_layernorm"
    norms = LayerNorms(
        attention=fuse_norm(hf_layer, "input_layernorm"),
        mlp=fuse_norm(hf_layer, mlp_norm_name),
        query=fuse_norm(attention, "q_norm"),
        key=fuse_norm(attention, "k_norm"),
        attention_out=fuse_norm(hf_layer, "post_attention_layernorm") if is_gemma else None,
        mlp_out=fuse_norm(hf_layer, "post_feedforward_layernorm"),
    )
    is_moe = hasattr(hf_layer.mlp, "experts")
    mlp = _HFMoEBlock(hf_layer.mlp) if is_moe else GatedMLP(hf_layer.mlp, backend, gelu=is_gemma)
    softcap = attention.attn_logit_softcapping if family.softcaps_attention else None
    scoring = Scoring(attention.scaling, None, softcap, getattr(attention, "sinks", None))
    return FusedLayer(index, attention, mlp, norms, scoring)


class _HFMoEBlock(nn.Module):
    """Runs a Hugging Face router and its experts as an MLP that returns only hidden states."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block
        # transformers hooked the routers when the reference outputs were recorded.
        for module in block.modules():
            module._forward_hooks.clear()

    def forward(self, hidden: Tensor) -> Tensor:
        """Return the block's output, without the router scores that some families add."""
        output = self.block(hidden)
        return output[0] if isinstance(output, tuple) else output
