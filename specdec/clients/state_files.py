"""Read and delete the files in which vLLM hands over each request's hidden states."""

import fcntl
import time
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from specdec.errors import SpecdecError, first_line
from specdec.serving_engines.server_api import UnfinishedRequest

APPEARING_SECONDS = 10.0
"""How long to wait for a file, which a network file system may show late."""


def take_states(path: Path, token_ids: list[int], request_id: str) -> Tensor:
    """Read the hidden states [T, layers, H] of `token_ids` from vLLM's file, and delete the file.

    Raises `UnfinishedRequest` if the file is missing, is too short, or has non-finite values.
    The server chooses `path`, so it is deleted only if its name or its token ids show that it
    belongs to this request.
    """
    lock_path = Path(f"{path}.lock")
    belongs_to_request = request_id in path.name
    try:
        tensors = _load_when_written(path, lock_path)
        saved_ids = tensors.get("token_ids")
        states = tensors.get("hidden_states")
        if saved_ids is None or states is None or states.ndim != 3:
            raise UnfinishedRequest(f"{path} holds no hidden states")
        # A stop string ends a request a few tokens late, so the file may be longer.
        tokens_match = saved_ids[: len(token_ids)].tolist() == token_ids
        belongs_to_request |= tokens_match
        if not tokens_match or len(states) < len(token_ids):
            raise UnfinishedRequest(f"{path} lacks the states of some tokens")
        states = states[: len(token_ids)]
        if not torch.isfinite(states).all():
            raise UnfinishedRequest(f"{path} has states that are NaN or infinite")
        return states
    except PermissionError as error:
        raise _permission_error(path) from error
    finally:
        if belongs_to_request:
            try:
                path.unlink(missing_ok=True)
                lock_path.unlink(missing_ok=True)
            except OSError as error:
                raise _permission_error(path) from error


def _load_when_written(path: Path, lock_path: Path) -> dict[str, Tensor]:
    """Load a safetensors file once its writer has finished, retrying for `APPEARING_SECONDS`."""
    deadline = time.monotonic() + APPEARING_SECONDS
    while True:
        # The response can arrive before the end of the write, during which vLLM holds this lock.
        with suppress(FileNotFoundError), lock_path.open("rb") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_SH)
        try:
            return load_file(path)
        except (FileNotFoundError, SafetensorError) as error:
            if time.monotonic() >= deadline:
                cause = first_line(error) if path.exists() else f"{path} is missing"
                raise UnfinishedRequest(cause) from error
        time.sleep(APPEARING_SECONDS / 100)


def _permission_error(path: Path) -> SpecdecError:
    """Return the error for a file of hidden states that this process may not read or delete."""
    return SpecdecError(
        f"specdec may not read and delete {path}. Run the server and the trainer as the same user."
    )
