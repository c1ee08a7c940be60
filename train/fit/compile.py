"""Replace a head's modules with equivalents that train faster, or in less memory."""

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from specdec.heads.layers import SwiGLU, swiglu
from specdec.ops.cpu_linear import in_few_shapes
from specdec.support.compiling import compile_fullgraph, mark_dynamic


class CompiledSwiGLU(nn.Module):
    """SwiGLU under torch.compile, compiled once for any number of rows.

    The matrix products around it are left to autocast, which keeps one half-precision copy of a
    weight for all depths. A compiled product would keep a copy for each depth.
    """

    def __init__(self) -> None:
        super().__init__()
        self._swiglu = compile_fullgraph(swiglu)

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        """Return `silu(gate) * up`."""
        return self._swiglu(mark_dynamic(gate, -2), mark_dynamic(up, -2))


class CheckpointedMLP(nn.Module):
    """An MLP under activation checkpointing. It has the same children, so names are unchanged."""

    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        for name, child in mlp.named_children():
            self.add_module(name, child)
        self._call_mlp = mlp.__call__

    def forward(self, x: Tensor) -> Tensor:
        """Run the MLP on `x`, and recompute its activations in the backward pass."""
        return checkpoint(self._call_mlp, x, use_reentrant=False)


class PaddedLinear(nn.Linear):
    """A linear layer that pads its input to one of a few row counts, for bfloat16 on a CPU.

    Every micro-batch has another size, and building a kernel for each takes a third of a step.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear.in_features, linear.out_features, bias=False, device="meta")
        self.weight = linear.weight
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer to `x`, with padding rows that are dropped from the result."""
        return in_few_shapes(super().forward, x)


def apply_padding(head: nn.Module) -> None:
    """Replace each `nn.Linear` of `head`, in place, with a `PaddedLinear` of the same weights."""
    for name, module in list(head.named_modules()):
        if type(module) is nn.Linear:
            head.set_submodule(name, PaddedLinear(module))


def apply_compile(head: nn.Module) -> None:
    """Replace each SwiGLU activation of `head`, in place, with a compiled one."""
    for name, module in list(head.named_modules()):
        if isinstance(module, SwiGLU):
            head.set_submodule(name, CompiledSwiGLU())


def apply_activation_checkpointing(head: nn.Module) -> None:
    """Put each MLP of `head` under activation checkpointing, in place."""
    for name, module in list(head.named_modules()):
        # A parameter held by the MLP itself would be lost in the wrapper. No known MLP has one.
        if name.endswith(".mlp") and not list(module.parameters(recurse=False)):
            head.set_submodule(name, CheckpointedMLP(module))
