"""Lists and objects that are held as text: JSON, or the notation in which pandas and NumPy print them."""

import ast
import json
import re
import warnings
from contextlib import suppress
from itertools import chain, islice, pairwise
from typing import Any

from specdec.errors import SpecdecError, first_line
from specdec.prompts.reading import MAX_DEPTH, MAX_PRINTED_VALUES

TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep, which no conversation is. Remove that row."
TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.+-]+|\S""")


def parse_json(text: str) -> Any:
    """Raises `ValueError` for what is not JSON; for too deep a nesting, the `SpecdecError` that ends a sentence."""
    try:
        return within_depth(json.loads(text), text)
    except RecursionError as error:
        raise SpecdecError(TOO_DEEP) from error


def within_depth(value: Any, text: str) -> Any:
    """Return `value`, which was read from `text`, unless it is nested too deeply."""
    if text.count("[") + text.count("{") > MAX_DEPTH:
        level = [value] if isinstance(value, dict | list) else []
        for _ in range(MAX_DEPTH):
            inner = (item.values() if isinstance(item, dict) else item for item in level)
            level = [item for item in chain.from_iterable(inner) if isinstance(item, dict | list)]
        if level:
            raise SpecdecError(TOO_DEEP)
    return value


def structured(value: Any) -> Any:
    """A list or an object, which a table or a log may hold as text. Other text stays as it is."""
    if not isinstance(value, str) or not (text := value.strip()).startswith(("[", "{")):
        return value
    try:
        return parse_json(text)
    except SpecdecError:
        raise
    except ValueError as error:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            if isinstance(printed := _parse_printed(text), list | dict):
                return within_depth(printed, text)
        raise SpecdecError(f"has a field that is not valid JSON: {first_line(error)}. Mend or remove it.") from error


def _parse_printed(text: str) -> Any:
    """NumPy prints a list without commas. With those put back, Python's own parser reads it; nothing is run."""
    tokens = [match[0] for match in islice(TOKEN.finditer(text), 2 * MAX_PRINTED_VALUES + 1)]
    if len(tokens) > 2 * MAX_PRINTED_VALUES or "..." in tokens:  # NumPy leaves out the middle of a long list.
        raise ValueError
    for index, (token, following) in enumerate(pairwise(tokens)):
        if token not in "[{(,:=<" and following not in "]})(,:=>":
            tokens[index] += ","
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(_AsLiterals().visit(ast.parse("".join(tokens), mode="eval")))


class _AsLiterals(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> Any:
        """`array([1], dtype=object)` and `np.int64(1)` stand for their first argument. A date stays text."""
        if node.args and ast.unparse(node.func).startswith(("array", "np.", "list")):
            return self.visit(node.args[0])
        return ast.Constant(ast.unparse(node))

    def visit_Name(self, node: ast.Name) -> Any:
        return ast.Constant(None) if node.id in ("nan", "NaT") else node
