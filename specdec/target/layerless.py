"""A target without its layers: the embedding, the final norm and the output layer, which is all that training needs."""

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
from specdec.target.weights import read_plain, tensor_files

DECODER = r"((model|language_model|text_model|transformer|backbone|gpt_neox)\.)*"
MODULES = {
    "embedding": "embed_tokens|embeddings?|tok_embeddings|embed_in|embed|wte",
    "final norm": "norm|norm_f|ln_f|final_norm|final_layer_?norm|embedding_norm",
    "output layer": "lm_head|embed_out|output|head",
}
"""What the families call them in their files."""


class LayerlessTarget(MetaTarget):
    """It turns final states into logits, and reads no text. Without a `dtype` it keeps that of the files."""

    def __init__(
        self, info: TargetInfo, dtype: torch.dtype | None, device: torch.device, tokenizer: Any = None
    ) -> None:
        super().__init__(info)
        self.device, self.tokenizer = device, tokenizer
        self.stop_tokens = stop_tokens(info, tokenizer)
        names = tensor_files(info)
        self.embedding = _rows(_read(info, names, "embedding"), "embedding", info).to(device, dtype)
        self.dtype = dtype = self.embedding.dtype
        output = _read(info, names, "output layer")
        weight = _rows(output, "output layer", info).to(device, dtype) if output else self.embedding
        linear = nn.Linear(info.width, info.vocab_size, bias=False, device="meta")
        linear.weight = nn.Parameter(weight, requires_grad=False)
        if "bias" in output:
            linear.bias = nn.Parameter(output["bias"].to(device, dtype), requires_grad=False)
        self.output = OutputLayer(linear, info)

    def final_norm(self) -> nn.Module:
        """In float32 on the CPU. It is of the family's own class, since some scale by one plus their weight."""
        norm, saved = _new_norm(self.info), _read(self.info, tensor_files(self.info), "final norm")
        if saved.keys() != norm.state_dict().keys():
            raise _not_found("final norm", self.info)
        norm.load_state_dict({name: tensor.float() for name, tensor in saved.items()}, assign=True)
        return norm.requires_grad_(False).eval()


def _read(info: TargetInfo, names: Iterable[str], part: str) -> dict[str, Tensor]:
    """The module's tensors, by the last word of their names."""
    own = [name for name in names if re.fullmatch(rf"{DECODER}({MODULES[part]})\.\w+", name)]
    return {name.rpartition(".")[2]: tensor for name, tensor in read_plain(info, own).items()} if own else {}


def _rows(tensors: dict[str, Tensor], part: str, info: TargetInfo) -> Tensor:
    """A table may be padded past the vocabulary."""
    if "weight" not in tensors or tensors["weight"][: info.vocab_size].shape != (info.vocab_size, info.width):
        raise _not_found(part, info)
    return tensors["weight"][: info.vocab_size]


def _not_found(part: str, info: TargetInfo) -> SpecdecError:
    return SpecdecError(
        f"The safetensors files of {info.name} have no {part} of a name that specdec knows and of the size that "
        "config.json gives. Use a complete checkpoint in transformers' layout."
    )


def _new_norm(info: TargetInfo) -> nn.Module:
    """A family that transformers lacks gets the usual RMS norm. The check against the server shows if that is wrong."""
    config = next((each for each in (info.config, info.whole_config) if type(each) in MODEL_MAPPING), None)
    with torch.device("meta"):
        if config is None:
            return nn.RMSNorm(info.width, getattr(info.config, "rms_norm_eps", 1e-6))
        decoder = AutoModel.from_config(copy.deepcopy(config), trust_remote_code=False).get_decoder()
    norms = [module for name, module in decoder.named_children() if re.fullmatch(MODULES["final norm"], name)]
    if not norms:
        raise _not_found("final norm", info)
    return norms[-1]
