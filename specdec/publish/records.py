"""The recipe and the report that go with a head, checked for what a card needs of them."""

from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from specdec.errors import SpecdecError, first_line
from specdec.hub import fetch
from specdec.report.model import FORMAT

RECIPE, REPORT = "recipe.yaml", "report.json"


class _Shape(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _Sources(_Shape):
    prompts: str | list[str] = []


class _Hub(_Shape):
    base_model: str | None = None
    license: str | None = None
    data_credit: str | None = None


class _Recipe(_Shape):
    target: dict[str, Any]
    head: dict[str, Any] = {}
    data: _Sources = _Sources()
    eval: _Sources = _Sources()
    hub: _Hub = _Hub()


class _Result(_Shape):
    drafter: str
    prompts: str
    batch_size: int
    draft_tokens: int | Literal["auto"]
    temperature: float
    accept_length: float
    acceptance_rate: float
    acceptance_by_position: list[float]
    tokens_per_second: float
    baseline_tokens_per_second: float
    speedup: float
    exact: Literal[True] = True


class _Environment(_Shape):
    hardware: str
    threads: int
    dtype: str


class _Report(_Shape):
    environment: _Environment
    results: Annotated[list[_Result], Field(min_length=1)]
    training: dict[str, Any] | None = None


def read_records(head: str | Path) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
    """A run keeps them beside its head, and a published head keeps them inside. Either may be absent."""
    folder = fetch(head, [RECIPE, REPORT], "head").resolve()
    if folder.name == "head" and not any((folder / name).is_file() for name in (RECIPE, REPORT)):
        folder = folder.parent
    return _read(folder / RECIPE, _Recipe), _read(folder / REPORT, _Report)


def _read(path: Path, shape: type[_Shape]) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    remedy = "Restore it from a copy, or remove it to publish without."
    try:
        fields = FORMAT.read(path) if path.name == REPORT else yaml.safe_load(path.read_bytes())
        shape.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"])) or "the whole"
        raise SpecdecError(f"{path} is damaged ({where}: {fault['msg']}). {remedy}") from error
    except yaml.YAMLError as error:
        raise SpecdecError(f"{path} is damaged: {first_line(error)}. {remedy}") from error
    return fields
