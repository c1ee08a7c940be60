"""Run a transformers model on a prompt and on drafts, and record the states that a head reads.

Shapes: T positions, V the target's vocabulary size.
"""

import inspect
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationConfig, PreTrainedModel


class Target:
    """The model, its KV cache and its other inputs, during one `generate` call."""

    def __init__(
        self, model: PreTrainedModel, aux_layers: list[int], model_kwargs: dict[str, Any]
    ) -> None:
        self.model = model
        self.cache_key = "cache" if "cache" in model_kwargs else "past_key_values"
        """The cache's name among the model's inputs, which depends on the transformers release."""
        self.cache: Any = model_kwargs.get(self.cache_key)
        if not isinstance(self.cache, DynamicCache):
            raise ValueError(
                f"A draft head needs a DynamicCache, not a {type(self.cache).__name__}. "
                f"Leave out cache_implementation and {self.cache_key}."
            )
        self._aux_layers = aux_layers
        self._layers = _decoder_layers(model)
        self._model_kwargs = model_kwargs
        """The attention mask, the position ids and so on, for the tokens that the cache holds."""
        self._outputs: Any = None

    def prefill(self, input_ids: Tensor, config: GenerationConfig) -> tuple[Tensor, Tensor]:
        """Run the prompt as `generate` does, and return its last logits [1, V] and its states.

        There are no auxiliary hidden states for positions that the caller's cache already held.
        """
        with self._recording() as recorded:
            self._outputs = self.model._prefill(input_ids, config, self._model_kwargs)
        return self._outputs.logits[0, -1:], _concatenate(recorded)

    def verify(self, input_ids: Tensor, num_new: int) -> tuple[Tensor, Tensor]:
        """Run the last `num_new` of `input_ids`, and return their logits [T, V] and their states.

        `commit` must follow.
        """
        model_kwargs = self._extended_kwargs(num_new)
        if "logits_to_keep" in model_kwargs:
            model_kwargs["logits_to_keep"] = num_new
        inputs = self.model.prepare_inputs_for_generation(
            input_ids, next_sequence_length=num_new, **model_kwargs
        )
        with self._recording() as recorded:
            self._outputs = self.model(**inputs, return_dict=True)
        return self._outputs.logits[0], _concatenate(recorded)

    def commit(self, num_kept: int, num_rejected: int) -> None:
        """Keep the first positions that `verify` ran, and remove the others from the cache."""
        self.cache.crop(-num_rejected)  # Even with 0, this trims sliding-window layers.
        self._model_kwargs = self._extended_kwargs(num_kept)

    @contextmanager
    def allowing_rollback(self, draft_tokens: int) -> Iterator[None]:
        """Make sliding-window and recurrent layers keep enough to undo a draft, within the block.

        Entered after the prefill, it costs no memory for the prompt. Only then is it known
        whether the cache can roll back at all.
        """
        if not self.cache.is_croppable:
            raise ValueError(
                "This release of transformers cannot undo a draft in the recurrent layers "
                f"of {type(self.model).__name__}. Upgrade it, or leave out custom_generate."
            )
        activate = self.cache.activate_past_recording
        # The releases that cannot roll a recurrent state back take no such argument.
        takes_length = bool(inspect.signature(activate).parameters)
        activate(**({"recurrent_states_to_keep": draft_tokens + 1} if takes_length else {}))
        try:
            yield
        finally:
            for layer in self.cache.layers:
                if hasattr(layer, "record_past"):
                    layer.record_past = False

    def _extended_kwargs(self, num_new: int) -> dict[str, Any]:
        """Return a copy of the model's inputs that covers `num_new` more positions."""
        return self.model._update_model_kwargs_for_generation(
            self._outputs, dict(self._model_kwargs), num_new_tokens=num_new
        )

    @contextmanager
    def _recording(self) -> Iterator[list[list[Tensor]]]:
        """Yield a list for each auxiliary layer, which gets its input at each forward pass.

        The hooks exist only in the block, since a logits processor may run the model too.
        """
        recorded: list[list[Tensor]] = [[] for _ in self._aux_layers]
        thread = threading.get_ident()

        def record_input(states: list[Tensor], _: nn.Module, args: Any, kwargs: Any) -> None:
            """Record a layer's input, unless it belongs to another thread's call."""
            if threading.get_ident() == thread:
                states.append(args[0] if args else kwargs["hidden_states"])

        def record_output(states: list[Tensor], _: nn.Module, args: Any, output: Any) -> None:
            """Record a layer's output, unless it belongs to another thread's call."""
            if threading.get_ident() == thread:
                states.append(output[0] if isinstance(output, tuple) else output)

        with ExitStack() as hooks:
            for index, states in zip(self._aux_layers, recorded, strict=True):
                if index < len(self._layers):
                    register = self._layers[index].register_forward_pre_hook
                    hooks.enter_context(register(partial(record_input, states), with_kwargs=True))
                else:  # One past the last layer stands for its output, before the final norm.
                    hook = self._layers[-1].register_forward_hook(partial(record_output, states))
                    hooks.enter_context(hook)
            yield recorded


def _decoder_layers(model: PreTrainedModel) -> nn.ModuleList:
    """Return the list of the model's decoder layers, whatever its family calls it."""
    num_layers = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == num_layers:
            return module
    raise ValueError(
        f"A draft head reads the inputs of decoder layers, and {type(model).__name__} has no list "
        f"of {num_layers} of them. Leave out custom_generate."
    )


def _concatenate(recorded: list[list[Tensor]]) -> Tensor:
    """Join each layer's recorded chunks, and then the layers, into [T, layers * hidden size]."""
    device = recorded[0][0].device
    return torch.cat([torch.cat(chunks, 1)[0].to(device) for chunks in recorded], -1)
