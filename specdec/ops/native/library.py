"""The kernels' functions and structures, as kernels.cpp and its headers declare them."""

from collections.abc import Callable
from ctypes import CDLL, Structure, c_bool, c_double, c_int64, c_void_p

import torch
from torch import Tensor

from specdec.ops.native.build import load_kernels

TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3}
MODEL_TYPES = (torch.float32, torch.bfloat16)
"""What activations and caches can be. The other types are for weights."""
SIGNATURES = {
    "linear": (c_void_p, c_void_p, c_int64, c_void_p),
    "attention": (c_void_p,) * 6,
    "block_scores": (*(c_void_p,) * 3, *(c_int64,) * 5, c_void_p),
    "layers": (c_void_p, c_int64, *(c_void_p,) * 4),
    "best": (c_void_p, c_int64, c_int64, c_void_p),
    "norm": (c_void_p, c_void_p, c_double, c_int64, c_int64, c_void_p),
}
"""The arguments between the type, which comes first, and the number of threads."""
_functions: dict[str, Callable[..., None]] = {}


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = _fields(c_void_p, "weights scales bias") + _fields(c_int64, "rows columns type")


class Visibility(Structure):
    _fields_ = [
        *_fields(c_void_p, "table lengths tree_mask starts chosen"),
        *_fields(c_int64, "rows queries nodes table_stride mask_row_stride chosen_stride"),
    ]


class Heads(Structure):
    _fields_ = [
        *_fields(c_int64, "count key_heads key_dim value_dim"),
        *_fields(c_double, "scale softcap"),
        ("sinks", c_void_p),
    ]


class Layer(Structure):
    _fields_ = [
        *_fields(c_void_p, "qkv out gate_up down"),
        *_fields(c_void_p, "attention_norm token_norm qk_norm attention_out_norm mlp_norm mlp_out_norm"),
        ("heads", Heads),
        ("eps", c_double),
        *_fields(c_int64, "gelu norm_before_residual"),
    ]


def address(tensor: Tensor | None) -> int:
    """The tensor must be contiguous, and must outlive every use of this."""
    return 0 if tensor is None else tensor.data_ptr()


def load() -> bool:
    """Bind the functions of the kernels that the environment asks for. Returns whether there are any."""
    if kernels := load_kernels():
        _functions.update({name: _bound(kernels, name) for name in SIGNATURES})
    return kernels is not None


def kernel(name: str) -> Callable[..., None]:
    """A function of the model's dtype, and of the arguments in `SIGNATURES`. It runs on torch's threads."""
    return _functions[name]


def _bound(kernels: CDLL, name: str) -> Callable[..., None]:
    function = getattr(kernels, name)
    function.argtypes, function.restype = (c_int64, *SIGNATURES[name], c_int64), c_bool

    def call(dtype: torch.dtype, *arguments: float) -> None:
        if not function(MODEL_TYPES.index(dtype), *arguments, torch.get_num_threads()):
            raise MemoryError(f"The CPU kernel `{name}` is out of memory.")

    return call
