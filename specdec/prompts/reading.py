"""How prompt sources are to be read: the options that `train`, `eval` and `prompts` share."""

import io
import math
from dataclasses import dataclass

from specdec.errors import SpecdecError

FORMATS = ("json", "csv", "tsv", "parquet", "arrow", "xlsx", "text")
ANY_COLUMN = "*"
"""As the last of several columns: a row that has none of the others is searched for the usual names."""
MAX_ROW_CHARACTERS = 2**25
"""Eight times the text of a million-token context."""
MAX_ROW_SEPARATORS = 2**22
MAX_PRINTED_VALUES = 2**17
"""In one cell that Python or NumPy printed."""
MAX_DEPTH = 64
MAX_BLANK_LINES, MAX_BLANK_CHARACTERS = 2**21, 2**26
"""In a row. A spreadsheet may be saved with a million empty rows."""
MAX_ROWS_BEFORE_A_PROMPT = 2**18


@dataclass(frozen=True)
class Reading:
    column: tuple[str, ...] = ()
    """Where the prompt is: the first of these that a row has. `a.b` looks inside `a`. A number counts the columns of a
    table without a header, from 1."""
    format: str | None = None
    """None goes by each file's extension."""
    encoding: str | None = None
    """None is UTF-8, UTF-16 or UTF-32."""
    quoting: bool = True
    """Whether a table's quotation marks enclose cells. If not, they are text."""
    raw: bool | None = None
    """Whether text already holds the chat template's markers. None refuses text that seems to."""
    every_turn: bool = False
    """A logged conversation gives a prompt for each assistant turn, not only for the last."""
    keep_answers: bool = False
    """Each prompt comes with the answer that its row holds. One without is skipped."""
    weights: tuple[float, ...] = ()
    """One for each source. The mix keeps these proportions, so it ends with the first source to run out."""
    server_model: str | None = None
    """With `keep_answers`: the name under which a log knows the target, if that is not its own."""
    image_folder: str | None = None
    """Rows may name image files in this folder too, beside those in their own file's."""
    remote_images: bool = False
    """Whether to fetch the images that rows name by a URL."""

    def __post_init__(self) -> None:
        if isinstance(self.column, str):
            object.__setattr__(self, "column", (self.column,))
        if self.format not in (None, *FORMATS):
            raise SpecdecError(f"The prompt format is '{self.format}'. Use one of: {', '.join(FORMATS)}.")
        if not all(0 < weight < math.inf for weight in self.weights):
            raise SpecdecError(f"The weights are {list(self.weights)}. Give each source a number above 0.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError as error:
            raise SpecdecError(f"There is no text encoding '{self.encoding}'. Name one such as cp1252.") from error


def option(name: str, value: str | bool) -> str:
    """How to set a field of `Reading`, for a message that commands and recipes both show."""
    word = name.replace("_", "-")
    flag = f"--{word} {value}" if isinstance(value, str) else f"--{word}" if value else f"--no-{word}"
    return f"{flag} (in a recipe, data.{name}: {value if isinstance(value, str) else str(value).lower()})"
