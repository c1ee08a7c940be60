"""What a stage's files were made from. They are reused only for the same settings."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError
from specdec.prompts.chat import Chat
from specdec.target.info import TargetInfo

NAME = "manifest.json"
WEIGHTS = "target.model (its weights)"


def served_as(info: TargetInfo, chat: Chat) -> dict[str, Any]:
    """What makes answers those of one target."""

    def digest(templates: object) -> str:
        return hashlib.sha256(str(templates).encode()).hexdigest()[:16]

    files = chat.files
    return {
        WEIGHTS: info.identity,
        "target.model (its chat template)": digest(files.base_template),
        "the chat template of target.adapter or the processor": digest(
            [files.plain_template, files.tokenizer.chat_template]
        ),
        "data.chat_options": chat.options,
    }


def knowing_target(stored: Mapping[str, Any], info: TargetInfo) -> dict[str, Any]:
    """Return the `stored` settings with today's name for the target's weights, if they are still the same ones."""
    same = WEIGHTS in stored and info.has_identity(stored[WEIGHTS])
    return {**stored, WEIGHTS: info.identity} if same else dict(stored)


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    """Keys that only a later release knows are not compared, so older runs still resume."""
    changed = [key for key in wanted if key in stored and stored[key] != wanted[key]]
    return "; ".join(f"{key} was {stored[key]!r} and is now {wanted[key]!r}" for key in changed)


def require_same(stored: Mapping[str, Any], wanted: Mapping[str, Any], folder: Path) -> None:
    if details := differences(stored, wanted):
        raise SpecdecError(
            f"{folder} was made with other settings: {details}. Restore them, or start a new run with another --output."
        )
