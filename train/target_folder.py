"""Keep the snapshot of a model in memory in its run's folder, so that the head can name it."""

import filecmp
import logging
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from specdec.errors import SpecdecError
from specdec.publish.records import RECIPE
from specdec.support.hub import files_digest
from specdec.target.snapshot import InMemoryTarget, is_snapshot
from specdec.train.guards import lock_folder
from specdec.train.run_folder import WRITTEN_NAMES, require_no_foreign_files, slugify

log = logging.getLogger(__name__)

TARGET = "target"
"""The snapshot's name in a run folder."""
DEFAULT_PARENT = Path("checkpoints")


def require_usable_folder(output: Path) -> None:
    """Raise unless `output` can be written, and holds nothing foreign that a run would take."""
    try:
        existing = next(path for path in (output, *output.parents) if path.exists())
        with TemporaryDirectory(dir=existing):
            pass
    except OSError as error:
        raise SpecdecError(
            f"{output} cannot be written ({error.strerror}). Give another output folder."
        ) from error
    require_no_foreign_files(output)
    if (output / TARGET).exists() and not is_snapshot(output / TARGET):
        raise SpecdecError(
            f"{output} has a {TARGET} of its own, where the model would be saved. Give another "
            "output folder."
        )
    if (output / RECIPE).exists() and not (output / "run.json").exists():
        raise SpecdecError(
            f"{output} has a {RECIPE} that is not a run's. Give another output folder."
        )


def save_in_run_folder(target: InMemoryTarget, output: Path | None) -> Path:
    """Save the model as `target` in the run folder `output`, and return that run folder.

    The default folder is named after the model and its weights. A folder that already has the same
    snapshot is left as it is, so that its run resumes. One with another model's run is an error.
    """
    parent = output or DEFAULT_PARENT.resolve()
    parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=parent, prefix=f".{TARGET}.") as scratch:
        staged = Path(scratch, TARGET)
        staged.mkdir()
        target.save(staged)
        folder = output or parent / _default_name(target.origin, staged)
        target.prepare_move(staged, folder / TARGET)
        if not (folder / TARGET).exists() and not (folder / "run.json").exists():
            folder.mkdir(exist_ok=True)
            staged.replace(folder / TARGET)
            log.info("Saved the model in %s, as the head's target.", folder / TARGET)
        elif not _have_same_files(staged, folder / TARGET):
            raise SpecdecError(
                f"{folder} holds the run of a model with other weights, or another config or "
                "tokenizer. Give another output folder, with head.init to start from its head."
            )
    return folder


def move_earlier_run(output: Path) -> Path | None:
    """Move the run and the snapshot in `output` to a new `earlier/run-N`, and return that folder.

    Return None if there is neither.
    """
    # Until run.json has moved, the folder counts as a run's, so an interrupted move can go on.
    names = (TARGET, *WRITTEN_NAMES, RECIPE, "run.json")
    paths = [output / name for name in names if (output / name).exists()]
    if not paths:
        return None
    with lock_folder(output):
        candidates = (output / "earlier" / f"run-{number}" for number in count(1))
        backup = next(path for path in candidates if not path.exists())
        backup.mkdir(parents=True)
        for path in paths:
            path.rename(backup / path.name)
    log.warning("%s held an earlier run, which is now in %s.", output, backup)
    return backup


def _default_name(origin: str, snapshot: Path) -> str:
    """Return a run folder's name: the last part of the model's origin, and its weights' digest."""
    name = slugify(Path(origin).name) or "model"
    return f"{name}-{files_digest(sorted(snapshot.rglob('*.safetensors')))[:8]}"


def _have_same_files(staged: Path, saved: Path) -> bool:
    """Return whether `saved` has every file of `staged`, with the same bytes."""
    names = [str(path.relative_to(staged)) for path in staged.rglob("*") if path.is_file()]
    _, different, missing = filecmp.cmpfiles(staged, saved, names, shallow=False)
    return not different and not missing
