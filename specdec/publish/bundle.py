"""The folder that is published: the head, its recipe and report with nothing private left, a card and a plot."""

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
from specdec.heads.io import save_head
from specdec.publish import redact
from specdec.publish.card import PLOT, Card, draw_plot
from specdec.publish.engines import ENGINES
from specdec.publish.records import RECIPE, REPORT, read_records, records_folder, results_of
from specdec.publish.source import ExportSource, is_local
from specdec.report.model import FORMAT as REPORT_FORMAT
from specdec.support.formats import write_text
from specdec.support.hub import fetch

log = logging.getLogger(__name__)

CARD = "README.md"
UNKNOWN_LICENSE = "unknown"


@dataclass(frozen=True)
class Bundle:
    """Each of the last three defaults to the key of the same name in the `hub` section of the head's recipe."""

    head: str | Path
    repo: str
    target: str | Path | None = None
    draft_tokens: int | None = None
    allow_pickle: bool = False
    base_model: str | None = None
    license: str | None = None
    data_credit: str | None = None

    def write(self, folder: Path) -> None:
        require_repo_id(self.repo)
        found = ExportSource.find(self.head, self.target, self.allow_pickle)
        recipe, report = read_records(self.head)
        stated = (recipe or {}).get("hub") or {}
        keys = {key: getattr(self, key) or stated.get(key) for key in ("base_model", "license", "data_credit")}
        base_model = keys["base_model"] or (None if is_local(found.info.name) else found.info.name)
        if base_model is None:
            log.warning("The target is a local folder, so the head will name none. Give its Hub id as --base-model.")
        else:
            require_repo_id(base_model)

        head, dtype = found.load()
        origin = redact.public_origin(head.config.specdec, base_model)
        if withheld := head.config.specdec.chat_options.keys() - origin.chat_options.keys():
            log.warning("The chat options %s may hold private text, and are left out.", ", ".join(sorted(withheld)))
        head.config = head.config.model_copy(update={"specdec": origin})
        if refusal := ENGINES["vllm"].refusal(head.config, found.info):
            log.warning("%s will not run this head, and the card says so. %s", ENGINES["vllm"].name, refusal)
        if recipe:
            hub = {key: value for key, value in keys.items() if value}
            recipe = redact.public_recipe(recipe, origin) | ({"hub": hub} if hub else {})
            write_text(folder / RECIPE, yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True))
        results = results_of(report, found.source) if report else []
        if report := redact.public_report(report, results, origin, self.repo) if report and results else None:
            REPORT_FORMAT.write(folder / REPORT, report)
            draw_plot(report["results"], folder / PLOT)
        else:
            log.warning(
                "No %s with the head has figures of these weights, so the card says that it has not been measured.%s",
                *(REPORT, _how_to_measure(self.head)),
            )
        found = replace(found, source=replace(found.source, config=head.config))
        license_ = {"license": keys["license"]} if keys["license"] else _target_license(found.info.name, base_model)
        card = Card(self.repo, found, self.draft_tokens, recipe, report, license_, keys["data_credit"])
        write_text(folder / CARD, card.text())
        save_head(head, folder, dtype)


def _how_to_measure(head: str | Path) -> str:
    if not Path(head).expanduser().is_dir():
        return ""
    command = ["specdec", "eval", "--drafter", str(head), "--json", str(records_folder(head) / REPORT)]
    return f" For figures, first run: {shlex.join(command)}"


def require_repo_id(name: str) -> None:
    try:
        validate_repo_id(name)
        valid = "/" in name
    except HFValidationError:
        valid = False
    if not valid:
        raise SpecdecError(f"'{name}' is not a Hub id. Write OWNER/NAME, in letters, digits, '-', '_' and '.'.")


def _target_license(target: str, base_model: str | None) -> dict[str, Any]:
    """A head holds rows of its target and learns from its answers, so it takes the target's licence."""
    for name in dict.fromkeys([target, base_model or target]):
        try:
            stated = ModelCard.load(fetch(name, [CARD], "target") / CARD, ignore_metadata_errors=True).data.to_dict()
        except (OSError, ValueError, yaml.YAMLError):
            continue
        if stated.get("license"):
            link = str(stated.get("license_link") or "LICENSE")
            if not link.startswith("https://"):
                link = f"https://huggingface.co/{base_model}/blob/main/{link}" if base_model else ""
            custom = {"license_name": stated.get("license_name"), "license_link": link or None}
            return {"license": stated["license"], **(custom if stated["license"] == "other" else {})}
    log.warning("No licence could be read from the target's card, so the head's is unknown. State it with --license.")
    return {"license": UNKNOWN_LICENSE}
