"""How each family names and orders the parts of an MTP module."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

EXPERTS = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")


@dataclass(frozen=True)
class Layout:
    prefix: str
    """Of every tensor of the module. `{layers}` is the target's layer count."""
    parts: Mapping[str, str]
    """Our name for each part, and the family's."""
    state_first: bool = False
    """Whether the state comes before the embedding in what the projection reads."""
    family_block: bool = True
    """Whether the block is the target's own decoder layer, rather than our Llama block."""
    copies: tuple[str, ...] = ()
    """Copies of the target's tensors, which are not the head's to change: the embedding, then the output layer."""
    count_key: str = "num_nextn_predict_layers"
    """The key by which a config tells an engine of the module."""

    def saved_name(self, name: str, layers: int) -> str:
        ours = next(part for part in self.parts if name.startswith(part))
        return self.prefix.format(layers=layers) + self.parts[ours] + name.removeprefix(ours)


MIMO = Layout(
    "model.mtp_layers.0.",
    {
        "token_norm.": "token_layernorm.",
        "state_norm.": "hidden_layernorm.",
        "join.": "input_proj.",
        "body.norm.": "final_layernorm.",
        "body.block.": "",
    },
    state_first=True,
    family_block=False,
)
QWEN = Layout(
    "mtp.",
    {
        "token_norm.": "pre_fc_norm_embedding.",
        "state_norm.": "pre_fc_norm_hidden.",
        "join.": "fc.",
        "body.model.": "",
    },
    count_key="mtp_num_hidden_layers",
)
DEEPSEEK = Layout(
    "model.layers.{layers}.",
    {
        "token_norm.": "enorm.",
        "state_norm.": "hnorm.",
        "join.": "eh_proj.",
        "body.model.norm.": "shared_head.norm.",
        "body.model.layers.0.": "",
    },
    copies=("embed_tokens.weight", "shared_head.head.weight"),
)
LAYOUTS = {"mimo": MIMO, "qwen": QWEN, "deepseek": DEEPSEEK}


def split_experts(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """transformers stacks all experts in two tensors; most checkpoints keep three for each expert.

    The pieces are views, so writing to one writes to the stack.
    """
    pieces = {}
    for name, tensor in tensors.items():
        if (stack := EXPERTS.fullmatch(name)) is None:
            pieces[name] = tensor
            continue
        parts = stack[2].removesuffix("_proj").split("_")
        for expert, matrix in enumerate(tensor):
            for part, piece in zip(parts, torch.chunk(matrix, len(parts)), strict=True):
                pieces[f"{stack[1]}.{expert}.{part}_proj.weight"] = piece
    return pieces
