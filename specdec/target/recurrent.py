"""Linear-attention and convolution layers, split into their projections and a recurrence whose state we own.

Shapes: B rows, T tokens, C channels, K kernel size.
"""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.ops.attention import Attend
from specdec.ops.indexing import take

LONGEST_STEPWISE = 16
"""Up to this many tokens the delta rule runs token by token; longer runs use its chunked form."""


class Mixer(nn.Module):
    """Stands in for a stock recurrent module. Its mask argument brings the `Attend`."""

    def __init__(self, module: Any, layer: int) -> None:
        super().__init__()
        self.module, self.layer = module, layer

    def forward(self, hidden_states: Tensor, attention_mask: Attend, **_: Any) -> Tensor:
        return self.mix(hidden_states, attention_mask)

    def mix(self, x: Tensor, attend: Attend) -> Tensor:
        raise NotImplementedError


def _empty_history(conv: nn.Conv1d, x: Tensor) -> Tensor:
    return x.new_zeros(x.shape[0], conv.weight.shape[-1] - 1, x.shape[-1])


def _convolve(conv: nn.Conv1d, history: Tensor, x: Tensor, count: Tensor | None) -> tuple[Tensor, Tensor]:
    """The causal convolution of `x` [B, T, C] after `history` [B, K - 1, C], and the history after `count` of it."""
    joined, span = torch.cat([history, x], 1), history.shape[1]
    out = F.conv1d(joined.transpose(1, 2), conv.weight, conv.bias, groups=conv.groups).transpose(1, 2)
    if count is None:
        return out, joined[:, -span:]
    return out, take(joined, count[:, None] + torch.arange(span, device=x.device))


class ShortConvolution(Mixer):
    """LFM2's gated convolution."""

    def mix(self, x: Tensor, attend: Attend) -> Tensor:
        before, after, x = self.module.in_proj(x).chunk(3, -1)
        return self.module.out_proj(after * attend.recur(self.layer, self, [before * x]))

    def empty_state(self, inputs: list[Tensor]) -> list[Tensor]:
        return [_empty_history(self.module.conv, inputs[0])]

    def scan(self, state: list[Tensor], inputs: list[Tensor], count: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        out, history = _convolve(self.module.conv, state[0], inputs[0], count)
        return out, [history]


class GatedDeltaNet(Mixer):
    """The linear attention of Qwen3-Next, Qwen3.5 and Qwen3.6."""

    def __init__(self, module: Any, layer: int) -> None:
        super().__init__(module, layer)
        family = sys.modules[type(module).__module__]
        self.rules = family.torch_recurrent_gated_delta_rule, family.torch_chunk_gated_delta_rule

    def mix(self, x: Tensor, attend: Attend) -> Tensor:
        module = self.module
        if hasattr(module, "in_proj_qkvz"):
            *parts, gate, b, a = module.fix_query_key_value_ordering(module.in_proj_qkvz(x), module.in_proj_ba(x))
            qkv = torch.cat([part.flatten(2) for part in parts], -1)
        else:
            qkv, gate, b, a = module.in_proj_qkv(x), module.in_proj_z(x), module.in_proj_b(x), module.in_proj_a(x)
        log_decay = -module.A_log.float().exp() * F.softplus(a.float() + module.dt_bias)
        out = attend.recur(self.layer, self, [qkv, log_decay, b.sigmoid()])
        out = module.norm(out.reshape(-1, module.head_v_dim), gate.reshape(-1, module.head_v_dim))
        return module.out_proj(out.reshape(*x.shape[:2], -1))

    def empty_state(self, inputs: list[Tensor]) -> list[Tensor]:
        module, qkv = self.module, inputs[0]
        memory = qkv.new_zeros(
            qkv.shape[0], module.num_v_heads, module.head_k_dim, module.head_v_dim, dtype=torch.float32
        )
        return [_empty_history(module.conv1d, qkv), memory]

    def scan(self, state: list[Tensor], inputs: list[Tensor], count: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        module, (qkv, log_decay, strength) = self.module, inputs
        qkv, history = _convolve(module.conv1d, state[0], qkv, count)
        if count is not None:
            # A token that neither decays the memory nor writes to it leaves no trace.
            kept = (torch.arange(qkv.shape[1], device=qkv.device) < count[:, None])[..., None]
            log_decay, strength = log_decay * kept, strength * kept
        q, k, v = F.silu(qkv).split([module.key_dim, module.key_dim, module.value_dim], -1)
        group = module.num_v_heads // module.num_k_heads
        q, k = (x.unflatten(-1, (-1, module.head_k_dim)).repeat_interleave(group, 2) for x in (q, k))
        out, memory = self.rules[1 if qkv.shape[1] > LONGEST_STEPWISE else 0](
            q,
            k,
            v.unflatten(-1, (-1, module.head_v_dim)),
            g=log_decay,
            beta=strength,
            initial_state=state[1],
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        return out, [history, memory]


MIXERS: dict[str, tuple[str, type[Mixer]]] = {
    "lfm2": ("conv", ShortConvolution),
    "lfm2_moe": ("conv", ShortConvolution),
    "qwen3_next": ("linear_attn", GatedDeltaNet),
    "qwen3_5_text": ("linear_attn", GatedDeltaNet),
    "qwen3_5_moe_text": ("linear_attn", GatedDeltaNet),
}
"""For each hybrid family, the attribute of a layer that holds its recurrent module, and our stand-in for it."""
