"""The target as the decoder and the trainer see it: tokens in; features, final states and logits out."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from specdec.ops.attention import PLAIN, Attend, Recurrence, Scoring
from specdec.ops.backends import choose_backend
from specdec.ops.cpu_linear import pack_linears, packed
from specdec.ops.kv_cache import KVCache, LayerShape, new_cache
from specdec.ops.packed_attention import PackedAttention
from specdec.target.device_map import AttendAt, is_spread
from specdec.target.experts import has_grouped_products, use_our_experts
from specdec.target.fused_body import FusedBody, can_fuse
from specdec.target.grammar import Grammars
from specdec.target.hf_body import ContextDropped, HFBody
from specdec.target.info import TargetInfo
from specdec.target.reference import Reference
from specdec.target.vision import ImageInputs, Images, Vision

FINAL = -1
"""As a tap: the final state, in place of a layer's input."""
STATES_DTYPE = torch.bfloat16
"""What hidden states are rounded to for training, wherever they come from."""


class States(NamedTuple):
    features: Tensor
    """[..., taps * H]: the residual stream entering each tapped layer, side by side."""
    final: Tensor
    """[..., H]: the last layer's output, after the final norm."""


class OutputLayer(nn.Module):
    """Final states to logits, with whatever the family does after its linear layer."""

    def __init__(self, linear: nn.Linear, info: TargetInfo, backend: str = "gather") -> None:
        super().__init__()
        self.linear: Any = packed(linear, backend, keep_weight=True)
        self._backend = backend
        self.scale = (getattr(info.config, "logit_scale", None) or 1) / (getattr(info.config, "logits_scaling", 0) or 1)
        self.softcap = getattr(info.config, "final_logit_softcapping", None)

    def forward(self, final: Tensor) -> Tensor:
        logits = self.linear(final)
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    def without_extras(self, final: Tensor) -> Tensor:
        """The product with the weight alone, which is all that a head shares."""
        logits = self.linear(final)
        return logits if self.linear.bias is None else logits - self.linear.bias

    def restricted(self, ids: Tensor) -> "OutputLayer":
        """The same layer over the ascending tokens `ids` alone."""
        if len(ids) == len(self.linear.weight):
            return self
        linear = nn.Linear(self.linear.weight.shape[1], len(ids), bias=False, device="meta")
        linear.weight = nn.Parameter(self.linear.weight[ids], requires_grad=False)
        if self.linear.bias is not None:
            linear.bias = nn.Parameter(self.linear.bias[ids], requires_grad=False)
        return copy.deepcopy(self, {id(self.linear): packed(linear, self._backend, keep_weight=True)})


