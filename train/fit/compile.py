"""Swap a head's modules for ones that compute the same in less time, or in less memory."""

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from specdec.heads.layers import SwiGLU, swiglu
from specdec.ops.cpu_linear import in_few_shapes
from specdec.support.compiling import compiled, varying


class CompiledSwiGLU(nn.Module):
    """Compiled once for any number of rows.

    The matrix products around it are left to autocast, which keeps one half-precision copy of a weight for all depths.
    A compiled product would keep a copy for each.
    """

    def __init__(self) -> None:
        super().__init__()
        self._function = compiled(swiglu)

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return self._function(varying(gate, -2), varying(up, -2))


class Checkpointed(nn.Module):
    """Runs an MLP again in the backward pass. It has the same children, so every parameter keeps its name."""

    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        for name, child in mlp.named_children():
            self.add_module(name, child)
        self._run = mlp.__call__

    def forward(self, x: Tensor) -> Tensor:
        return checkpoint(self._run, x, use_reentrant=False)


class PaddedLinear(nn.Linear):
    """For bfloat16 on a CPU. Every pack has other sizes, and building a kernel for each took a third of a step."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear.in_features, linear.out_features, bias=False, device="meta")
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return in_few_shapes(super().forward, x)


def apply_padding(head: nn.Module) -> None:
    for name, module in list(head.named_modules()):
        if type(module) is nn.Linear:
            head.set_submodule(name, PaddedLinear(module))


def apply_compile(head: nn.Module) -> None:
    for name, module in list(head.named_modules()):
        if isinstance(module, SwiGLU):
            head.set_submodule(name, CompiledSwiGLU())


def apply_activation_checkpointing(head: nn.Module) -> None:
    for name, module in list(head.named_modules()):
        # A parameter of the MLP itself would lose its place. No MLP that we know has one.
        if name.endswith(".mlp") and not list(module.parameters(recurse=False)):
            head.set_submodule(name, Checkpointed(module))
