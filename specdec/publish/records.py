"""Find and read the recipe and the report that go with a head, and select its card's results."""

import logging
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from specdec.drafters.names import drafter_kind, split_drafter_name
from specdec.drafters.parse import TRAINING_FREE
from specdec.errors import SpecdecError
from specdec.heads.io import HeadSource
from specdec.report.model import FORMAT
from specdec.report.results import LOOPS, OVERLAP
from specdec.report.stored import CardReport, validate_fields
from specdec.support.hub import fetch_head
from specdec.support.yaml_text import parse_yaml

log = logging.getLogger(__name__)

RECIPE = "recipe.yaml"
REPORT = "report.json"
RESOLVED_RECIPE = "recipe.resolved.yaml"
"""The file in which a run saves its recipe if the folder's recipe.yaml is the user's own."""
DAMAGE_REMEDY = "Restore it from a copy, or remove it to publish without."


class _CardPromptKeys(BaseModel):
    """The keys of a recipe's `data` and `eval` sections that a model card reads."""

    prompts: str | list[str] = []


class _CardHubKeys(BaseModel):
    """The keys of a recipe's `hub` section that a model card reads."""

    base_model: str | None = None
    license: str | None = None
    data_credit: str | None = None


class _CardRecipe(BaseModel):
    """The sections of a saved recipe that a model card reads."""

    target: dict[str, Any]
    head: dict[str, Any] = {}
    data: _CardPromptKeys = _CardPromptKeys()
    eval: _CardPromptKeys = _CardPromptKeys()
    hub: _CardHubKeys = _CardHubKeys()


def recipe_file(folder: Path) -> Path:
    """Return the file that has the recipe of the run in `folder`."""
    return folder / (RESOLVED_RECIPE if (folder / RESOLVED_RECIPE).exists() else RECIPE)


def records_folder(head: str | Path) -> Path:
    """Return the folder with a head's recipe and report, downloading them for a Hub id.

    A training run keeps them beside its `head` folder. Any other head keeps them inside its own.
    """
    folder = fetch_head(head, [RECIPE, REPORT]).resolve()
    has_records = any((folder / name).is_file() for name in (RECIPE, REPORT))
    return folder.parent if folder.name == "head" and not has_records else folder


def read_records(head: str | Path) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
    """Return a head's recipe and its report, each as a dict, or as None if its file is missing."""
    folder = records_folder(head)
    return _read_recipe(recipe_file(folder)), _read_report(folder / REPORT)


def card_results(report: dict[str, Any], head: HeadSource) -> list[dict[str, Any]]:
    """Select the results in `report` that may go on the head's model card.

    They must be exact, of this head alone, on prompts that it was not trained on, and of
    completions that do not loop.
    """
    findings = report.get("findings", ())
    looping = {finding["prompts"] for finding in findings if finding["kind"] == LOOPS}
    trained_on = {
        (finding["drafter"], finding["prompts"])
        for finding in findings
        if finding["kind"] == OVERLAP
    }
    selected = []
    for result in _results_of_head(report["results"], head):
        if result["prompts"] in looping or (result["drafter"], result["prompts"]) in trained_on:
            log.info(
                "The figures for %s stay off the card, since the report finds them flattered.",
                result["prompts"],
            )
        elif result.get("exact", True):
            selected.append(result)
    return selected


def _results_of_head(results: list[dict[str, Any]], head: HeadSource) -> list[dict[str, Any]]:
    """Select the results that measured this head alone, by its digest or else by its name."""
    if any(result.get("head_digest") for result in results):
        return [result for result in results if result.get("head_digest") == head.digest]
    drafters = {result["drafter"] for result in results}
    head_names = [
        name
        for name in drafters
        if drafter_kind(name) not in TRAINING_FREE and len(split_drafter_name(name)) == 1
    ]
    head_path = Path(head.name).expanduser().resolve()
    matching = [name for name in head_names if Path(name).expanduser().resolve() == head_path]
    # If the report has a single head, whose path is gone, it is this one, moved or published.
    if not matching and len(head_names) == 1 and not Path(head_names[0]).exists():
        matching = head_names
    return [result for result in results if result["drafter"] in matching]


def _read_recipe(path: Path) -> dict[str, Any] | None:
    """Read a saved recipe and check the keys that a card needs. Return None if it is missing."""
    if not path.is_file():
        return None
    try:
        recipe = parse_yaml(path.read_bytes(), "it", typed=lambda keys: True)
    except SpecdecError as error:
        cause = str(error).partition(". ")[0]
        raise SpecdecError(f"{path} is damaged, since {cause}. {DAMAGE_REMEDY}") from error
    validate_fields(_CardRecipe, recipe, f"{path} is damaged", DAMAGE_REMEDY, strict=True)
    return recipe


def _read_report(path: Path) -> dict[str, Any] | None:
    """Read a saved report and check the keys that a card needs. Return None if it is missing."""
    if not path.is_file():
        return None
    report = FORMAT.read(path)
    validate_fields(CardReport, report, f"{path} is damaged", DAMAGE_REMEDY, strict=True)
    return report
