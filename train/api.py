"""`specdec.train_head`: `specdec train MODEL` from Python, for a name or a model in memory."""

import logging
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from specdec.api import Name, TargetSource
from specdec.errors import SpecdecError
from specdec.heads.io import find_head
from specdec.prompts.chat import Chat
from specdec.report.model import Report
from specdec.support.random_state import preserve_random_state
from specdec.support.terminal import suppress_logs
from specdec.target.snapshot import InMemoryTarget, is_in_memory
from specdec.train.auto.survey import survey_prompts
from specdec.train.auto.timed_run import DEFAULT_MINUTES, MAX_MINUTES, ModelJob
from specdec.train.final_eval import FinalEvaluation
from specdec.train.objectives.loss import named_loss
from specdec.train.pipeline import STAGES
from specdec.train.resolve import Source, flatten, resolve
from specdec.train.target_folder import TARGET, require_usable_folder, save_in_run_folder
from specdec.train.worker import Job, run_in_child

log = logging.getLogger(__name__)


def train_head(
    target: TargetSource,
    *,
    minutes: float = DEFAULT_MINUTES,
    prompts: Name | Sequence[Name] | None = None,
    output: Name | None = None,
    overrides: Mapping[str, Any] | None = None,
    tokenizer: Any = None,
) -> Report:
    """Train a draft head for `target` as `specdec train MODEL` does, and return its report.

    `target` is a Hub id, a folder, or a transformers or peft model with its `tokenizer`. Such a
    model is saved as `target` in the run folder `output`, beside the `head`. `prompts` are
    sources of prompts, and `overrides` has dotted recipe keys.

    The run has a process of its own, so the caller's model and global state stay as they are.
    """
    started = time.time()
    if target is None:
        raise SpecdecError("There is no target. Give a Hub id, a folder or a model.")
    request = HeadRequest.of(minutes, prompts, output, overrides)
    with preserve_random_state():
        if not is_in_memory(target, tokenizer):
            return request.train(str(target), started)
        model = InMemoryTarget(target, tokenizer)
        request.check(model)
        is_new = request.output is None or not (request.output / TARGET).exists()
        folder = save_in_run_folder(model, request.output)
        try:
            return replace(request, output=folder).train(str(folder / TARGET), started)
        except BaseException:
            if is_new and not (folder / "run.json").exists():
                shutil.rmtree(folder / TARGET)  # No run names it, and the caller has the model.
            raise


@dataclass(frozen=True)
class HeadRequest:
    """The settings that `train_head` and `DraftHeadCallback` share."""

    minutes: float | None
    output: Path | None
    """The run folder, as an absolute path."""
    keys: dict[str, Any]
    """The user's dotted recipe keys, with the prompts and without `output`."""

    @classmethod
    def of(cls, minutes: Any, prompts: Any, output: Any, overrides: Any) -> "HeadRequest":
        """Combine a caller's arguments, and raise for every mistake that shows without a target."""
        if minutes is not None:
            is_number = isinstance(minutes, Real) and not isinstance(minutes, bool)
            if not (is_number and 0 < float(minutes) <= MAX_MINUTES):
                raise SpecdecError(
                    f"minutes is {minutes!r}. Give a number above 0, and at most {MAX_MINUTES:,}."
                )
            minutes = float(minutes)
        if not isinstance(overrides, Mapping | None):
            raise SpecdecError(
                "overrides takes a dictionary of recipe keys, such as {'train.lr': 1e-4}."
            )
        keys = flatten(overrides or {})
        if "target.model" in keys:
            raise SpecdecError("The target is named twice. Leave target.model out of overrides.")
        for argument, key, value in (
            ("prompts", "data.prompts", prompts),
            ("output", "output", output),
        ):
            if value is None:
                continue
            if key in keys:
                raise SpecdecError(f"Both `{argument}` and the override {key} are set. Give one.")
            keys[key] = value
        placeholders = {"output": "unused", "target.model": "unused"}
        recipe = resolve({Source.PLAN: placeholders, Source.OVERRIDE: keys})
        if "data.prompts" in keys:
            keys["data.prompts"] = list(recipe.data.prompts)
        folder = None if keys.pop("output", None) is None else recipe.output.resolve()
        return cls(minutes, folder, keys)

    def check(self, model: InMemoryTarget) -> None:
        """Raise for the mistakes that show without the model's weights.

        That covers the run folder, the model's family, the prompts and the starting head.
        """
        for key in ("target.revision", "target.adapter"):
            if self.keys.get(key):
                raise SpecdecError(
                    f"{key} is for a named target. A model in memory is used as it is, so leave "
                    "the key out."
                )
        if self.output:
            require_usable_folder(self.output)
        # The run itself logs whatever there is to say.
        with TemporaryDirectory(prefix="specdec-") as scratch, suppress_logs():
            folder = Path(scratch).resolve()
            model.save_without_weights(folder)
            try:
                self._check_recipe(folder)
            except SpecdecError as error:
                name = model.origin or "in memory"
                raise SpecdecError(str(error).replace(str(folder), name)) from error

    def _check_recipe(self, target_folder: Path) -> None:
        """Read the prompts, the loss and the starting head as a run for this target would."""
        job = ModelJob(str(target_folder), self.minutes, self.keys, STAGES, 0)
        recipe, info = job.recipe, job.info
        if recipe.data.features != "server":
            info.require_supported()
        survey_prompts(recipe, info)
        FinalEvaluation(recipe, info, Chat(info, recipe.data.chat_options))
        named_loss(recipe.train.loss)
        if recipe.head.continues:
            find_head(str(recipe.head.init), recipe.head.allow_pickle)

    def train(self, model: str, started: float) -> Report:
        """Train a head for the named `model` in a child process, from the time `started` on."""
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # The child cannot use what this process holds in reserve.
        keys = self.keys | ({"output": str(self.output)} if self.output else {})
        return run_in_child(Job(model, self.minutes, keys, started, torch.get_num_threads()))
