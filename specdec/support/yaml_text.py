"""Parse hand-written YAML, with limits on its size and without YAML's guessing of types.

A scalar stays the text that was typed, for a schema to interpret. The caller names the places that
have no schema, where plain numbers and booleans are converted.
"""

import re
from collections.abc import Callable
from typing import Any

import yaml

from specdec.errors import SpecdecError

MAX_YAML_CHARACTERS = 2**20
MAX_VALUES = 100_000
MAX_DEPTH = 32
TAG_PREFIX = "tag:yaml.org,2002:"
GUESSED_TYPES = ("bool", "int", "float", "timestamp", "value")
"""The types that YAML infers from the look of an unquoted scalar."""
DECIMAL_NUMBER = re.compile(r"[-+]?(0|[1-9]\d*)?(\.\d*)?([eE][-+]?\d+)?")
"""Matches an ordinary number. YAML 1.1 also reads 0100 as 64 and 1:30 as 90, which nobody means."""

KeyPath = tuple[str, ...]
"""The keys that lead to a value. A list's item has an empty string as its key."""


def parse_yaml(text: str | bytes, what: str, typed: Callable[[KeyPath], bool]) -> Any:
    """Parse a YAML document, leaving its scalars as strings except where `typed` says otherwise.

    `typed` takes the keys that lead to a value, and returns whether to convert it if it looks like
    a number or a boolean. Nulls are always converted. Invalid or oversized input raises a
    `SpecdecError` whose message begins with `what`, the document's name.
    """
    if len(text) > MAX_YAML_CHARACTERS:
        raise SpecdecError(
            f"{what} has more than {MAX_YAML_CHARACTERS:,} characters. "
            "Check that it is the right file."
        )
    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check_and_retag(root, what, typed)
        return loader.construct_document(root)
    except RecursionError as error:
        raise _too_deep_error(what) from error
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SpecdecError(
            f"{what} is not valid YAML{line}: {error.problem}. "
            "Correct it; indent with spaces, not tabs."
        ) from error
    except yaml.YAMLError as error:
        raise SpecdecError(f"{what} is not Unicode text. Save it as UTF-8.") from error
    except SpecdecError:
        raise
    except (ValueError, OverflowError) as error:
        raise SpecdecError(
            f"{what} has a value that cannot be read: {error}. Put it in quotation marks."
        ) from error


def _check_and_retag(root: yaml.Node, what: str, typed: Callable[[KeyPath], bool]) -> None:
    """Walk a YAML node tree: enforce the limits, and retag the scalars that must stay strings.

    A node counts once for each alias of it, so that aliases cannot multiply past the limits.
    """
    # The path is None for a node that is itself a mapping's key.
    stack: list[tuple[yaml.Node, KeyPath | None]] = [(root, ())]
    for _ in range(MAX_VALUES):
        if not stack:
            return
        node, path = stack.pop()
        if isinstance(node, yaml.ScalarNode):
            _retag_scalar(node, path, typed)
        elif path is None or len(path) > MAX_DEPTH:
            raise _too_deep_error(what)
        elif isinstance(node, yaml.SequenceNode):
            stack += [(item, (*path, "")) for item in node.value]
        else:
            _require_distinct_keys(node)
            for key, value in node.value:
                stack.append((key, None))
                stack.append((value, (*path, str(key.value)[:99])))
    raise SpecdecError(
        f"{what} has more than {MAX_VALUES:,} values once its aliases are written out. Shorten it."
    )


def _retag_scalar(
    node: yaml.ScalarNode, path: KeyPath | None, typed: Callable[[KeyPath], bool]
) -> None:
    """Tag a scalar as a string in place of the type that YAML guessed for it.

    A boolean or an ordinary number keeps its type if `typed(path)` is true. A mapping's key, whose
    `path` is None, never does.
    """
    type_name = node.tag.removeprefix(TAG_PREFIX)
    if type_name not in GUESSED_TYPES:
        return
    is_number = type_name in ("int", "float") and DECIMAL_NUMBER.fullmatch(node.value)
    keeps_type = (type_name == "bool" or is_number) and path is not None and typed(path)
    if not keeps_type:
        node.tag = TAG_PREFIX + "str"


def _require_distinct_keys(mapping: yaml.Node) -> None:
    """Raise a YAML error if a mapping repeats a key, or has a key that is not a scalar.

    PyYAML keeps the last of two equal keys, which would silently drop a whole section.
    """
    seen = set()
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            problem = "a key is a list or a mapping"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        if key.value in seen:
            problem = f"the key '{key.value}' appears twice"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        seen.add(key.value)


def _too_deep_error(what: str) -> SpecdecError:
    """Return the error for the document `what` being nested too deeply."""
    return SpecdecError(f"{what} is nested more than {MAX_DEPTH} levels deep. Flatten it.")
