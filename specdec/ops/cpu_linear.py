"""CPU matrix products for frozen weights: packed once, with the kernel chosen for each shape."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.errors import first_line
from specdec.support.hardware import has_native_bfloat16

log = logging.getLogger(__name__)

MEASURED_ROWS = 16
"""Up to this many rows the fastest kernel differs between CPUs. Above it, packed weights win or tie."""
WIDENED_ROWS = 4
"""Above this many rows arithmetic limits a product, and bfloat16's is faster than float32's."""
WIDENED_GAIN = 1.1
"""How much faster a kernel must be to earn a further copy of the weights."""
MEASURED_BYTES = 2**27
"""A timing pass reads this much weight, if there is as much: more than the caches hold, as in a real step."""


def _onednn_product(weight: Tensor, x: Tensor) -> Tensor:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, MEASURED_ROWS)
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
    """Whether float16 holds a weight to within its own type's rounding, as it does most published ones."""
    if not works("FBGEMM"):
        return False
    if weight.dtype == torch.bfloat16:
        # Float16 has more digits and less range. What underflows is under 2**-17 of such a largest weight.
        return bool(2**-8 < weight.abs().max() < 2**15)
    lost = weight.half().float().sub_(weight).norm()
    return bool(lost <= torch.finfo(weight.dtype).eps * weight.norm())


class PackedLinear(nn.Module):
    """A frozen `nn.Linear` that also holds its weight in a blocked layout: oneDNN's, or FBGEMM's if it can be halved.

    FBGEMM widens float16 weights as it reads them and computes in float32, so a step reads half the bytes. On some
    CPUs it also beats oneDNN's bfloat16 for a row or two, and tuning then gives a bfloat16 layer both layouts.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = weight.detach()
        self.bias = None if bias is None else bias.detach()
        fits, self.halves = can_halve(self.weight), None
        self.halved = fits and weight.dtype == torch.float32
        self.widened_rows = WIDENED_ROWS if fits and not self.halved else 0
        """Up to this many rows, `_widened` is worth timing."""
        if self.halved:
            self.halve()
        else:
            self.packed = torch.ops.mkldnn._reorder_linear_weight(self.weight.contiguous(), MEASURED_ROWS)
        self.kernels: dict[int, Kernel] = {}

    def halve(self) -> None:
        if self.halves is None:
            bias = None if self.bias is None else self.bias.float()
            self.halves = torch.ops.quantized.linear_prepack_fp16(self.weight.float(), bias)

    def use(self, kernel: "Kernel", rows: int) -> None:
        self.kernels[_bucket(rows)] = kernel
        if kernel is _widened:
            self.halve()
        elif rows <= self.widened_rows:
            self.widened_rows = rows - 1
            if _widened not in self.kernels.values():
                self.halves = None

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.get(_bucket(x.numel() // x.shape[-1]), _packed)(self, x)


def _bucket(rows: int) -> int:
    return (rows - 1).bit_length()


def _from_halves(layer: PackedLinear, x: Tensor) -> Tensor:
    # `op` skips a search of the arguments for tracing stand-ins, which takes as long as a small product.
    return torch.ops.quantized.linear_dynamic_fp16.default.op(x, layer.halves)


def _packed(layer: PackedLinear, x: Tensor) -> Tensor:
    if layer.halved:
        return _from_halves(layer, x)
    return torch.ops.mkldnn._linear_pointwise.default(x, layer.packed, layer.bias, "none", [], "")


def _plain(layer: PackedLinear, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight, layer.bias)


def _swapped(layer: PackedLinear, x: Tensor) -> Tensor:
    """With the weight on the left, some BLAS builds take a much faster route for a few rows."""
    out = torch.mm(layer.weight, x.reshape(-1, x.shape[-1]).T).T.contiguous().view(*x.shape[:-1], -1)
    return out if layer.bias is None else out + layer.bias


def _widened(layer: PackedLinear, x: Tensor) -> Tensor:
    return _from_halves(layer, x.float()).bfloat16()


Kernel = Callable[[PackedLinear, Tensor], Tensor]
KERNELS: tuple[Kernel, ...] = (_packed, _plain, _swapped)


def pack_linears(module: nn.Module) -> None:
    """Swap each linear layer below `module` for a `PackedLinear`, where the device and type allow it."""
    for name, child in module.named_children():
        if type(child) is nn.Linear and can_pack(child.weight):
            setattr(module, name, PackedLinear(child.weight, child.bias))
        else:
            pack_linears(child)


@torch.inference_mode()
def tune_linears(module: nn.Module, rows: int) -> None:
    """Time the kernels on inputs of `rows` rows, and keep the fastest for each weight shape, up to a power of two."""
    groups = defaultdict(list)
    for layer in module.modules():
        if isinstance(layer, PackedLinear) and rows <= MEASURED_ROWS and _bucket(rows) not in layer.kernels:
            groups[*layer.weight.shape, layer.halved, rows <= layer.widened_rows].append(layer)
    timed = {key: layers[: max(1, MEASURED_BYTES // layers[0].weight.nbytes)] for key, layers in groups.items()}
    widened = {key: layers for key, layers in timed.items() if rows <= layers[0].widened_rows}
    for layer in chain.from_iterable(widened.values()):
        layer.halve()
    fastest: dict[object, dict[Kernel, float]] = defaultdict(dict)
    for _ in range(3):
        for kernel in (*KERNELS, _widened):
            for key, layers in (widened if kernel is _widened else timed).items():
                x = layers[0].weight.new_ones(1, rows, layers[0].weight.shape[1])
                start = time.perf_counter()
                for layer in layers:
                    kernel(layer, x)
                seconds = (time.perf_counter() - start) * (WIDENED_GAIN if kernel is _widened else 1)
                fastest[key][kernel] = min(seconds, fastest[key].get(kernel, seconds))
    for key, layers in groups.items():
        for layer in layers:
            layer.use(min(fastest[key], key=fastest[key].__getitem__), rows)
