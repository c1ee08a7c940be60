"""Read the licence that a head inherits from its target's model card."""

import logging
from typing import Any

import yaml
from huggingface_hub import ModelCard

from specdec.publish.card import CARD
from specdec.support.hub import fetch

log = logging.getLogger(__name__)

UNKNOWN_LICENSE = "unknown"


def read_target_license(target: str, base_model: str | None) -> dict[str, Any]:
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
