"""Name a run's folder, and protect what it holds: other programs' files, the user's recipe, and an earlier head."""

import hashlib
import logging
import re
import shutil
from pathlib import Path

import yaml

from specdec.errors import SpecdecError
from specdec.publish.records import RECIPE, RESOLVED_RECIPE, recipe_file
from specdec.publish.source import new_folder
from specdec.support.formats import Format, write_text
from specdec.support.hub import files_digest
from specdec.train.data.corpus import Corpus
from specdec.train.recipe import Recipe, TargetKeys
from specdec.train.recipe_io import dump_recipe, load_recipe

log = logging.getLogger(__name__)

RUN_FORMAT = Format("specdec-run", 1)
RESULTS = ("head", "report.json", "report.html", "metrics.jsonl")
WRITTEN = (*RESULTS, "samples", "features", "state", RESOLVED_RECIPE)
"""What a run may write or replace in its folder, beside run.json and recipe.yaml."""
STAGE_NAME = re.compile(r"(checkpoint|epoch|step|global_step|v\d+)[-_\d]*(-merged)?|final.*|merged|last|best|model")
"""What trainers call a save, whichever model it is of."""


def default_folder(target: TargetKeys) -> Path:
    """Choose the folder of `train MODEL`: the one that has this target's run, or else one that has no other's."""
    names = _absolute_names(target)
    plain, telling = _slug(Path(names[0]).name), "-".join(map(_telling_name, names))
    unique = f"{telling}-{hashlib.sha256(repr(names).encode()).hexdigest()[:8]}"
    folders = [Path("checkpoints", name) for name in (telling, unique, plain)]
    owners = {each: load_recipe(recipe_file(each)).target for each in folders if recipe_file(each).exists()}
    own = [folder for folder, owner in owners.items() if _absolute_names(owner) == names]
    return own[0] if own else folders[1] if folders[0] in owners else folders[0]


def _absolute_names(target: TargetKeys) -> list[str]:
    """Name the model and any adapter in a way that does not depend on the working directory."""
    paths = {name: Path(name).expanduser() for name in (target.model, target.adapter) if name}
    return [str(path.resolve()) if path.exists() else name for name, path in paths.items()]


def _telling_name(name: str) -> str:
    """Shorten a path to its last part, with those before it that tell one `checkpoint-500` from another."""
    parts = list(Path(name).parts)
    kept = [parts.pop()]
    while len(parts) > 1 and STAGE_NAME.fullmatch(kept[0].lower()):
        kept.insert(0, parts.pop())
    return _slug("-".join(kept))


def _slug(text: str) -> str:
    return re.sub(r"[^\w.-]", "-", text.lower())


def require_ours(folder: Path) -> None:
    """Refuse a folder that is not a run's, if it has files under the names that a run writes."""
    if (folder / "run.json").exists():
        if RUN_FORMAT.name.encode() in (folder / "run.json").read_bytes():
            return
        clashes = ["run.json"]
    else:
        clashes = [name for name in WRITTEN if (folder / name).exists()]
    if clashes and not Corpus(folder).begun:
        raise SpecdecError(
            f"{folder} is not a run's folder, and a run would overwrite its {', '.join(clashes)}. "
            "Give another --output."
        )


def save_recipe(recipe: Recipe) -> None:
    """Save the recipe with every key. A recipe.yaml that the user wrote stays, and ours goes beside it."""
    path = recipe_file(recipe.output)
    if path.name == RECIPE and path.exists() and not _is_dumped_recipe(path.read_bytes()):
        path = path.with_name(RESOLVED_RECIPE)
    write_text(path, dump_recipe(recipe))


def _is_dumped_recipe(text: bytes) -> bool:
    """Whether the text is what `dump_recipe` writes: every section, in YAML's own layout, with no comment."""
    try:
        values = yaml.safe_load(text)
    except yaml.YAMLError:
        return False
    if not isinstance(values, dict) or values.keys() != Recipe.model_fields.keys():
        return False
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True).encode().splitlines() == text.splitlines()


def keep_earlier_head(folder: Path) -> None:
    """Copy the head and its records to `earlier/`, before a training from step 0 replaces them."""
    files = sorted(path for path in (folder / "head").rglob("*") if path.is_file())
    if not files or (kept := folder / "earlier" / files_digest(files)[:8]).exists():
        return
    with new_folder(kept) as copy:
        for path in (*(folder / name for name in RESULTS), recipe_file(folder)):
            if path.exists():
                (shutil.copytree if path.is_dir() else shutil.copy2)(path, copy / path.name)
    log.warning("%s has a head but no training state, so training starts anew. That head is kept in %s.", folder, kept)
