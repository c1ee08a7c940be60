"""Hold a CPU target's weights in memory once, and no wider than its checkpoint stores them.

transformers leaves weights in a mapping of their file. Our kernels want them in huge pages, and the
mapping would stay resident beside that copy. A float32 model of a half-precision checkpoint would
first take twice the memory, only for the kernel's layers to narrow it again.
"""

import copy
import ctypes
import mmap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from specdec.errors import SpecdecError
from specdec.ops.native.linear import new_weights
from specdec.support.tensor_files import open_safetensors
from specdec.target.hf_body import find_layer_stacks, get_decoder
from specdec.target.hf_model import auto_class
from specdec.target.info import TargetInfo
from specdec.target.load_errors import explaining_load_errors
from specdec.target.model_files import local_model_files

if TYPE_CHECKING:
    from transformers import PreTrainedModel

HALF_DTYPES = {torch.bfloat16: "BF16", torch.float16: "F16"}
"""Each half-precision dtype's name in a safetensors header."""


def loading_dtype(info: TargetInfo, dtype: torch.dtype, backend: str) -> torch.dtype:
    """Return the dtype in which transformers should load a target that computes in `dtype`.

    That is the checkpoint's own half precision, where our CPU kernel can widen it as it reads.
    """
    is_as_stored = not (info.adapter or info.quantization or info.is_gguf)
    if dtype == torch.float32 and backend == "native" and is_as_stored:
        return _half_dtype_of_checkpoint(info) or dtype
    return dtype


def detach_from_files(model: nn.Module) -> None:
    """Move the weights that the CPU's linear layers will take out of the checkpoint's mapping."""
    move_to_own_memory(filter(_is_mapped, _linear_weights(model)))


def as_float32_model(model: "PreTrainedModel", info: TargetInfo) -> "PreTrainedModel":
    """Convert a half-precision model to float32, but for the linear weights of its decoder layers.

    The result only runs within `widening_layers`, until a `Target` takes it over.
    """
    from accelerate import init_empty_weights  # Slow to import.

    # The model is built anew, since the buffers that `model` computed itself are already rounded.
    config = copy.deepcopy(model.config)
    with init_empty_weights(include_buffers=False):
        converted = auto_class(config).from_config(
            config, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
        )
    converted.load_state_dict(model.state_dict(keep_vars=True), assign=True)
    narrow_weights = set(_linear_weights(*_decoder_layers(converted, info)))
    tensors = [*converted.parameters(), *converted.buffers()]
    move_to_own_memory([each for each in tensors if each not in narrow_weights], torch.float32)
    return converted.eval()


def move_to_own_memory(tensors: Iterable[Tensor], dtype: torch.dtype | None = None) -> None:
    """Copy floating-point tensors in place to the memory that the CPU kernel reads, in `dtype`.

    The pages that each one leaves are released at once, even if they are part of a larger mapping.
    So nothing but these tensors may refer to their memory.
    """
    tied_tensors = defaultdict(list)
    for tensor in tensors:
        if tensor.is_floating_point():
            tied_tensors[tensor.data_ptr(), tensor.shape, tensor.stride()].append(tensor)
    for tied in tied_tensors.values():
        old = tied[0].detach()
        new = new_weights(old.shape, dtype or old.dtype).copy_(old)
        for tensor in tied:
            tensor.data = new
        _release_pages(old)


@contextmanager
def widening_layers(model: "PreTrainedModel", info: TargetInfo) -> Iterator[None]:
    """Give each decoder layer of a float32 model float32 weights, only while that layer runs."""
    narrow_data: dict[Tensor, Tensor] = {}

    def widen(layer: nn.Module, *_: Any) -> None:
        """Replace the layer's linear weights with float32 ones, and put the old ones aside."""
        for weight in _linear_weights(layer):
            narrow_data.setdefault(weight, weight.data)
            weight.data = weight.data.float()

    def restore(*_: Any) -> None:
        """Put back the weights that `widen` replaced."""
        while narrow_data:
            weight, data = narrow_data.popitem()
            weight.data = data

    with ExitStack() as hooks:
        if model.dtype == torch.float32 and not info.quantization:
            for layer in _decoder_layers(model, info):
                hooks.enter_context(layer.register_forward_pre_hook(widen))
                hooks.enter_context(layer.register_forward_hook(restore))
        yield


def _half_dtype_of_checkpoint(info: TargetInfo) -> torch.dtype | None:
    """Return the half-precision dtype in which all the target's weights are stored, if any."""
    dtype = info.whole_config.dtype
    if dtype not in HALF_DTYPES:
        return None
    stored_names = set()
    try:
        with explaining_load_errors(info.name):
            for path in local_model_files(info.name, info.hub_revision):
                with open_safetensors(path) as file:
                    names = file.keys()
                    stored_names |= {file.get_slice(name).get_dtype() for name in names}
    except SpecdecError:
        return None  # Loading the model meets the same fault, and explains it.
    float_names = {name for name in stored_names if "F" in name}
    return dtype if float_names == {HALF_DTYPES[dtype]} else None


def _decoder_layers(model: "PreTrainedModel", info: TargetInfo) -> list[nn.Module]:
    """Return the layers of the model's text decoder."""
    stacks = find_layer_stacks(get_decoder(model), info.layers)
    return [layer for stack in stacks for layer in stack]


def _linear_weights(*modules: nn.Module) -> list[Tensor]:
    """Return the weights of the plain linear layers within `modules`, which are those we pack."""
    descendants = (descendant for module in modules for descendant in module.modules())
    return [layer.weight for layer in descendants if type(layer) is nn.Linear]


def _is_mapped(tensor: Tensor) -> bool:
    """Return whether a tensor is one piece of memory that torch has not allocated, as of a file."""
    return tensor.is_contiguous() and not tensor.untyped_storage().resizable()


def _release_pages(tensor: Tensor) -> None:
    """Give the whole pages of a mapped tensor that is no longer needed back to the system."""
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    end = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if _is_mapped(tensor) and end > start and hasattr(mmap, "MADV_DONTNEED"):
        madvise = ctypes.CDLL(None).madvise
        madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
