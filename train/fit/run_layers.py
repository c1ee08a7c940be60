"""Read the layers of a recipe that come from disk: a continued head, a begun run and reused data.

Each function only adds a layer. `specdec.train.resolve` decides which value wins.
"""

import logging
from collections.abc import Sequence
from typing import Any

from specdec.errors import SpecdecError
from specdec.heads.io import find_head
from specdec.support.hardware import DTYPES, dtype_name
from specdec.train.data.corpus import Corpus
from specdec.train.data.reuse import reused_data_keys
from specdec.train.fit.checkpoint import StateFile
from specdec.train.fit.for_engines import ENGINE_KEYS
from specdec.train.recipe import DEFAULT_KIND, Recipe
from specdec.train.resolve import ResolvedRecipe, Source, find_conflicts

log = logging.getLogger(__name__)


def with_continued_head(recipe: ResolvedRecipe) -> ResolvedRecipe:
    """Return the recipe with the kind, depth and dtype of the head in `head.init` as a layer.

    The kind is left out if the recipe is for a kind other than the default. Without a head to
    continue, the recipe is returned as it is.
    """
    if not recipe.head.continues:
        return recipe
    head = find_head(str(recipe.head.init), recipe.head.allow_pickle)
    matrices = (tensor for tensor in head.read().values() if tensor.ndim == 2)
    dtype = next((dtype_name(matrix.dtype) for matrix in matrices), None)
    keys: dict[str, Any] = {
        "train.depth": head.config.specdec.depth,
        "head.dtype": dtype if dtype in DTYPES else "auto",
    }
    if recipe.head.kind == DEFAULT_KIND:
        keys["head.kind"] = head.config.specdec.kind
    return recipe.with_keys(Source.CONTINUED_HEAD, keys)


def with_begun_run(recipe: ResolvedRecipe) -> ResolvedRecipe:
    """Return the recipe with the keys that the run in its output folder began with as a layer.

    These are the keys that specdec may have chosen itself, and could now choose differently.
    """
    return recipe.with_keys(Source.BEGUN_RUN, _begun_data_keys(recipe) | _begun_head_keys(recipe))


def with_reused_data(
    recipe: ResolvedRecipe, corpora: Sequence[Corpus], has_begun: bool
) -> ResolvedRecipe:
    """Return the recipe constrained to the settings that the reused `corpora` were generated with.

    Raises a `SpecdecError` if one of the user's keys contradicts them. A run that `has_begun`
    has used the data's settings all along, so it gets a warning and resumes.
    """
    if not corpora:
        return recipe
    required = reused_data_keys(recipe, corpora)
    if conflicts := " ".join(find_conflicts(recipe, required)):
        if not has_begun:
            raise SpecdecError(
                f"{conflicts} Use the same settings or leave those keys out, or remove "
                "data.samples to generate new completions."
            )
        log.warning("%s The run resumes with the settings of those completions.", conflicts)
    return recipe.with_keys(Source.REUSED_DATA, required)


def _begun_data_keys(recipe: Recipe) -> dict[str, Any]:
    """Return `data.as_served` and `data.max_length` from the run's stored samples, if any."""
    corpus = Corpus(recipe.output)
    if not corpus.begun:
        return {}
    stored = corpus.fields.get("settings", {})
    return {
        # A manifest without this key is from before prompts were completed as served.
        "data.as_served": stored.get("data.as_served", False),
        "data.max_length": stored.get("data.max_length"),
    }


def _begun_head_keys(recipe: Recipe) -> dict[str, Any]:
    """Return the training checkpoint's values of the keys that `head.init` or engines decide."""
    keys: Sequence[str]
    if recipe.head.continues:
        keys = ("train.depth", "head.dtype")
    elif recipe.head.engines:
        keys = ENGINE_KEYS
    else:
        return {}
    stored = StateFile(recipe).stored_settings()
    return {key: stored[key] for key in keys if key in stored}
