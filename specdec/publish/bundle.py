"""Write the folder that is published: the head, its redacted recipe and report, and its card."""

import logging
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from specdec.errors import SpecdecError
from specdec.heads.config import HeadConfig, HeadProvenance
from specdec.heads.io import save_head
from specdec.publish import redact
from specdec.publish.card import PLOT, Card, save_acceptance_plot
from specdec.publish.records import RECIPE, REPORT, card_results, read_records, records_folder
from specdec.publish.source import ExportSource
from specdec.report.model import FORMAT as REPORT_FORMAT
from specdec.serving_engines.deployment import is_local
from specdec.serving_engines.registry import default_engine
from specdec.support.formats import write_text
from specdec.support.hub import fetch

log = logging.getLogger(__name__)

CARD = "README.md"
UNKNOWN_LICENSE = "unknown"
HUB_KEYS = ("base_model", "license", "data_credit")
"""The fields of `Bundle` that default to the recipe's key of the same name under `hub`."""


@dataclass(frozen=True)
class Bundle:
    """The files to publish for `head` as the Hub repository `repo`, and the options for them."""

    head: str | Path
    repo: str
    target: str | Path | None = None
    draft_tokens: int | None = None
    allow_pickle: bool = False
    base_model: str | None = None
    """The Hub id to name as the target. It is needed if the target is a local folder."""
    license: str | None = None
    data_credit: str | None = None
    """A line for the card that credits the training prompts."""

    def write(self, folder: Path) -> None:
        """Write the head and its card into `folder`, with any recipe, report and plot."""
        require_repo_id(self.repo)
        source = ExportSource.find(self.head, self.target, self.allow_pickle)
        recipe, report = read_records(self.head)
        recipe_hub = (recipe or {}).get("hub") or {}
        hub = {key: getattr(self, key) or recipe_hub.get(key) for key in HUB_KEYS}
        base_model = _choose_base_model(hub["base_model"], source.info.name)

        head, dtype = source.load()
        head.config = _redact_config(head.config, base_model)
        provenance = head.config.specdec
        engine = default_engine()
        if reason := engine.unsupported_reason(head.config, source.info):
            log.warning("%s will not run this head, and the card says so. %s", engine.name, reason)

        if recipe:
            recipe = redact.public_recipe(recipe, provenance)
            if any(hub.values()):
                recipe["hub"] = {key: value for key, value in hub.items() if value}
            write_text(folder / RECIPE, yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True))
        report = self._write_report(folder, report, source, provenance)

        if hub["license"]:
            license_fields = {"license": hub["license"]}
        else:
            license_fields = _read_target_license(source.info.name, base_model)
        public_source = replace(source, files=replace(source.files, config=head.config))
        card = Card(
            repo=self.repo,
            source=public_source,
            draft_tokens=self.draft_tokens,
            recipe=recipe,
            report=report,
            license=license_fields,
            data_credit=hub["data_credit"],
        )
        write_text(folder / CARD, card.render())
        save_head(head, folder, dtype)

    def _write_report(
        self,
        folder: Path,
        report: dict[str, Any] | None,
        source: ExportSource,
        provenance: HeadProvenance,
    ) -> dict[str, Any] | None:
        """Write the redacted report and its plot into `folder`, and return that report.

        If `report` has no publishable results for this head, this warns and returns None.
        """
        results = card_results(report, source.files) if report else []
        if not report or not results:
            log.warning(
                "No %s with the head has figures of these weights, so the card says that it has "
                "not been measured.%s",
                REPORT,
                _measuring_hint(self.head),
            )
            return None
        public_report = redact.public_report(report, results, provenance, self.repo)
        REPORT_FORMAT.write(folder / REPORT, public_report)
        save_acceptance_plot(public_report["results"], folder / PLOT)
        return public_report


def _choose_base_model(base_model: str | None, target: str) -> str | None:
    """Return the Hub id to name as the target: `base_model`, or else `target` unless it is local.

    It warns if there is none, and raises a `SpecdecError` if the id is malformed.
    """
    if not base_model and is_local(target):
        log.warning(
            "The target is a local folder, so the head will name none. Give its Hub id as "
            "--base-model."
        )
        return None
    require_repo_id(base_model or target)
    return base_model or target


def _redact_config(config: HeadConfig, base_model: str | None) -> HeadConfig:
    """Return the head's config without private text, and warn of any dropped chat options."""
    provenance = redact.public_provenance(config.specdec, base_model)
    withheld = config.specdec.chat_options.keys() - provenance.chat_options.keys()
    if withheld:
        names = ", ".join(sorted(withheld))
        log.warning("The chat options %s may hold private text, and are left out.", names)
    return config.model_copy(update={"specdec": provenance})


def _measuring_hint(head: str | Path) -> str:
    """Return a sentence with the command that measures a local head, or "" for one on the Hub."""
    if not Path(head).expanduser().is_dir():
        return ""
    report_path = records_folder(head) / REPORT
    command = ["specdec", "eval", "--drafter", str(head), "--json", str(report_path)]
    return f" For figures, first run: {shlex.join(command)}"


def require_repo_id(name: str) -> None:
    """Raise a `SpecdecError` unless `name` is a valid Hub id of the form OWNER/NAME."""
    try:
        validate_repo_id(name)
        is_valid = "/" in name
    except HFValidationError:
        is_valid = False
    if not is_valid:
        raise SpecdecError(
            f"'{name}' is not a Hub id. Write OWNER/NAME, in letters, digits, '-', '_' and '.'."
        )


def _read_target_license(target: str, base_model: str | None) -> dict[str, Any]:
    """Return the licence fields in the model card of `target`, or else of `base_model`.

    A head contains rows of its target's weights and learns from its completions, so it inherits
    the licence. If neither card states one, this warns and returns `unknown`.
    """
    for model in dict.fromkeys([target, base_model or target]):
        try:
            card_path = fetch(model, [CARD], "target") / CARD
            metadata = ModelCard.load(card_path, ignore_metadata_errors=True).data.to_dict()
        except (OSError, ValueError, yaml.YAMLError):
            continue
        if metadata.get("license"):
            return _license_fields(metadata, base_model)
    log.warning(
        "No licence could be read from the target's card, so the head's is unknown. State it with "
        "--license."
    )
    return {"license": UNKNOWN_LICENSE}


def _license_fields(metadata: dict[str, Any], base_model: str | None) -> dict[str, Any]:
    """Copy the licence from a card's `metadata`, with a custom one's name and absolute link."""
    if metadata["license"] != "other":
        return {"license": metadata["license"]}
    link = str(metadata.get("license_link") or "LICENSE")
    if not link.startswith("https://"):
        link = f"https://huggingface.co/{base_model}/blob/main/{link}" if base_model else ""
    return {
        "license": "other",
        "license_name": metadata.get("license_name"),
        "license_link": link or None,
    }
