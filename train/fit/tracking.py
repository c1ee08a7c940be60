"""Training metrics: always to metrics.jsonl, and to Weights & Biases when the recipe asks."""

import json
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from specdec.errors import SpecdecError, first_line
from specdec.support.formats import read_metrics, write_text
from specdec.train.recipe import Recipe

Track = Callable[[int, Mapping[str, float]], None]
METRICS_ONLY = {"x_disable_meta": True, "console": "off", "disable_git": True, "disable_code": True}
"""Left to itself, wandb records the command line, the terminal and the working tree. Any may hold a password."""
USERS_TEXT = {"tools", "response_format", "stop", "chat_options"}
"""Recipe keys that are a part of the prompts."""


@contextmanager
def tracking(recipe: Recipe, first_step: int) -> Iterator[Track]:
    path = recipe.output / "metrics.jsonl"
    # Steps after the checkpoint are about to be trained again.
    write_text(path, "".join(json.dumps(line) + "\n" for line in read_metrics(path) if line["step"] <= first_step))
    with ExitStack() as stack:
        file = stack.enter_context(path.open("a", encoding="utf-8", buffering=1))
        run = stack.enter_context(_start_wandb(recipe)) if recipe.train.wandb else None

        def track(step: int, metrics: Mapping[str, float]) -> None:
            file.write(json.dumps({"step": step, **metrics}) + "\n")
            if run is not None:
                run.log(dict(metrics), step=step)

        yield track


def _start_wandb(recipe: Recipe) -> Any:
    import wandb  # Slow to import, and needed only here.

    id_file = recipe.output / "state" / "wandb-id.txt"
    if not id_file.exists():
        write_text(id_file, uuid.uuid4().hex)
    try:
        return wandb.init(
            project=recipe.train.wandb,
            name=recipe.output.name,
            id=id_file.read_text(encoding="utf-8"),
            resume="allow",
            dir=recipe.output,
            config=recipe.model_dump(mode="json", exclude={"data": USERS_TEXT, "eval": USERS_TEXT}),
            settings=wandb.Settings(**METRICS_ONLY),
        )
    except wandb.Error as error:
        raise SpecdecError(
            f"Weights & Biases could not start: {first_line(error)}. Run `wandb login`, set WANDB_MODE=offline, or "
            "remove train.wandb; then rerun, which keeps the answers."
        ) from error
