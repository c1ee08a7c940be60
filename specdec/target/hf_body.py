"""A stock model's own layers, with attention handed to an `Attend` and taps read by hooks."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from specdec.ops.attention import Attend, Scoring
from specdec.target.info import RECURRENT_LAYERS, TargetInfo
from specdec.target.recurrent import MIXERS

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


class ContextDropped(Exception):
    """The model does not pass keyword arguments down to its attention function."""


class HFBody(nn.Module):
    def __init__(self, model: PreTrainedModel, info: TargetInfo) -> None:
        super().__init__()
        self.decoder = model.get_decoder()
        stacks = [c for c in self.decoder.children() if isinstance(c, nn.ModuleList) and len(c) == info.layers]
        if len(stacks) != 1:
            raise info.refusal("its decoder is not one stack of layers")
        for index, layer in enumerate(stacks[0]):
            recurrent = info.layer_types[index] in RECURRENT_LAYERS
            if recurrent:
                attribute, mixer = MIXERS[info.config.model_type]
                setattr(layer, attribute, mixer(getattr(layer, attribute), index))
            layer.register_forward_pre_hook(partial(_enter_layer, index, recurrent), with_kwargs=True)
        use_our_attention(self.decoder)

    def forward(
        self, tokens: Tensor, positions: Tensor, attend: Attend, taps: tuple[int, ...], windows: Windows
    ) -> tuple[list[Tensor | None], Tensor]:
        context = ForwardContext(attend, windows, dict.fromkeys(taps))
        output = self.decoder(input_ids=tokens, position_ids=positions, use_cache=False, specdec_context=context)
        return [context.inputs[tap] for tap in taps], output.last_hidden_state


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
    scoring = Scoring(scaling, specdec_context.windows[module.layer_idx], softcap, s_aux)
    return specdec_context.attend(module.layer_idx, query, key, value, scoring).contiguous(), None
