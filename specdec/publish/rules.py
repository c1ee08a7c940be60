"""Former names of what is now in `specdec.serving_engines`, until their importers have moved."""

from specdec.serving_engines.rules import Incompatibility as Fault
from specdec.serving_engines.rules import parse_release as ordered
from specdec.serving_engines.vllm import TARGET_HEAD_DIM_SINCE as OWN_HEAD_SIZE_SINCE

__all__ = ["OWN_HEAD_SIZE_SINCE", "Fault", "ordered"]
