"""Read what a request allows or demands of tool calls."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from specdec.errors import SpecdecError
from specdec.server.call_readers import ToolSchemas


class ToolChoice(NamedTuple):
    """The tools that a completion may call, and whether it must."""

    tools: list[dict[str, Any]]
    """Empty if calls are not to be parsed."""
    mode: str = "auto"
    """`auto`, `required`, or `named` for a call of the one tool in `tools`."""
    parallel: bool = True

    @property
    def is_forced(self) -> bool:
        """Whether the completion must be a call."""
        return self.mode != "auto"

    @property
    def has_strict_tool(self) -> bool:
        """Whether any function asks for its schema to be enforced."""
        return any(_function_name(tool) and tool["function"].get("strict") for tool in self.tools)

    @property
    def schemas(self) -> ToolSchemas:
        """Each function's `parameters`, by its name."""
        return {
            name: tool["function"].get("parameters")
            for tool in self.tools
            if (name := _function_name(tool))
        }


def read_tool_choice(fields: Mapping[str, Any], tools: list[dict[str, Any]]) -> ToolChoice:
    """Validate a request's `tool_choice` against its `tools`, and add `parallel_tool_calls`."""
    choice = fields.get("tool_choice")
    parallel = fields.get("parallel_tool_calls") is not False
    if "none" in (choice, fields.get("function_call")):
        return ToolChoice([])
    if choice in (None, "auto"):
        return ToolChoice(tools, "auto", parallel)
    if choice == "required":
        if not any(map(_function_name, tools)):
            raise SpecdecError("tool_choice is required, but there are no tools. Send a function.")
        return ToolChoice(tools, "required", parallel)
    name = _function_name(choice)
    if name is None:
        raise SpecdecError(
            'tool_choice is wrong. Give "auto", "none", "required" or '
            '{"type": "function", "function": {"name": NAME}}.'
        )
    named = [tool for tool in tools if _function_name(tool) == name]
    if not named:
        raise SpecdecError(f"tool_choice names {name!r}, which is not in tools. Add it there.")
    return ToolChoice(named, "named", parallel=False)


def _function_name(tool: Any) -> str | None:
    """Return the name under `function` in a tool or a `tool_choice`, or None if it has none."""
    function = tool.get("function") if isinstance(tool, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    return name if isinstance(name, str) and name else None
