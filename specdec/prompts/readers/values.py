"""Parse lists and objects that are held as text: as JSON, or as pandas and NumPy print them."""

import ast
import json
import re
import warnings
from contextlib import suppress
from itertools import chain, islice, pairwise
from typing import Any

from specdec.errors import SpecdecError, first_line
from specdec.prompts.reading import MAX_DEPTH, MAX_PRINTED_VALUES

TOO_DEEP = (
    f"is nested more than {MAX_DEPTH} levels deep, which no conversation is. Remove that row."
)
TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.+-]+|\S""")
"""One token of a printed value: a quoted string, a word or number, or any other character."""


def parse_json(text: str) -> Any:
    """Parse JSON text, with a limit on its nesting depth.

    Raises `ValueError` for invalid JSON. For too deep a nesting it raises a `SpecdecError`, whose
    message completes a sentence that begins with the row's location.
    """
    try:
        return require_depth(json.loads(text), text)
    except RecursionError as error:
        raise SpecdecError(TOO_DEEP) from error


def require_depth(value: Any, text: str) -> Any:
    """Return `value`, which was parsed from `text`, or raise if it nests deeper than the limit."""
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return value
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for child in chain.from_iterable(children) if isinstance(child, dict | list)]
    if level:
        raise SpecdecError(TOO_DEEP)
    return value


def parse_structured(value: Any) -> Any:
    """Parse a string that starts with `[` or `{` into a list or dict. Return others unchanged.

    The string may be JSON, or a Python or NumPy repr. If it is neither, raises `SpecdecError`.
    """
    if not isinstance(value, str):
        return value
    text = value.strip()
    if not text.startswith(("[", "{")):
        return value
    try:
        return parse_json(text)
    except SpecdecError:
        raise
    except ValueError as error:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            parsed = _parse_repr(text)
            if isinstance(parsed, list | dict):
                return require_depth(parsed, text)
        raise SpecdecError(
            f"has a field that is not valid JSON: {first_line(error)}. Fix or remove it."
        ) from error


def _parse_repr(text: str) -> Any:
    """Parse a value as Python or NumPy prints it, without executing anything.

    NumPy prints a list without commas, so they are put back for Python's own parser.
    """
    max_tokens = 2 * MAX_PRINTED_VALUES
    tokens = [match[0] for match in islice(TOKEN.finditer(text), max_tokens + 1)]
    # NumPy replaces the middle of a long list with an ellipsis.
    if len(tokens) > max_tokens or "..." in tokens:
        raise ValueError
    for index, (token, next_token) in enumerate(pairwise(tokens)):
        if token not in "[{(,:=<" and next_token not in "]})(,:=>":
            tokens[index] += ","
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse("".join(tokens), mode="eval")
        return ast.literal_eval(_ReprToLiterals().visit(tree))


class _ReprToLiterals(ast.NodeTransformer):
    """Replaces the calls and names in a NumPy or pandas repr with literals."""

    def visit_Call(self, node: ast.Call) -> Any:
        """Replace `array([1], dtype=object)` or `np.int64(1)` with its first argument.

        Any other call, such as a date's, becomes its source text.
        """
        if node.args and ast.unparse(node.func).startswith(("array", "np.", "list")):
            return self.visit(node.args[0])
        return ast.Constant(ast.unparse(node))

    def visit_Name(self, node: ast.Name) -> Any:
        """Replace `nan` and `NaT` with None."""
        return ast.Constant(None) if node.id in ("nan", "NaT") else node
