"""YAML as people type it, within limits. A value stays the text that was typed, unless it has no schema to read it."""

import re
from collections.abc import Callable
from typing import Any

import yaml

from specdec.errors import SpecdecError

MOST_CHARACTERS, MOST_VALUES, MAX_DEPTH = 2**20, 100_000, 32
TAG = "tag:yaml.org,2002:"
NUMBER = re.compile(r"[-+]?(0|[1-9]\d*)?(\.\d*)?([eE][-+]?\d+)?")
"""YAML 1.1 also takes 0100 as 64 and 1:30 as 90, which nobody means."""

Typed = Callable[[tuple[str, ...]], bool]
"""Given the keys that lead to a value, says whether it is to be read as a number or a truth value if it looks so."""


def parse_yaml(text: str | bytes, what: str, typed: Typed) -> Any:
    """`what` begins the sentence of any error."""
    if len(text) > MOST_CHARACTERS:
        raise SpecdecError(f"{what} has more than {MOST_CHARACTERS:,} characters. Check that it is the right file.")
    try:
        loader = yaml.SafeLoader(text)
        if (root := loader.get_single_node()) is None:
            return None
        _settle(root, what, typed)
        return loader.construct_document(root)
    except RecursionError as error:
        raise _too_deep(what) from error
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SpecdecError(
            f"{what} is not valid YAML{line}: {error.problem}. Correct it; indent with spaces, not tabs."
        ) from error
    except yaml.YAMLError as error:
        raise SpecdecError(f"{what} is not Unicode text. Save it as UTF-8.") from error
    except SpecdecError:
        raise
    except (ValueError, OverflowError) as error:
        raise SpecdecError(f"{what} has a value that cannot be read: {error}. Put it in quotation marks.") from error


def _settle(root: yaml.Node, what: str, typed: Typed) -> None:
    """Visit every value, once for each alias of it: apply the limits, and decide which stay text."""
    waiting: list[tuple[yaml.Node, tuple[str, ...] | None]] = [(root, ())]
    for _ in range(MOST_VALUES):
        if not waiting:
            return
        node, keys = waiting.pop()
        if isinstance(node, yaml.ScalarNode):
            kind = node.tag.removeprefix(TAG)
            plain = kind == "bool" or (kind in ("int", "float") and NUMBER.fullmatch(node.value))
            if kind in ("bool", "int", "float", "timestamp", "value") and not (
                plain and keys is not None and typed(keys)
            ):
                node.tag = TAG + "str"
        elif keys is None or len(keys) > MAX_DEPTH:
            raise _too_deep(what)
        elif isinstance(node, yaml.SequenceNode):
            waiting += [(item, (*keys, "")) for item in node.value]
        else:
            _require_distinct(node)
            waiting += [
                pair for key, item in node.value for pair in ((key, None), (item, (*keys, str(key.value)[:99])))
            ]
    raise SpecdecError(f"{what} has more than {MOST_VALUES:,} values once its aliases are written out. Shorten it.")


def _require_distinct(mapping: yaml.Node) -> None:
    """PyYAML keeps the last of two equal keys, which would silently drop a whole section."""
    seen = set()
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise yaml.MarkedYAMLError(problem="a key is a list or a mapping", problem_mark=key.start_mark)
        if key.value in seen:
            raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' appears twice", problem_mark=key.start_mark)
        seen.add(key.value)


def _too_deep(what: str) -> SpecdecError:
    return SpecdecError(f"{what} is nested more than {MAX_DEPTH} levels deep. Flatten it.")
