"""Frozen linear layers on a CPU: on our own kernel, or else packed once for the libraries inside torch."""

import logging
from collections.abc import Callable
from functools import cache, cached_property
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.errors import first_line
from specdec.ops.native.linear import NativeLinear
from specdec.support.hardware import has_native_bfloat16

log = logging.getLogger(__name__)

USUAL_ROWS = 16
"""oneDNN chooses a weight's layout for this many rows."""
EXACT_ROWS = 16
"""oneDNN builds and keeps a kernel for each number of rows, so more than this are padded to one of a few sizes."""


def _onednn_product(weight: Tensor, x: Tensor) -> Tensor:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, USUAL_ROWS)
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, None, "none", [], "")


def _fbgemm_product(weight: Tensor, x: Tensor) -> Tensor:
    return torch.ops.quantized.linear_dynamic_fp16.default.op(x, torch.ops.quantized.linear_prepack_fp16(weight, None))


PRIVATE_PRODUCTS = {"oneDNN": _onednn_product, "FBGEMM": _fbgemm_product}
"""Each calls its library just as `PackedLinear` does."""


@cache
def works(library: str) -> bool:
    """Try a library's private operators once. Any torch release may lack them, or change what they take or give."""
    weight, x = torch.arange(12.0).view(3, 4), torch.arange(8.0).view(2, 4)
    try:
        torch.testing.assert_close(PRIVATE_PRODUCTS[library](weight, x), F.linear(x, weight))
    except (AssertionError, AttributeError, RuntimeError, TypeError) as error:
        log.warning(
            "Torch %s has no working %s matrix products (%s), so decoding on this CPU is slower.",
            torch.__version__,
            library,
            first_line(error),
        )
        return False
    return True


def can_pack(weight: Tensor) -> bool:
    """Whether packed products exist for this weight. They are for x86 CPUs; others use torch's own."""
    if weight.device.type != "cpu" or torch.cpu.get_capabilities()["architecture"] != "x86_64":
        return False
    fits = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and has_native_bfloat16(weight.device))
    return fits and works("oneDNN")


def can_halve(weight: Tensor) -> bool:
    """Whether float16 holds a float32 weight to within its own rounding, as it does most published ones."""
    if weight.dtype != torch.float32 or not works("FBGEMM"):
        return False
    lost = weight.half().float().sub_(weight).norm()
    return bool(lost <= torch.finfo(weight.dtype).eps * weight.norm())


def in_few_shapes(product: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a product that treats each row of `x` apart, with zero rows added so that oneDNN meets few sizes."""
    rows = x.numel() // x.shape[-1]
    step = max(EXACT_ROWS, 1 << max(0, rows.bit_length() - 4))
    if rows <= EXACT_ROWS or rows % step == 0:
        return product(x)
    padded = F.pad(x.reshape(rows, -1), (0, 0, 0, -rows % step))
    return product(padded)[:rows].view(*x.shape[:-1], -1)


class PackedLinear(nn.Module):
    """Holds its weight in one blocked layout. That is FBGEMM's if it can be halved, which halves a step's reading."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.bias, self.halved = None if bias is None else bias.detach(), can_halve(weight)
        self.out_features, self.in_features = weight.shape
        if self.halved:
            self.packed = torch.ops.quantized.linear_prepack_fp16(weight.detach(), self.bias)
        else:
            self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), USUAL_ROWS)

    @cached_property
    def weight(self) -> Tensor:
        """A copy, made only for code that asks for it."""
        return torch.ops.quantized.linear_unpack_fp16(self.packed)[0] if self.halved else self.packed.to_dense()

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, halved={self.halved}"

    def forward(self, x: Tensor) -> Tensor:
        if self.halved:
            # `op` skips a search of the arguments for tracing stand-ins, which takes as long as a small product.
            return torch.ops.quantized.linear_dynamic_fp16.default.op(x, self.packed)
        return in_few_shapes(self._product, x)

    def _product(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(x, self.packed, self.bias, "none", [], "")


def packed(linear: nn.Linear, backend: str, keep_weight: bool = False) -> nn.Module:
    """The fastest form of the layer under this backend. With `keep_weight`, it shares its `weight` with `linear`."""
    if backend not in ("native", "cpu") or (backend == "cpu" and not can_pack(linear.weight)):
        return linear
    layer = (NativeLinear if backend == "native" else PackedLinear)(linear.weight, linear.bias)
    if keep_weight:
        if isinstance(layer, NativeLinear) and layer.stored.dtype == linear.weight.dtype:
            linear.weight.data = layer.stored
        layer.weight = linear.weight.detach()
    return layer


def pack_linears(module: nn.Module, backend: str) -> None:
    """Swap each linear layer below `module` for its `packed` form. One that has two parents is packed once."""
    done = WeakKeyDictionary[nn.Module, nn.Module]()  # Weak, so that each old weight is freed as soon as it can be.
    for parent in [each for each in module.modules() if type(each) is not nn.Linear]:
        for name in [name for name, child in parent.named_children() if type(child) is nn.Linear]:
            if (child := getattr(parent, name)) not in done:
                done[child] = packed(child, backend)
            setattr(parent, name, done[child])


def round_linears(module: nn.Module) -> None:
    """Give a drafter 8-bit weights, where our kernel runs it."""
    for layer in module.modules():
        if isinstance(layer, NativeLinear):
            layer.round_to_int8()
