"""Linear-attention and convolution layers of hybrid models, with their state in our cache.

Each layer is split into its projections and a recurrence, which the `Attend` runs.
Shapes: B sequences, T tokens, H hidden size, C channels, K kernel size.
"""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.ops.attention import Attend
from specdec.ops.indexing import take

MAX_STEPWISE_TOKENS = 16
"""Up to this many tokens the delta rule runs token by token. Longer runs use its chunked form."""


class Mixer(nn.Module):
    """Wraps and replaces a Hugging Face recurrent module, so that an `Attend` owns its state."""

    def __init__(self, module: Any, layer: int) -> None:
        super().__init__()
        self.module = module
        self.layer = layer

    def forward(self, hidden_states: Tensor, attention_mask: Attend, **_: Any) -> Tensor:
        """Call `mix` with the `Attend`, which `HFBody` passes in place of the attention mask."""
        return self.mix(hidden_states, attention_mask)

    def mix(self, hidden: Tensor, attend: Attend) -> Tensor:
        """Return the module's output [B, T, H], running its recurrence through `attend.recur`."""
        raise NotImplementedError


def _empty_history(conv: nn.Conv1d, x: Tensor) -> Tensor:
    """Return the zeros [B, K - 1, C] that precede the inputs `x` [B, T, C] of a new sequence."""
    return x.new_zeros(x.shape[0], conv.weight.shape[-1] - 1, x.shape[-1])


def _convolve(
    conv: nn.Conv1d, history: Tensor, x: Tensor, count: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Apply a causal convolution to `x` [B, T, C], which follows `history` [B, K - 1, C].

    Return the output [B, T, C], and the history after each sequence's first `count` [B] tokens, or
    after all of them if `count` is None.
    """
    history_length = history.shape[1]
    joined = torch.cat([history, x], 1)
    output = F.conv1d(joined.transpose(1, 2), conv.weight, conv.bias, groups=conv.groups)
    output = output.transpose(1, 2)
    if count is None:
        return output, joined[:, -history_length:]
    return output, take(joined, count[:, None] + torch.arange(history_length, device=x.device))


class ShortConvolution(Mixer):
    """LFM2's gated short convolution. Its state is the convolution's last inputs."""

    def mix(self, hidden: Tensor, attend: Attend) -> Tensor:
        """Project `hidden`, convolve it between its two gates, and project it back."""
        input_gate, output_gate, x = self.module.in_proj(hidden).chunk(3, -1)
        convolved = attend.recur(self.layer, self, [input_gate * x])
        return self.module.out_proj(output_gate * convolved)

    def empty_state(self, inputs: list[Tensor]) -> list[Tensor]:
        """Return the state of new sequences: a convolution history of zeros."""
        return [_empty_history(self.module.conv, inputs[0])]

    def scan(
        self, state: list[Tensor], inputs: list[Tensor], count: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Convolve `inputs` from `state`, and return the output and the new state.

        The new state follows each sequence's first `count` [B] tokens, or all with None.
        """
        output, history = _convolve(self.module.conv, state[0], inputs[0], count)
        return output, [history]


class GatedDeltaNet(Mixer):
    """The linear attention of Qwen3-Next, Qwen3.5 and Qwen3.6.

    Its state is the last inputs of a short convolution, and the delta rule's memory matrix.
    """

    def __init__(self, module: Any, layer: int) -> None:
        super().__init__(module, layer)
        modeling = sys.modules[type(module).__module__]
        self._stepwise_rule = modeling.torch_recurrent_gated_delta_rule
        self._chunked_rule = modeling.torch_chunk_gated_delta_rule

    def mix(self, hidden: Tensor, attend: Attend) -> Tensor:
        """Project `hidden`, run the gated delta rule on it, then norm, gate and project it back."""
        module = self.module
        # As in transformers, `b` sets the write strength beta, and `a` the decay.
        if hasattr(module, "in_proj_qkvz"):
            *qkv_parts, gate, b, a = module.fix_query_key_value_ordering(
                module.in_proj_qkvz(hidden), module.in_proj_ba(hidden)
            )
            qkv = torch.cat([part.flatten(2) for part in qkv_parts], -1)
        else:
            qkv = module.in_proj_qkv(hidden)
            gate = module.in_proj_z(hidden)
            b = module.in_proj_b(hidden)
            a = module.in_proj_a(hidden)
        log_decay = -module.A_log.float().exp() * F.softplus(a.float() + module.dt_bias)
        output = attend.recur(self.layer, self, [qkv, log_decay, b.sigmoid()])
        head_dim = module.head_v_dim
        output = module.norm(output.reshape(-1, head_dim), gate.reshape(-1, head_dim))
        return module.out_proj(output.reshape(*hidden.shape[:2], -1))

    def empty_state(self, inputs: list[Tensor]) -> list[Tensor]:
        """Return the state of new sequences: zeros for the history and the float32 memory."""
        module = self.module
        qkv = inputs[0]
        memory_shape = (qkv.shape[0], module.num_v_heads, module.head_k_dim, module.head_v_dim)
        memory = qkv.new_zeros(memory_shape, dtype=torch.float32)
        return [_empty_history(module.conv1d, qkv), memory]

    def scan(
        self, state: list[Tensor], inputs: list[Tensor], count: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Run the convolution and the delta rule from `state`, and return the output and new state.

        `inputs` holds the concatenated QKV, the log decay and beta. The new state follows each
        sequence's first `count` [B] tokens, or all with None.
        """
        module = self.module
        qkv, log_decay, beta = inputs
        qkv, history = _convolve(module.conv1d, state[0], qkv, count)
        num_tokens = qkv.shape[1]
        if count is not None:
            # A token that neither decays the memory nor writes to it leaves no trace.
            is_kept = (torch.arange(num_tokens, device=qkv.device) < count[:, None])[..., None]
            log_decay = log_decay * is_kept
            beta = beta * is_kept
        q, k, v = F.silu(qkv).split([module.key_dim, module.key_dim, module.value_dim], -1)
        group_size = module.num_v_heads // module.num_k_heads
        q = q.unflatten(-1, (-1, module.head_k_dim)).repeat_interleave(group_size, 2)
        k = k.unflatten(-1, (-1, module.head_k_dim)).repeat_interleave(group_size, 2)
        v = v.unflatten(-1, (-1, module.head_v_dim))
        delta_rule = self._chunked_rule if num_tokens > MAX_STEPWISE_TOKENS else self._stepwise_rule
        output, memory = delta_rule(
            q,
            k,
            v,
            g=log_decay,
            beta=beta,
            initial_state=state[1],
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        return output, [history, memory]


MIXERS: dict[str, tuple[str, type[Mixer]]] = {
    "short_convolution": ("conv", ShortConvolution),
    "gated_delta_net": ("linear_attn", GatedDeltaNet),
}
"""For each `Family.recurrent_layer`, the layer attribute that holds the module, and our wrapper."""
