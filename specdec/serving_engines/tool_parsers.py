"""Choose vLLM's tool-call parser for a target. Without one, vLLM rejects requests with tools."""

from specdec.target.info import TargetInfo
from specdec.target.output_format import find_output_format


def find_tool_parser(info: TargetInfo) -> str | None:
    """Return vLLM's `--tool-call-parser` for the target, or None if it cannot call tools."""
    return find_output_format(info).tool_parser
