"""The target as the decoder and the trainer see it: tokens in; features, final states and logits out."""

import copy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from specdec.attention import PLAIN, Attend, Scoring
from specdec.cache import KVCache, LayerShape, new_cache
from specdec.kernels import pack_linears
from specdec.target.fused import FusedBody, can_fuse
from specdec.target.info import TargetInfo
from specdec.target.stock import CallDropped, StockBody


class States(NamedTuple):
    features: Tensor
    """[..., taps * H]: the residual stream entering each tapped layer, side by side."""
    final: Tensor
    """[..., H]: the last layer's output, after the final norm."""


class OutputLayer(nn.Module):
    """Final states to logits, with whatever the family does after its linear layer."""

    def __init__(self, linear: nn.Linear, info: TargetInfo) -> None:
        super().__init__()
        self.linear = linear
        self.scale = (getattr(info.config, "logit_scale", None) or 1) / (getattr(info.config, "logits_scaling", 0) or 1)
        self.softcap = getattr(info.config, "final_logit_softcapping", None)

    def forward(self, final: Tensor) -> Tensor:
        logits = self.linear(final)
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    def restricted(self, ids: Tensor) -> "OutputLayer":
        """The same layer over the tokens `ids` alone."""
        linear = nn.Linear(self.linear.weight.shape[1], len(ids), bias=False, device="meta")
        linear.weight = nn.Parameter(self.linear.weight[ids], requires_grad=False)
        if self.linear.bias is not None:
            linear.bias = nn.Parameter(self.linear.bias[ids], requires_grad=False)
        layer = copy.deepcopy(self, {id(self.linear): linear})
        pack_linears(layer)
        return layer


class Target(nn.Module):
    """Takes over `model`. Tuned, it fuses and packs weights; otherwise it runs the stock modules as they are."""

    def __init__(self, model: PreTrainedModel, info: TargetInfo, tuned: bool = True) -> None:
        super().__init__()
        if not model._supports_attention_backend:
            raise info.refusal("its attention cannot be replaced")
        self.stock = model.eval().requires_grad_(False)
        self.info = info
        self.tuned = tuned and model.device.type != "mps"
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.context, self.windows = info.context, info.windows
        stops = model.generation_config.eos_token_id
        self.stop_tokens: tuple[int, ...] = () if stops is None else (stops,) if isinstance(stops, int) else (*stops,)
        self.embedding: Tensor = model.get_input_embeddings().weight.detach()
        self.output = OutputLayer(model.get_output_embeddings(), info)
        self.body = FusedBody(model, info) if self.tuned and can_fuse(model, info) else StockBody(model, info)
        if self.tuned:
            pack_linears(self.body)
            pack_linears(self.output)
        self._shapes = self._probe_shapes()

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend, taps: tuple[int, ...] = ()) -> States:
        """Read `tokens` [B, T] at `positions` [B, T]."""
        # A draft may reach past the context. Those tokens are never emitted, but must not index past a table.
        tapped, final = self.body(tokens, positions.clamp(max=self.context - 1), attend, taps, self.windows)
        return States(torch.cat(tapped, -1) if taps else final[..., :0], final)

    def logits(self, final: Tensor) -> Tensor:
        return self.output(final)

    def embed(self, tokens: Tensor) -> Tensor:
        """Rows of the embedding table without a family's scale, which is how engines feed a head."""
        return F.embedding(tokens, self.embedding)

    def new_cache(self, rows: int, capacity: int) -> KVCache:
        return new_cache(self._shapes, rows, capacity, self.dtype, self.device)

    @property
    def host_read(self) -> str | None:
        """What in this target reads the device from the host, and so rules out CUDA graphs; None if nothing."""
        if isinstance(self.body, StockBody) and self.info.rope_varies:
            return "its RoPE branches on the sequence length"
        if any(name.endswith(".experts") for name, _ in self.body.named_modules()):
            hopper = self.device.type == "cuda" and torch.cuda.get_device_capability(self.device)[0] in (9, 10)
            if not hopper or self.dtype != torch.bfloat16:
                return "its experts need bfloat16 on a Hopper or Blackwell data-centre GPU to route on the device"
        return None

    @torch.no_grad()
    def _probe_shapes(self) -> list[LayerShape]:
        """Cache shapes as the layers really produce them, which also shows that every layer attends through us."""
        calls = []

        def record(layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN) -> Tensor:
            calls.append((layer, LayerShape(k.shape[1], k.shape[3], v.shape[3])))
            return v.new_zeros(1, 1, q.shape[1], v.shape[3])

        zero = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        try:
            self(zero, zero, record)
        except CallDropped as error:
            raise self.info.refusal("it does not pass our cache down to its attention") from error
        if [layer for layer, _ in calls] != list(range(self.info.layers)):
            raise self.info.refusal("not every layer has exactly one ordinary attention")
        return [shape for _, shape in calls]
