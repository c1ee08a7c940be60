"""How each model family names and orders the tensors of an MTP module in its checkpoint."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

STACKED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")


@dataclass(frozen=True)
class MtpLayout:
    """The tensor names and structure of one model family's MTP module."""

    prefix: str
    """The prefix of all of the module's tensors. `{layers}` is the target's layer count."""
    submodule_names: Mapping[str, str]
    """The family's name for each submodule, by its name in `MtpHead`."""
    state_first: bool = False
    """Whether the hidden state precedes the embedding in the input of the joining projection."""
    uses_target_layer: bool = True
    """Whether the decoder layer is of the target's own class, rather than our Llama layer."""
    target_copies: tuple[str, ...] = ()
    """The module's frozen copies of the target's embedding and output layer, in that order."""
    count_key: str = "num_nextn_predict_layers"
    """The config key that tells a serving engine how many MTP modules there are."""

    def checkpoint_name(self, name: str, num_target_layers: int) -> str:
        """Translate a tensor's name in `MtpHead.state_dict()` to its name in a checkpoint."""
        submodule = next(prefix for prefix in self.submodule_names if name.startswith(prefix))
        prefix = self.prefix.format(layers=num_target_layers)
        return prefix + self.submodule_names[submodule] + name.removeprefix(submodule)


MIMO = MtpLayout(
    "model.mtp_layers.0.",
    {
        "token_norm.": "token_layernorm.",
        "state_norm.": "hidden_layernorm.",
        "join.": "input_proj.",
        "body.norm.": "final_layernorm.",
        "body.block.": "",
    },
    state_first=True,
    uses_target_layer=False,
)
QWEN = MtpLayout(
    "mtp.",
    {
        "token_norm.": "pre_fc_norm_embedding.",
        "state_norm.": "pre_fc_norm_hidden.",
        "join.": "fc.",
        "body.model.": "",
    },
    count_key="mtp_num_hidden_layers",
)
DEEPSEEK = MtpLayout(
    "model.layers.{layers}.",
    {
        "token_norm.": "enorm.",
        "state_norm.": "hnorm.",
        "join.": "eh_proj.",
        "body.model.norm.": "shared_head.norm.",
        "body.model.layers.0.": "",
    },
    target_copies=("embed_tokens.weight", "shared_head.head.weight"),
)
LAYOUTS = {"mimo": MIMO, "qwen": QWEN, "deepseek": DEEPSEEK}


def split_experts(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Split transformers' stacked MoE tensors into a gate, up and down matrix for each expert.

    Most checkpoints store experts that way. Other tensors pass through. The matrices are views, so
    writing to one writes to its stack.
    """
    result = {}
    for name, tensor in tensors.items():
        match = STACKED_EXPERTS.fullmatch(name)
        if match is None:
            result[name] = tensor
            continue
        prefix, stack_name = match.groups()
        projections = stack_name.removesuffix("_proj").split("_")
        for expert, expert_weight in enumerate(tensor):
            matrices = torch.chunk(expert_weight, len(projections))
            for projection, matrix in zip(projections, matrices, strict=True):
                result[f"{prefix}.{expert}.{projection}_proj.weight"] = matrix
    return result
