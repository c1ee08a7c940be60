"""Load only a target's embedding, final norm and output layer.

Training needs no more than those once it has the target's hidden states.
"""

import copy
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_MAPPING, AutoModel

from specdec.errors import SpecdecError
from specdec.target.info import TargetInfo
from specdec.target.meta import MetaTarget
from specdec.target.model import OutputLayer
from specdec.target.serving_files import stop_tokens
from specdec.target.weights import read_dequantized, tensor_files

DECODER_PREFIX = r"((model|language_model|text_model|transformer|backbone|gpt_neox)\.)*"
MODULE_PATTERNS = {
    "embedding": "embed_tokens|embeddings?|tok_embeddings|embed_in|embed|wte",
    "final norm": "norm|norm_f|ln_f|final_norm|final_layer_?norm|embedding_norm",
    "output layer": "lm_head|embed_out|output|head",
}
"""For each module, a regular expression for the names that checkpoints give it."""


class LayerlessTarget(MetaTarget):
    """A target without decoder layers, which turns final hidden states into logits.

    It cannot run a forward pass on tokens. With a `dtype` of None it keeps the checkpoint's.
    """

    def __init__(
        self,
        info: TargetInfo,
        dtype: torch.dtype | None,
        device: torch.device,
        tokenizer: Any = None,
    ) -> None:
        super().__init__(info)
        self.device = device
        self.tokenizer = tokenizer
        self.stop_tokens = stop_tokens(info, tokenizer)
        tensor_names = tensor_files(info)
        embedding_tensors = _read_module(info, tensor_names, "embedding")
        self.embedding = _vocab_weight(embedding_tensors, "embedding", info).to(device, dtype)
        self.dtype = self.embedding.dtype

        output_tensors = _read_module(info, tensor_names, "output layer")
        if output_tensors:
            weight = _vocab_weight(output_tensors, "output layer", info).to(device, self.dtype)
        else:
            weight = self.embedding  # A checkpoint with tied weights stores them once.
        linear = nn.Linear(info.hidden_size, info.vocab_size, bias=False, device="meta")
        linear.weight = nn.Parameter(weight, requires_grad=False)
        if "bias" in output_tensors:
            bias = output_tensors["bias"].to(device, self.dtype)
            linear.bias = nn.Parameter(bias, requires_grad=False)
        self.output = OutputLayer(linear, info)

    def final_norm(self) -> nn.Module:
        """Load the target's final norm from its checkpoint, in float32 on the CPU.

        It is of the family's own class, since some families scale by one plus the weight.
        """
        norm = _build_final_norm(self.info)
        tensors = _read_module(self.info, tensor_files(self.info), "final norm")
        if tensors.keys() != norm.state_dict().keys():
            raise _missing_module_error("final norm", self.info)
        state_dict = {name: tensor.float() for name, tensor in tensors.items()}
        norm.load_state_dict(state_dict, assign=True)
        return norm.requires_grad_(False).eval()


def _read_module(info: TargetInfo, tensor_names: Iterable[str], module: str) -> dict[str, Tensor]:
    """Read and dequantise the tensors of `module`, which is a key of `MODULE_PATTERNS`.

    The result's keys are parameter names such as `weight`. It is empty if the module is absent.
    """
    pattern = rf"{DECODER_PREFIX}({MODULE_PATTERNS[module]})\.\w+"
    matching = [name for name in tensor_names if re.fullmatch(pattern, name)]
    if not matching:
        return {}
    return {
        name.rpartition(".")[2]: tensor for name, tensor in read_dequantized(info, matching).items()
    }


def _vocab_weight(tensors: dict[str, Tensor], module: str, info: TargetInfo) -> Tensor:
    """Return a module's weight as [vocab size, hidden size], without any rows of padding.

    Raise an error that names `module` if the weight is missing or has another shape.
    """
    if "weight" in tensors:
        weight = tensors["weight"][: info.vocab_size]
        if weight.shape == (info.vocab_size, info.hidden_size):
            return weight
    raise _missing_module_error(module, info)


def _missing_module_error(module: str, info: TargetInfo) -> SpecdecError:
    """Build the error that says that the checkpoint has no usable `module`."""
    return SpecdecError(
        f"The safetensors files of {info.name} have no {module} of a name that specdec knows and "
        "of the size that config.json gives. Use a complete checkpoint in transformers' layout."
    )


def _build_final_norm(info: TargetInfo) -> nn.Module:
    """Build the final norm of the target's family on the meta device, without weights.

    A family that transformers lacks gets the usual RMS norm. If that is wrong, the check against
    the server shows it.
    """
    configs = [
        config for config in (info.config, info.whole_config) if type(config) in MODEL_MAPPING
    ]
    with torch.device("meta"):
        if not configs:
            return nn.RMSNorm(info.hidden_size, getattr(info.config, "rms_norm_eps", 1e-6))
        model = AutoModel.from_config(copy.deepcopy(configs[0]), trust_remote_code=False)
    norms = [
        module
        for name, module in model.get_decoder().named_children()
        if re.fullmatch(MODULE_PATTERNS["final norm"], name)
    ]
    if not norms:
        raise _missing_module_error("final norm", info)
    return norms[-1]