class Target(nn.Module):
    """Takes over `model`. Tuned, it fuses and packs weights; otherwise it runs the stock modules as they are."""

    def __init__(
        self,
        model: PreTrainedModel,
        info: TargetInfo,
        tuned: bool = True,
        stop_tokens: tuple[int, ...] = (),
        reference: Reference | None = None,
        tokenizer: Any = None,
    ) -> None:
        super().__init__()
        self.stop_tokens, self.reference, self.tokenizer = stop_tokens, reference, tokenizer
        model.eval().requires_grad_(False)
        self.info = info
        self.tuned = tuned and model.device.type != "mps"
        self.device: torch.device = model.get_input_embeddings().weight.device
        self.dtype: torch.dtype = model.dtype
        self.backend = choose_backend(self.device, self.dtype, self.tuned)
        self.exact_drafters = self.dtype == torch.float32
        """Whether drafters must keep their weights. If not, they may be rounded to 8 bits."""
        self.spread, self.quantized = is_spread(model), has_quantized_layers(model)
        self.context, self.windows = info.context, info.windows
        if type(model.get_output_embeddings()) is not nn.Linear:
            raise info.refusal("its output layer is quantised or adapted, and heads need that layer's weights")
        backend = "gather" if self.quantized or self.spread else self.backend
        self.output = OutputLayer(model.get_output_embeddings(), info, backend)
        self.embedding: Tensor = model.get_input_embeddings().weight.detach()
        self._routes_on_device = backend == "triton" and use_our_experts(model)
        self.fused = self.tuned and not self.quantized and not self.spread and can_fuse(info)
        self.body = FusedBody(model, info, backend) if self.fused else HFBody(model, info)
        pack_linears(self.body, backend)
        self.vision = Vision(info, self.dtype, self.device) if info.sees_images else None
        self.shapes = self._probe_shapes()
        self.hybrid = not all(isinstance(shape, LayerShape) for shape in self.shapes.values())

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        taps: tuple[int, ...] = (),
        images: ImageInputs | None = None,
    ) -> States:
        """Read `tokens` [B, T] at `positions` [B, T]."""
        layers = tuple(tap for tap in taps if tap != FINAL)
        # A draft may reach past the context. Those tokens are never emitted, but must not index past a table.
        positions = positions.clamp(max=self.context - 1)
        if self.spread:
            tapped, final = self.body(tokens, positions, AttendAt(attend, self.device), layers, self.windows, images)
            tapped = [state.to(self.device) for state in tapped]
        else:
            tapped, final = self.body(tokens, positions, attend, layers, self.windows, images)
        return States(torch.cat([*tapped, final if FINAL in taps else final[..., :0]], -1), final)

    def prefill(
        self, tokens: Tensor, attend: PackedAttention, taps: tuple[int, ...], images: Sequence[Images]
    ) -> States:
        """Read packed `tokens` [1, T]. `images` has those of each sequence's prompt."""
        if not any(images):
            return self(tokens, attend.positions, attend, taps)
        assert self.vision is not None
        inputs = self.vision.inputs(attend.segments, images)
        return self(tokens, attend.positions, self.vision.attention(attend, images), taps, inputs)

    def logits(self, final: Tensor) -> Tensor:
        return self.output(final)

    def new_cache(self, rows: int, capacity: int) -> KVCache:
        cache = new_cache(self.shapes, rows, capacity, self.dtype, self.device, self.backend)
        return cache._replace(shift=torch.zeros_like(cache.length)) if self.info.has_position_axes else cache

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self.info.vocab_size, self.stop_tokens)

    @property
    def cache_bytes_per_token(self) -> int:
        """The size of one position's keys and values, over all layers."""
        shapes = [shape for shape in self.shapes.values() if isinstance(shape, LayerShape)]
        return self.dtype.itemsize * sum(heads * (key_dim + value_dim) for heads, key_dim, value_dim in shapes)

    @property
    def host_read(self) -> str | None:
        """What in this target reads the device from the host, and so rules out CUDA graphs; None if nothing."""
        if not self.fused and self.info.rope_varies:
            return "its RoPE branches on the sequence length"
        if self.spread:
            return "it is spread over several GPUs"
        if self.quantized:
            return "its layers run a quantisation library's kernels"
        return None if self._routes_on_device else experts_host_read(self.body, self.device, self.dtype)

    @torch.no_grad()
    def _probe_shapes(self) -> dict[int, LayerShape | list[Tensor]]:
        """Cache shapes as the layers really produce them, which also shows that every layer's state is ours."""
        probe, zero = _Probe(), torch.zeros(1, 1, dtype=torch.long, device=self.device)
        try:
            self(zero, zero, probe)
        except ContextDropped as error:
            raise self.info.refusal("it does not pass our cache down to its attention") from error
        if [layer for layer, _ in probe.calls] != list(range(self.info.layers)):
            raise self.info.refusal("not every layer has exactly one attention or recurrence that we know")
        return dict(probe.calls)


class _Probe:
    def __init__(self) -> None:
        self.calls: list[tuple[int, LayerShape | list[Tensor]]] = []

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN) -> Tensor:
        self.calls.append((layer, LayerShape(k.shape[1], k.shape[3], v.shape[3])))
        return v.new_zeros(1, 1, q.shape[1], v.shape[3])

    def recur(self, layer: int, recurrence: Recurrence, inputs: list[Tensor]) -> Tensor:
        state = recurrence.empty_state(inputs)
        self.calls.append((layer, state))
        return recurrence.scan(state, inputs, None)[0]


def has_quantized_layers(model: PreTrainedModel) -> bool:
    """False for a checkpoint that was expanded to plain weights on load."""
    return getattr(model, "hf_quantizer", None) is not None


def experts_host_read(module: nn.Module, device: torch.device, dtype: torch.dtype) -> str | None:
    """Grouped products stay on the device only where torch has a native kernel for them."""
    if not has_grouped_products(device, dtype) and any(name.endswith(".experts") for name, _ in module.named_modules()):
        return "its experts need bfloat16 on a Hopper or Blackwell data-centre GPU to route on the device"
    return None
