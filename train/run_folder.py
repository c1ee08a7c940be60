"""Name a run's folder, and protect what it holds: foreign files, the user's recipe and a head."""

import hashlib
import logging
import re
import shutil
from pathlib import Path

import torch
import yaml

from specdec.errors import SpecdecError
from specdec.publish.records import RECIPE, RESOLVED_RECIPE, recipe_file
from specdec.publish.source import creating_folder
from specdec.support.formats import Format, write_text
from specdec.support.hardware import has_native_bfloat16
from specdec.support.hub import files_digest
from specdec.train.data.corpus import Corpus
from specdec.train.recipe import Recipe, TargetKeys
from specdec.train.recipe_io import dump_recipe, load_recipe

log = logging.getLogger(__name__)

RUN_FORMAT = Format("specdec-run", 1)
"""The format of run.json."""
RESULT_NAMES = ("head", "report.json", "report.html", "metrics.jsonl")
WRITTEN_NAMES = (*RESULT_NAMES, "samples", "features", "state", RESOLVED_RECIPE)
"""What a run may write or replace in its folder, besides run.json and recipe.yaml."""
GENERIC_CHECKPOINT_NAME = re.compile(
    r"(checkpoint|epoch|step|global_step|v\d+)[-_\d]*(-merged)?|final.*|merged|last|best|model"
)
"""The names that trainers give to a saved model, whichever model it is."""


def default_folder(target: TargetKeys) -> Path:
    """Return the run folder under `checkpoints/` for `specdec train MODEL` without `--output`.

    That is the folder that already holds this target's run, or else a new one named after the
    target. A hash is added to the name if another target's run has taken it.
    """
    names = _absolute_names(target)
    short_name = "-".join(map(_short_name, names))
    digest = hashlib.sha256(repr(names).encode()).hexdigest()[:8]
    preferred = Path("checkpoints", short_name)
    hashed = Path("checkpoints", f"{short_name}-{digest}")
    last_part_only = Path("checkpoints", slugify(Path(names[0]).name))
    for folder in (preferred, hashed, last_part_only):
        saved = recipe_file(folder)
        if saved.exists() and _absolute_names(load_recipe(saved).target) == names:
            return folder
    return hashed if recipe_file(preferred).exists() else preferred


def _absolute_names(target: TargetKeys) -> list[str]:
    """Return the model and any adapter, as absolute paths if they are local, or else as Hub ids."""
    paths = {name: Path(name).expanduser() for name in (target.model, target.adapter) if name}
    return [str(path.resolve()) if path.exists() else name for name, path in paths.items()]


def _short_name(name: str) -> str:
    """Return a slug of a path's last part, with its parents if that is like `checkpoint-500`."""
    parts = list(Path(name).parts)
    kept_parts = [parts.pop()]
    while len(parts) > 1 and GENERIC_CHECKPOINT_NAME.fullmatch(kept_parts[0].lower()):
        kept_parts.insert(0, parts.pop())
    return slugify("-".join(kept_parts))


def slugify(text: str) -> str:
    """Return the text in lower case, with dashes for characters unfit for a file name."""
    return re.sub(r"[^\w.-]", "-", text.lower())


def require_no_foreign_files(folder: Path) -> None:
    """Raise if the folder is not a run's, and has files under the names that a run writes."""
    record = folder / "run.json"
    if record.exists():
        if RUN_FORMAT.name.encode() in record.read_bytes():
            return
        clashes = [record.name]
    else:
        clashes = [name for name in WRITTEN_NAMES if (folder / name).exists()]
    if clashes and not Corpus(folder).begun:
        raise SpecdecError(
            f"{folder} is not a run's folder, and a run would overwrite its {', '.join(clashes)}. "
            "Give another --output."
        )


def target_dtype_name(recipe: Recipe, device: torch.device) -> str:
    """Return `target.dtype`, with `auto` replaced by the dtype that a begun run recorded.

    A run thus keeps its dtype on whatever hardware it resumes. It warns if that is slow here.
    """
    record = recipe.output / "run.json"
    if recipe.target.dtype != "auto" or not record.exists():
        return recipe.target.dtype
    name = RUN_FORMAT.read(record).get("dtype")
    if not isinstance(name, str):
        raise SpecdecError(
            f"{record} is damaged. Set target.dtype to the type that the run began in."
        )
    if name == "bfloat16" and not has_native_bfloat16(device):
        log.warning(
            "This run began in bfloat16, which is slow here. To change it, set target.dtype."
        )
    return name


def save_recipe(recipe: Recipe) -> None:
    """Write the recipe, with every key, to recipe.yaml in its run folder.

    A recipe.yaml that the user wrote is left as it is, and the full recipe is saved beside it.
    """
    path = recipe_file(recipe.output)
    if path.name == RECIPE and path.exists() and not _is_dumped_recipe(path.read_bytes()):
        path = path.with_name(RESOLVED_RECIPE)
    write_text(path, dump_recipe(recipe))


def _is_dumped_recipe(text: bytes) -> bool:
    """Return whether `dump_recipe` wrote the text: every section, PyYAML's layout, no comment."""
    try:
        values = yaml.safe_load(text)
    except yaml.YAMLError:
        return False
    if not isinstance(values, dict) or values.keys() != Recipe.model_fields.keys():
        return False
    dumped = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
    return dumped.encode().splitlines() == text.splitlines()


def back_up_earlier_head(folder: Path) -> None:
    """Copy a run's head and reports to `earlier/`, before training from step 0 replaces them.

    Nothing happens if the folder has no head, or if that head is already backed up.
    """
    head_files = sorted(path for path in (folder / "head").rglob("*") if path.is_file())
    if not head_files:
        return
    backup = folder / "earlier" / files_digest(head_files)[:8]
    if backup.exists():
        return
    with creating_folder(backup) as staging:
        for path in (*(folder / name for name in RESULT_NAMES), recipe_file(folder)):
            if path.is_dir():
                shutil.copytree(path, staging / path.name)
            elif path.exists():
                shutil.copy2(path, staging / path.name)
    log.warning(
        "%s has a head but no training state, so training starts anew. That head is kept in %s.",
        folder,
        backup,
    )
