"""Record the settings that a stage's files were made with, so that only those reuse them."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError
from specdec.prompts.chat import Chat
from specdec.target.info import TargetInfo

NAME = "manifest.json"
WEIGHTS = "target.model (its weights)"
"""The key of the stored setting that identifies the target's weights."""


def target_settings(info: TargetInfo, chat: Chat) -> dict[str, Any]:
    """Return the settings that identify a target: its weights, chat templates and chat options."""
    files = chat.files
    active_templates = [files.plain_template, files.tokenizer.chat_template]
    return {
        WEIGHTS: info.identity,
        "target.model (its chat template)": _text_digest(files.base_template),
        "the chat template of target.adapter or the processor": _text_digest(active_templates),
        "data.chat_options": chat.options,
    }


def _text_digest(value: object) -> str:
    """Return the first 16 hex digits of the SHA-256 of `str(value)`."""
    return hashlib.sha256(str(value).encode()).hexdigest()[:16]


def update_weights_identity(stored: Mapping[str, Any], info: TargetInfo) -> dict[str, Any]:
    """Return a copy of the `stored` settings with the current identifier of the target's weights.

    The stored identifier is replaced only if it names the same weights, perhaps in an older form.
    """
    settings = dict(stored)
    if WEIGHTS in stored and info.has_identity(stored[WEIGHTS]):
        settings[WEIGHTS] = info.identity
    return settings


def differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    """Describe the settings whose stored and current values differ, or return "" if none do.

    A key that `stored` lacks is not compared, so that runs of older releases still resume.
    """
    changed = [key for key in current if key in stored and stored[key] != current[key]]
    return "; ".join(f"{key} was {stored[key]!r} and is now {current[key]!r}" for key in changed)


def require_same(stored: Mapping[str, Any], current: Mapping[str, Any], folder: Path) -> None:
    """Raise `SpecdecError` if the settings that `folder` was made with differ from the current."""
    details = differences(stored, current)
    if details:
        raise SpecdecError(
            f"{folder} was made with other settings: {details}. Restore them, or start a new run "
            "with another --output."
        )
