"""Runs beside SGLang's source, on a CPU: its own code checks a command, builds the head's class and loads the tensors.

Arguments: the output file, and then each command as one word. SGLang's kernels are absent, so nothing is drafted.
"""

import json
import os
import shlex
import sys
import traceback
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import MagicMock

import torch
import transformers.processing_utils  # noqa: F401  It must find torchvision missing, before the stand-in is there.
from safetensors.torch import load_file

ABSENT = ("torchvision", "sgl_kernel")
ON_A_CPU = ["--device", "cpu", "--attention-backend", "torch_native"]


class StandIns(MetaPathFinder, Loader):
    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in ABSENT else None

    def create_module(self, spec):
        return MagicMock(name=spec.name)

    def exec_module(self, module):
        """A mock has every name already."""


sys.meta_path.append(StandIns())

from sglang.srt.arg_groups import speculative_hook  # noqa: E402
from sglang.srt.configs.model_config import ModelConfig  # noqa: E402
from sglang.srt.distributed import parallel_state  # noqa: E402
from sglang.srt.model_loader.utils import get_model_architecture  # noqa: E402
from sglang.srt.models import registry  # noqa: E402, F401  It imports every model, once for all forks.
from sglang.srt.runtime_context import SpawnRanks, publish  # noqa: E402
from sglang.srt.server_args import prepare_server_args  # noqa: E402


class AsOnGpu:
    """The settings as the checks of speculation see them. On a CPU those refuse block heads, and look no further."""

    device, view = "cuda", staticmethod(speculative_hook.resolving_view)

    def __init__(self, arguments):
        self._settings = self.view(arguments)

    def __getattr__(self, name):
        return getattr(self._settings, name)


def load(command, scratch):
    """The class, the parameters that no tensor filled, and the tensors whose values are in no parameter."""
    speculative_hook.resolving_view = AsOnGpu
    arguments = prepare_server_args([*shlex.split(command)[3:], *ON_A_CPU])
    arguments.resolve_once()
    arguments.check_server_args()
    publish(arguments, role="test", ranks=SpawnRanks(world_rank=0))
    parallel_state.init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
    parallel_state.initialize_model_parallel(backend="gloo")
    folder, context = arguments.speculative_draft_model_path, ModelConfig.from_server_args(arguments).context_len
    config = ModelConfig.from_server_args(arguments, folder, is_draft_model=True, context_length=context)
    model = get_model_architecture(config)[0](config=config.hf_config)
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)
    tensors = load_file(Path(folder, "model.safetensors"))
    model.load_weights(iter(tensors.items()))
    values = torch.cat([each.data.flatten() for each in model.parameters()]).unique()
    floats = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
    return {
        "class": type(model).__name__,
        "unfilled": [name for name, each in model.named_parameters() if each.isnan().any()],
        "unused": [name for name, tensor in floats.items() if not torch.isin(tensor, values).all()],
    }


if __name__ == "__main__":
    output, *commands = sys.argv[1:]
    for command in commands:
        # A process holds one configuration, so each command gets a fork.
        if os.fork() == 0:
            with TemporaryDirectory() as scratch, Path(output).open("a") as file:
                try:
                    result = load(command, scratch)
                except BaseException:
                    result = {"error": traceback.format_exc()}
                print(json.dumps(result), file=file)
            os._exit(0)
        os.wait()
