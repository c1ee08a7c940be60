"""Take a drafter's name apart, and refuse a mistyped one. Nothing here imports torch."""

from difflib import get_close_matches
from pathlib import Path

from specdec.errors import SpecdecError
from specdec.support.terminal import did_you_mean

KNOWN_NAMES = ("ngram", "suffix", "model", "skip", "sparse", "synthetic", "mtp", "reference")
"""What a drafter's name begins with, unless it is a folder or a Hub id."""


def drafter_kind(name: str) -> str:
    """Return the part of a drafter's name before the colon, such as `ngram`."""
    return name.partition(":")[0]


def drafter_arguments(name: str) -> list[str]:
    """Return the comma-separated arguments after the colon: a variant or a model, and options."""
    return [word.strip() for word in name.partition(":")[2].split(",") if word.strip()]


def split_drafter_name(name: str) -> list[str]:
    """Split a drafter's name of the form `A+B` into the names of its proposers.

    A folder's name may contain a plus sign too, so the longest existing path counts as one name.
    """
    pieces = name.split("+")
    names = []
    while pieces:
        count = len(pieces)
        while count > 1 and not Path("+".join(pieces[:count]).removeprefix("model:")).is_dir():
            count -= 1
        names.append("+".join(pieces[:count]).strip())
        del pieces[:count]
    if not all(names):
        raise SpecdecError(
            f"The drafter '{name}' has an empty part. Write a mix as A+B, as in HEAD+suffix."
        )
    return names


def require_plausible_drafter(name: str) -> None:
    """Raise if a part of `name` is a near miss of a known name, or a folder that is not there."""
    for part in split_drafter_name(name):
        kind = drafter_kind(part)
        paths = (part, part.rpartition(":")[0] or part)
        if kind in KNOWN_NAMES or any(Path(path).expanduser().exists() for path in paths):
            continue
        if kind.count("/") > 1 or kind.startswith(("/", ".", "~")):
            raise SpecdecError(f"There is no folder {part}. Check the drafter's path.")
        if "/" not in kind and (guesses := get_close_matches(kind.lower(), KNOWN_NAMES, 1, 0.75)):
            raise SpecdecError(f"There is no drafter '{kind}'.{did_you_mean(guesses)}")
