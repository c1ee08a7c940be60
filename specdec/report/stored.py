"""Read a saved report back. Each reader checks only the fields that it uses, so reports of any release open."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from specdec.errors import SpecdecError
from specdec.report.model import FORMAT

Schema = TypeVar("Schema", bound=BaseModel)


class StoredResult(BaseModel):
    """What a comparison needs of a `Result`."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    drafter: str
    prompts: str
    batch_size: int
    draft_tokens: int | Literal["auto"]
    temperature: float
    accept_length: float
    speedup: float | None = None
    as_served: bool = False
    prompt_count: int = 0
    by_prompt: dict[str, Annotated[list[NonNegativeInt], Field(min_length=2, max_length=2)]] = {}
    accept_length_interval: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    accept_length_by_category: dict[str, float] = {}


class StoredReport(BaseModel):
    target: str | None = None
    environment: dict[str, Any] = {}
    results: list[StoredResult]
    acceptance: list[StoredResult] = []

    @property
    def every(self) -> list[StoredResult]:
        return self.results + self.acceptance


class _CardResult(StoredResult):
    speedup: float
    end_to_end_speedup: float
    acceptance_rate: float
    acceptance_by_position: list[float]
    tokens_per_second: float
    baseline_tokens_per_second: float
    options: list[str] = []


class _CardEnvironment(BaseModel):
    hardware: str
    threads: int
    dtype: str


class _CardFinding(BaseModel):
    drafter: str
    prompts: str
    kind: str


class CardReport(BaseModel):
    """What a model card needs of a report."""

    environment: _CardEnvironment
    results: list[_CardResult]
    findings: list[_CardFinding] = []
    training: dict[str, Any] | None = None


def validated(schema: type[Schema], fields: Any, fault: str, remedy: str, strict: bool = False) -> Schema:
    """Check a file's `fields`. The error says `fault`, names the first wrong field, and gives the `remedy`."""
    try:
        return schema.model_validate(fields, strict=strict)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the whole"
        raise SpecdecError(f"{fault} ({place}: {first['msg']}). {remedy}") from error


def read_old_report(name: str | Path) -> StoredReport:
    path, remedy = Path(name).expanduser(), "Give a file that `specdec eval --json` or a training run wrote."
    if not path.is_file():
        raise SpecdecError(f"There is no report {name} to compare with. {remedy}")
    return validated(StoredReport, FORMAT.read(path), f"{name} is not a whole report", remedy)
