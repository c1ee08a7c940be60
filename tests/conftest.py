"""Tests run offline, on tiny random models of the real classes."""

import os

os.environ |= {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}

import pytest
import torch

from specdec.cli import main
from tests.tiny import PROMPTS, save_target, write_jsonl, write_recipe


def pytest_configure():
    torch.set_num_threads(1)  # Tiny models are fastest on one thread.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps its device in a process-wide singleton."""
    yield
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(scope="session")
def target_folder(tmp_path_factory):
    """Family name to the folder of a tiny model of it."""
    root = tmp_path_factory.mktemp("targets")

    def folder(family="llama"):
        if not (root / family).exists():
            save_target(family, root / family)
        return root / family

    return folder


@pytest.fixture
def recipe(tmp_path, target_folder):
    """A recipe file that runs in a second or two, into tmp_path/run."""
    return write_recipe(tmp_path, target_folder())


@pytest.fixture(scope="session")
def trained(tmp_path_factory, target_folder):
    """The run folder of a head that took 200 steps on 8 greedy answers. Its prompts are in ../prompts.jsonl."""
    folder = tmp_path_factory.mktemp("trained")
    path = write_recipe(folder, target_folder())
    write_jsonl(folder / "prompts.jsonl", [{"prompt": prompt} for prompt in PROMPTS[:8]])
    keys = {"data.temperature": 0, "data.validation": 0, "data.max_new_tokens": 33, "head.draft_vocab": 250}
    keys |= {"train.max_steps": 200, "train.batch_tokens": 4096}
    assert main(["train", str(path), *(f"--{key}={value}" for key, value in keys.items())]) == 0
    return folder / "run"


@pytest.fixture
def cli(capsys):
    """Run the command line in this process; returns its status, output and error output."""

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
