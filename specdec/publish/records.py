"""The recipe and the report that go with a head, checked for what a card needs of them."""

import logging
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from specdec.drafters.load import part_names
from specdec.drafters.parse import TRAINING_FREE, kind_of
from specdec.errors import SpecdecError
from specdec.heads.io import HeadSource
from specdec.report.model import FORMAT, LOOPS, OVERLAP
from specdec.report.stored import CardReport, validated
from specdec.support.hub import fetch
from specdec.support.yaml_text import parse_yaml

log = logging.getLogger(__name__)

RECIPE, REPORT = "recipe.yaml", "report.json"
RESOLVED_RECIPE = "recipe.resolved.yaml"
"""Where a run saves its recipe if the folder's recipe.yaml is the user's own."""


class _Sources(BaseModel):
    prompts: str | list[str] = []


class _Hub(BaseModel):
    base_model: str | None = None
    license: str | None = None
    data_credit: str | None = None


class _Recipe(BaseModel):
    target: dict[str, Any]
    head: dict[str, Any] = {}
    data: _Sources = _Sources()
    eval: _Sources = _Sources()
    hub: _Hub = _Hub()


def recipe_file(folder: Path) -> Path:
    """Return the file that has the recipe of the run in `folder`."""
    return folder / (RESOLVED_RECIPE if (folder / RESOLVED_RECIPE).exists() else RECIPE)


def records_folder(head: str | Path) -> Path:
    """A run keeps them beside its head, and any other head keeps them inside."""
    folder = fetch(head, [RECIPE, REPORT], "head").resolve()
    beside = folder.name == "head" and not any((folder / name).is_file() for name in (RECIPE, REPORT))
    return folder.parent if beside else folder


def read_records(head: str | Path) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
    """Either may be absent."""
    folder = records_folder(head)
    return _read(recipe_file(folder), _Recipe), _read(folder / REPORT, CardReport)


def results_of(report: dict[str, Any], head: HeadSource) -> list[dict[str, Any]]:
    """Select the results for this head's card: exact ones, on unseen prompts, whose answers do not loop."""
    findings = report.get("findings", ())
    looping = {each["prompts"] for each in findings if each["kind"] == LOOPS}
    trained_on = {(each["drafter"], each["prompts"]) for each in findings if each["kind"] == OVERLAP}
    fit = []
    for result in _results_of_head(report["results"], head):
        if result["prompts"] in looping or (result["drafter"], result["prompts"]) in trained_on:
            log.info("The figures for %s stay off the card, since the report finds them flattered.", result["prompts"])
        elif result.get("exact", True):
            fit.append(result)
    return fit


def _results_of_head(results: list[dict[str, Any]], head: HeadSource) -> list[dict[str, Any]]:
    """Select those that measured this head alone. A report that has no digests is judged by its drafters' names."""
    if any(result.get("head_digest") for result in results):
        return [result for result in results if result.get("head_digest") == head.digest]
    names = {result["drafter"] for result in results if kind_of(result["drafter"]) not in TRAINING_FREE}
    heads = [name for name in names if len(part_names(name)) == 1]
    own = [name for name in heads if Path(name).expanduser().resolve() == Path(head.name).expanduser().resolve()]
    # A lone head of another name is this one, moved or published, unless that other one is still there.
    own = own or (heads if len(heads) == 1 and not Path(heads[0]).exists() else [])
    return [result for result in results if result["drafter"] in own]


def _read(path: Path, shape: type[BaseModel]) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    remedy = "Restore it from a copy, or remove it to publish without."
    is_report = path.name == REPORT
    try:
        fields = FORMAT.read(path) if is_report else parse_yaml(path.read_bytes(), "it", typed=lambda keys: True)
    except SpecdecError as error:
        if is_report:
            raise
        raise SpecdecError(f"{path} is damaged, since {str(error).partition('. ')[0]}. {remedy}") from error
    validated(shape, fields, f"{path} is damaged", remedy, strict=True)
    return fields
