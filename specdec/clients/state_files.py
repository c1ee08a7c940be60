"""The files in which vLLM hands over hidden states. Each is read once, and deleted."""

import fcntl
import time
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from specdec.clients.connection import Unfinished
from specdec.errors import SpecdecError, first_line

APPEARING_SECONDS = 10.0
"""A network file system may show a finished file late."""


def take_states(path: Path, tokens: list[int], request_id: str) -> Tensor:
    """[T, layers, H] for the `tokens`. Raises `Unfinished` for a file that is missing, short or not finite.

    The server names the path, so it is deleted only if its name or its content shows that it is this request's.
    """
    lock, ours = Path(f"{path}.lock"), request_id in path.name
    try:
        tensors = _read(path, lock)
        ids, states = tensors.get("token_ids"), tensors.get("hidden_states")
        if ids is None or states is None or states.ndim != 3:
            raise Unfinished(f"{path} holds no hidden states")
        # A stop string ends a request a few tokens late, so the file may be longer.
        ours |= (same := ids[: len(tokens)].tolist() == tokens)
        if not same or len(states) < len(tokens):
            raise Unfinished(f"{path} lacks the states of some tokens")
        if not torch.isfinite(states := states[: len(tokens)]).all():
            raise Unfinished(f"{path} has states that are NaN or infinite")
        return states
    except PermissionError as error:
        raise _not_ours(path) from error
    finally:
        if ours:
            try:
                path.unlink(missing_ok=True)
                lock.unlink(missing_ok=True)
            except OSError as error:
                raise _not_ours(path) from error


def _read(path: Path, lock: Path) -> dict[str, Tensor]:
    deadline = time.monotonic() + APPEARING_SECONDS
    while True:
        # The reply can come before the write, which holds this lock.
        with suppress(FileNotFoundError), lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
        try:
            return load_file(path)
        except (FileNotFoundError, SafetensorError) as error:
            if time.monotonic() >= deadline:
                raise Unfinished(first_line(error) if path.exists() else f"{path} is missing") from error
        time.sleep(APPEARING_SECONDS / 100)


def _not_ours(path: Path) -> SpecdecError:
    return SpecdecError(f"specdec may not read and delete {path}. Run the server and the trainer as the same user.")
