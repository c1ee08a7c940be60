"""Print a figure, and save it at once if `benchmarks.gpu` has named a file for that."""

import json
import os
from pathlib import Path
from typing import Any

FILE_VARIABLE = "SPECDEC_FIGURES"


def append(path: Path, entry: dict[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        print(json.dumps(entry), file=file)


def record(figure: str, value: float | str, unit: str = "") -> None:
    print(f"{figure}: {value if isinstance(value, str) else f'{value:,.2f}'} {unit}".rstrip(), flush=True)
    if path := os.environ.get(FILE_VARIABLE):
        append(Path(path), {"figure": figure, "value": value, "unit": unit})
