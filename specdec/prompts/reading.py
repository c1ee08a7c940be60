"""The options and limits for reading prompt sources, which `train`, `eval` and `prompts` share."""

import io
import math
from dataclasses import dataclass

from specdec.errors import SpecdecError

FORMATS = ("json", "csv", "tsv", "parquet", "arrow", "xlsx", "text")
ANY_COLUMN = "*"
"""As the last of several columns, this makes a row that has none of them try the usual names."""
MAX_ROW_CHARACTERS = 2**25
"""The longest row, which is eight times the text of a million tokens."""
MAX_ROW_SEPARATORS = 2**22
MAX_PRINTED_VALUES = 2**17
"""The most values in one cell that Python or NumPy printed."""
MAX_DEPTH = 64
"""The deepest nesting of lists and objects in a row."""
MAX_BLANK_LINES = 2**21
"""The most consecutive blank lines. A spreadsheet may be saved with a million empty rows."""
MAX_BLANK_CHARACTERS = 2**26
"""The most characters in consecutive blank lines."""
MAX_ROWS_BEFORE_A_PROMPT = 2**18
"""A file whose first so many rows are all unusable is an error."""


@dataclass(frozen=True)
class Reading:
    """The user's options for how prompt sources are parsed and mixed."""

    column: tuple[str, ...] = ()
    """The prompt is in the first of these columns that a row has. `a.b` looks inside `a`. A number
    counts the columns of a table without a header, from 1."""
    format: str | None = None
    """The format of every file. None goes by each file's extension."""
    encoding: str | None = None
    """The text encoding. None detects UTF-8, UTF-16 or UTF-32."""
    quoting: bool = True
    """Whether a table's quotation marks enclose cells. If not, they are text."""
    raw: bool | None = None
    """Whether text already holds the chat template's markers. None rejects text that seems to."""
    every_turn: bool = False
    """Whether a conversation gives a prompt for each assistant turn, and not only for the last."""
    keep_answers: bool = False
    """Whether each prompt comes with its row's completion. A row without one is then skipped."""
    weights: tuple[float, ...] = ()
    """Each source's share of the mix, which ends when the first source runs out."""
    server_model: str | None = None
    """With `keep_answers`, the name under which a log knows the target, if that is not its own."""
    image_folder: str | None = None
    """A folder in which rows may name image files, besides the folder of their own file."""
    remote_images: bool = False
    """Whether to download the images that rows name by a URL."""

    def __post_init__(self) -> None:
        """Wrap a single column name in a tuple, and validate the format, weights and encoding."""
        if isinstance(self.column, str):
            object.__setattr__(self, "column", (self.column,))
        if self.format not in (None, *FORMATS):
            raise SpecdecError(
                f"The prompt format is '{self.format}'. Use one of: {', '.join(FORMATS)}."
            )
        if not all(0 < weight < math.inf for weight in self.weights):
            raise SpecdecError(
                f"The weights are {list(self.weights)}. Give each source a number above 0."
            )
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError as error:
            raise SpecdecError(
                f"There is no text encoding '{self.encoding}'. Name one such as cp1252."
            ) from error


def option_hint(name: str, value: str | bool) -> str:
    """Return text for an error message on how to set a `Reading` field, by flag and in a recipe.

    For example: "--format csv (in a recipe, data.format: csv)".
    """
    flag = name.replace("_", "-")
    if isinstance(value, str):
        return f"--{flag} {value} (in a recipe, data.{name}: {value})"
    if value:
        return f"--{flag} (in a recipe, data.{name}: true)"
    return f"--no-{flag} (in a recipe, data.{name}: false)"
