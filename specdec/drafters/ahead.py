"""Imports that their callers have yet to replace."""

from collections.abc import Sequence

from specdec.drafters.draft_device import DraftDevice
from specdec.drafters.hooks import proposer_statistics

Place = DraftDevice


def hit_rate(parts: Sequence[object]) -> float | None:
    return proposer_statistics(parts).get("hit_rate")
