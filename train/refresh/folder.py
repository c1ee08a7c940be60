"""A refresh's folder: its heads, the link to the one to serve, the older traffic that it keeps, and its history."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel, ValidationError

from specdec.errors import SpecdecError
from specdec.heads.io import find_head
from specdec.support.formats import Format
from specdec.support.hub import fetch
from specdec.support.tensor_files import read_tensors, write_tensors
from specdec.train.data import image_files
from specdec.train.data.shards import Sample, read_samples, write_samples
from specdec.train.refresh.logs import Cursor

RESULT, STATE = Format("specdec-refresh", 1), Format("specdec-refresh-state", 1)
HEAD_FILES = ("config.json", "generation_config.json", "*.safetensors", "*.safetensors.index.json")
REMEMBERED_CONVERSATIONS = 2**20


class LoggedRequest(NamedTuple):
    """A prompt, with its answer once that is known."""

    sample: Sample
    conversation: int
    place: str = ""
    """Where a new one stands in the logs."""


class State(BaseModel):
    target: str
    first_head: str | None
    """The digest of the head that it began with."""
    generation: int = 0
    """Names the files of the kept traffic."""
    cursors: list[Cursor] = []
    history: list[dict[str, Any]] = []
    promoting: str | None = None
    """A head that has won, and that `current` may not point at yet."""


class Kept(NamedTuple):
    replay: list[LoggedRequest]
    tests: list[LoggedRequest]
    """No head was trained on their conversations."""
    trained: list[int]
    """The conversations that some candidate was trained on."""


class RefreshFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.current, self._heads, self._traffic = path, path / "current", path / "heads", path / "traffic"
        self.scratch, self._staged = path / "scratch", self._heads / ".partial"

    def state(self) -> State | None:
        if not (file := self.path / "state.json").exists():
            return None
        try:
            return State.model_validate(STATE.read(file))
        except ValidationError as error:
            raise SpecdecError(f"{file} is damaged. Restore it from a copy, or use another --output.") from error

    def save(self, state: State) -> None:
        STATE.write(self.path / "state.json", state.model_dump())

    def heads(self) -> list[Path]:
        return sorted((each for each in self._heads.glob("*") if each.name.isdecimal()), key=lambda p: int(p.name))

    def stage(self, head: str | Path) -> str:
        """Copy a head in under a hidden name, and return the name that `finish_promotion` is to give it."""
        source = fetch(head, list(HEAD_FILES), "head")
        shutil.rmtree(self._staged, ignore_errors=True)
        self._staged.mkdir(parents=True)
        for file in (file for pattern in HEAD_FILES for file in source.glob(pattern)):
            with Path(shutil.copyfile(file, self._staged / file.name)).open("rb+") as copy:
                os.fsync(copy.fileno())
        find_head(self._staged)
        return f"{max((int(folder.name) + 1 for folder in self.heads()), default=0):04d}"

    def finish_promotion(self, state: State) -> State:
        """Make the head that the saved state is `promoting` the current one. This also completes a killed run."""
        if state.promoting is None:
            return state
        if not (head := self._heads / state.promoting).exists():
            self._staged.rename(head)
        self.point_at(head)
        self.save(state := state.model_copy(update={"promoting": None}))
        return state

    def point_at(self, head: Path) -> None:
        (link := self.path / ".current").unlink(missing_ok=True)
        link.symlink_to(head.relative_to(self.path), target_is_directory=True)
        link.replace(self.current)

    def roll_back(self) -> Path:
        if state := self.state():
            self.finish_promotion(state)
        now = int(self.current.resolve().name) if self.current.is_symlink() else 0
        if not (earlier := [each for each in self.heads() if int(each.name) < now]):
            raise SpecdecError(f"{self.path} has no head from before the current one, so nothing was changed.")
        self.point_at(earlier[-1])
        return earlier[-1]

    def kept(self, state: State) -> Kept:
        if not state.generation:
            return Kept([], [], [])
        keys = read_tensors(self._traffic / f"{state.generation}-keys.safetensors")

        def exchanges(name: str) -> list[LoggedRequest]:
            samples = read_samples(self._traffic / f"{state.generation}-{name}.safetensors") if len(keys[name]) else []
            return list(map(LoggedRequest, samples, keys[name].tolist()))

        return Kept(exchanges("replay"), exchanges("tests"), keys["trained"].tolist())

    def keep(self, kept: Kept, generation: int) -> None:
        """These count once a state names their `generation`."""
        keys = {"trained": kept.trained[-REMEMBERED_CONVERSATIONS:]}
        for name, exchanges in (("replay", kept.replay), ("tests", kept.tests)):
            keys[name] = [each.conversation for each in exchanges]
            if exchanges:
                write_samples(self._traffic / f"{generation}-{name}.safetensors", [each.sample for each in exchanges])
        tensors = {name: torch.from_numpy(np.array(values, np.uint64)) for name, values in keys.items()}
        write_tensors(self._traffic / f"{generation}-keys.safetensors", tensors)

    def tidy(self, state: State, kept: Sequence[LoggedRequest], heads: int) -> None:
        """The first head, the current one and the latest `heads` stay."""
        images = {each.image.digest for exchange in kept for each in exchange.sample.images}
        old = [path for path in self._traffic.glob("*.safetensors") if not path.name.startswith(f"{state.generation}-")]
        for path in [
            *old,
            *(path for path in self._traffic.glob(f"{image_files.FOLDER}/*") if path.name not in images),
        ]:
            path.unlink()
        for head in self.heads()[1:-heads]:
            if head.resolve() != self.current.resolve():
                shutil.rmtree(head)
        shutil.rmtree(self.scratch, ignore_errors=True)
