"""A stock model's own layers, with attention handed to an `Attend` and taps read by hooks."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from specdec.ops.attention import Attend, Scoring
from specdec.target.info import RECURRENT_LAYERS, TargetInfo
from specdec.target.recurrent import MIXERS
from specdec.target.vision import ImageInputs

IMPLEMENTATION = "specdec"
Windows = tuple[int | None, ...]


@dataclass
class ForwardContext:
    """Travels down through the model's keyword arguments, so that there is no global state.

    It is no tuple, which the hooks of a spread model would copy.
    """

    attend: Attend
    windows: Windows
    inputs: dict[int, Tensor | None]
    chunked: bool = False
    query_scales: Tensor | None = None
    """[B, 1, T, 1], for the layers that have no RoPE."""


class ContextDropped(Exception):
    """The model does not pass keyword arguments down to its attention function."""


def decoder_of(model: PreTrainedModel) -> PreTrainedModel:
    """The stack of layers, without the output layer. Llama 4 names itself as its own decoder."""
    decoder = model.get_decoder()
    return decoder if decoder.get_output_embeddings() is None else decoder.model


class HFBody(nn.Module):
    def __init__(self, model: PreTrainedModel, info: TargetInfo) -> None:
        super().__init__()
        self.decoder = decoder_of(model)
        stacks = [c for c in self.decoder.children() if isinstance(c, nn.ModuleList) and len(c) == info.layers]
        if len(stacks) != 1:
            raise info.refusal("its decoder is not one stack of layers")
        for index, layer in enumerate(stacks[0]):
            recurrent = info.layer_types[index] in RECURRENT_LAYERS
            if recurrent:
                attribute, mixer = MIXERS[info.config.model_type]
                setattr(layer, attribute, mixer(getattr(layer, attribute), index))
            layer.register_forward_pre_hook(partial(_enter_layer, index, recurrent), with_kwargs=True)
        stacks[0][-1].register_forward_hook(partial(_leave_last_layer, info.layers), with_kwargs=True)
        use_our_attention(self.decoder)
        self._chunked, self._tunes_temperature = info.chunked, getattr(info.config, "attn_temperature_tuning", False)
        if self._tunes_temperature:
            # Llama 4 counts these positions from the start of the call, which in ours is not that of the sequence.
            for layer in stacks[0]:
                vars(layer.get_submodule("self_attn")).update(attn_temperature_tuning=False)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        taps: tuple[int, ...],
        windows: Windows,
        images: ImageInputs | None,
    ) -> tuple[list[Tensor | None], Tensor]:
        context = ForwardContext(attend, windows, dict.fromkeys(taps), self._chunked)
        if self._tunes_temperature:
            config = self.decoder.config
            scales = 1 + config.attn_scale * ((positions + 1) // config.floor_scale).float().log1p()
            context.query_scales = scales[:, None, :, None]
        inputs = {"input_ids": tokens} if images is None else self._with_images(tokens, images)
        output = self.decoder(**{"position_ids": positions} | inputs, use_cache=False, specdec_context=context)
        return [context.inputs[tap] for tap in taps], output.last_hidden_state

    def _with_images(self, tokens: Tensor, images: ImageInputs) -> dict[str, Any]:
        """The keywords that the family's multimodal model would give its decoder."""
        (rows, vectors, positions), config = images, self.decoder.config
        inputs: dict[str, Any] = {} if positions is None else {"position_ids": positions}
        inputs["inputs_embeds"] = self.decoder.get_input_embeddings()(tokens).index_copy(1, rows, vectors[:1])
        if getattr(config, "hidden_size_per_layer_input", 0):
            padded = tokens.index_fill(1, rows, config.pad_token_id)
            inputs["per_layer_inputs"] = self.decoder.get_per_layer_inputs(padded, None)
        if len(vectors) > 1:
            inputs["visual_pos_masks"] = torch.zeros_like(tokens, dtype=torch.bool).index_fill_(1, rows, True)
            inputs["deepstack_visual_embeds"] = list(vectors[1:])
        return inputs


def use_our_attention(decoder: PreTrainedModel) -> None:
    AttentionInterface.register(IMPLEMENTATION, _attention)
    decoder.config._attn_implementation = IMPLEMENTATION


def _enter_layer(
    index: int, recurrent: bool, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    context = kwargs.get("specdec_context")
    if context is not None and index in context.inputs:
        context.inputs[index] = args[0] if args else kwargs["hidden_states"]
    if context is not None and recurrent:
        # The mask is the one argument that every family passes on to its recurrent module.
        kwargs = {**kwargs, "attention_mask": context.attend}
    return args, kwargs


def _leave_last_layer(tap: int, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    context = kwargs.get("specdec_context")
    if context is not None and tap in context.inputs:
        context.inputs[tap] = output[0] if isinstance(output, tuple) else output


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    specdec_context: ForwardContext | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if specdec_context is None:
        raise ContextDropped
    if specdec_context.query_scales is not None and not module.use_rope:
        query = (query * specdec_context.query_scales.to(query.device)).to(query.dtype)
    window = specdec_context.windows[module.layer_idx]
    scoring = Scoring(scaling, window, softcap, s_aux, specdec_context.chunked and window is not None)
    return specdec_context.attend(module.layer_idx, query, key, value, scoring).contiguous(), None
