"""`specdec.DraftHeadCallback`: train a draft head for a Trainer's model when its training ends."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from specdec.api import Name
from specdec.errors import SpecdecError
from specdec.report.model import Report
from specdec.support.random_state import preserve_random_state
from specdec.target.snapshot import InMemoryTarget
from specdec.train.api import HeadRequest
from specdec.train.distributed import COLLECTIVE_TIMEOUT
from specdec.train.target_folder import (
    TARGET,
    move_earlier_run,
    require_usable_folder,
    save_in_run_folder,
)

log = logging.getLogger(__name__)


class DraftHeadCallback(TrainerCallback):
    """A `TrainerCallback` that leaves a head for the final model in the `head` folder of `output`.

    The arguments are those of `train_head`. `tokenizer` defaults to the Trainer's
    `processing_class`. Mistakes raise here or when training begins. A later failure is only logged,
    so that `train()` returns and the fine-tune can be saved.
    """

    def __init__(
        self,
        output: Name,
        minutes: float = 5,
        *,
        prompts: Name | Sequence[Name] | None = None,
        overrides: Mapping[str, Any] | None = None,
        tokenizer: Any = None,
    ) -> None:
        with preserve_random_state():
            self._request = HeadRequest.of(minutes, prompts, output, overrides)
        if self._request.output is None:
            raise SpecdecError("DraftHeadCallback needs `output`, the folder for the head's run.")
        self._output = self._request.output
        self._tokenizer = tokenizer
        self.report: Report | None = None
        """The head's report, on the main process, once the head is trained."""
        self.error: BaseException | None = None
        """What kept the head from being trained, on the main process, if anything did."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Raise now for whatever is already known to keep the head from being trained."""
        self.report = None
        self.error = None
        if args.push_to_hub and self._output.is_relative_to(Path(args.output_dir or "").resolve()):
            raise SpecdecError(
                f"The Trainer would push {self._output}, with its prompts and a copy of the model, "
                "since it is in output_dir. Give DraftHeadCallback a folder outside it."
            )
        with preserve_random_state():
            target = self._target(kwargs)
            if state.is_world_process_zero:  # Other nodes may lack the files.
                self._request.check(target)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Train the head on the main process, while any others wait. This never raises.

        With `load_best_model_at_end`, the Trainer has loaded that model by now.
        """
        started = time.time()
        snapshot = None
        try:
            with _waiting_for_main_process(), preserve_random_state():
                if state.is_world_process_zero:
                    target = self._target(kwargs)
                    require_usable_folder(self._output)
                    request = self._final_request(args, move_earlier_run(self._output))
                    snapshot = save_in_run_folder(target, self._output) / TARGET
                    self.report = request.train(str(snapshot), started)
        except (Exception, KeyboardInterrupt) as error:
            self.error = error
            remedy = "Save the model, and give its folder to `specdec train`."
            if snapshot:
                remedy = f"To go on, give {snapshot} to `specdec train`, with {self._output} as "
                remedy += "--output and the same settings."
            reason = str(error) or type(error).__name__
            log.error(
                "The draft head was not finished: %s\nThe fine-tuned model is unaffected. %s",
                reason,
                remedy,
            )

    def _target(self, event: Mapping[str, Any]) -> InMemoryTarget:
        """Return the model and the tokenizer among the keyword arguments of a Trainer's event."""
        tokenizer = event.get("processing_class") if self._tokenizer is None else self._tokenizer
        return InMemoryTarget(event["model"], tokenizer)

    def _final_request(self, args: TrainingArguments, earlier_run: Path | None) -> HeadRequest:
        """Return the request, for the Trainer's device and any `head.init` that has just moved."""
        keys = dict(self._request.keys)
        if args.use_cpu:
            keys.setdefault("target.device", "cpu")
        start = Path(keys.get("head.init") or "").expanduser().resolve()
        if earlier_run and start == self._output / "head":
            keys["head.init"] = str(earlier_run / "head")
        return replace(self._request, keys=keys)


@contextmanager
def _waiting_for_main_process() -> Iterator[None]:
    """Hold every process of the Trainer at the end of the block, until all have reached it.

    They wait in a process group of their own, since the Trainer's would time out, and would keep
    the GPUs busy.
    """
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        yield
        return
    group = torch.distributed.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
    try:
        yield
    finally:
        torch.distributed.barrier(group)
        torch.distributed.destroy_process_group(group)
