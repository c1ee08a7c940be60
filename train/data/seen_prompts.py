"""Find the prompts that a run's starting head was trained on, since those cannot judge it."""

import numpy as np

from specdec.errors import SpecdecError, first_line
from specdec.prompts.keys import KEYS_FILE
from specdec.support.hub import local_head_folder
from specdec.train.data.corpus import NO_KEYS, Corpus
from specdec.train.recipe import Recipe


def seen_prompt_keys(recipe: Recipe) -> np.ndarray:
    """Return the `prompt_key` of each prompt that `head.init`, or an ancestor, was trained on.

    They are known only for a head that is still in the folder of another run.
    """
    head = local_head_folder(str(recipe.head.init)) if recipe.head.continues else None
    run = head.resolve().parent if head else None
    if run is None or run == recipe.output.resolve() or not (run / KEYS_FILE).is_file():
        return NO_KEYS
    try:
        keys = np.load(run / KEYS_FILE, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise SpecdecError(
            f"{run / KEYS_FILE} is damaged: {first_line(error)}. Restore it, or delete it."
        ) from error
    index = Corpus(run).index()
    return np.setdiff1d(keys, index["prompt"][index["held_out"]])
