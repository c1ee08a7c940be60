"""Log training metrics: always to metrics.jsonl, and to Weights & Biases when the recipe asks."""

import json
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from specdec.errors import SpecdecError, first_line
from specdec.support.formats import read_metrics, write_text
from specdec.train.recipe import Recipe

MetricLogger = Callable[[int, Mapping[str, float]], None]
"""Records the named metrics of one step."""
WANDB_SETTINGS = {
    "x_disable_meta": True,
    "console": "off",
    "disable_git": True,
    "disable_code": True,
}
"""By default wandb records the command line, the terminal and the working tree, any of which may
hold a password. With these settings it records only metrics."""
PROMPT_TEXT_KEYS = {"tools", "response_format", "stop", "chat_options"}
"""The recipe keys that hold parts of the user's prompts, and so are not sent to wandb."""


def discard_metrics(step: int, metrics: Mapping[str, float]) -> None:
    """Record nothing. This is the `MetricLogger` of every process but the main one."""


@contextmanager
def open_metric_logger(recipe: Recipe, first_step: int) -> Iterator[MetricLogger]:
    """Yield a function that logs a step's metrics to metrics.jsonl, and to wandb if it is enabled.

    Lines after `first_step` are dropped from the file first, since those steps will be run again.
    """
    path = recipe.output / "metrics.jsonl"
    kept_records = [record for record in read_metrics(path) if record["step"] <= first_step]
    write_text(path, "".join(json.dumps(record) + "\n" for record in kept_records))
    with ExitStack() as stack:
        file = stack.enter_context(path.open("a", encoding="utf-8", buffering=1))
        wandb_run = stack.enter_context(_start_wandb(recipe)) if recipe.train.wandb else None

        def log_metrics(step: int, metrics: Mapping[str, float]) -> None:
            file.write(json.dumps({"step": step, **metrics}) + "\n")
            if wandb_run is not None:
                wandb_run.log(dict(metrics), step=step)

        yield log_metrics


def _start_wandb(recipe: Recipe) -> Any:
    """Start the wandb run of a recipe, or resume the one whose id is in its output folder."""
    import wandb  # Slow to import, and needed only here.

    id_file = recipe.output / "state" / "wandb-id.txt"
    if not id_file.exists():
        write_text(id_file, uuid.uuid4().hex)
    excluded = {"data": PROMPT_TEXT_KEYS, "eval": PROMPT_TEXT_KEYS}
    try:
        return wandb.init(
            project=recipe.train.wandb,
            name=recipe.output.name,
            id=id_file.read_text(encoding="utf-8"),
            resume="allow",
            dir=recipe.output,
            config=recipe.model_dump(mode="json", exclude=excluded),
            settings=wandb.Settings(**WANDB_SETTINGS),
        )
    except wandb.Error as error:
        raise SpecdecError(
            f"Weights & Biases could not start: {first_line(error)}. Run `wandb login`, set "
            "WANDB_MODE=offline, or remove train.wandb; then rerun, which keeps the completions."
        ) from error
