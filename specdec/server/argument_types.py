"""Give the arguments that a model writes as bare text the types of the tool's JSON schema."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

MAX_SCHEMA_DEPTH = 8
"""References and unions are followed this deep, since a schema may refer to itself."""
TYPE_BY_CLASS = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
TYPE_ALIASES = {
    **dict.fromkeys(("str", "text", "varchar", "char", "enum"), "string"),
    **dict.fromkeys(("int", "int32", "int64", "uint", "long", "short"), "integer"),
    **dict.fromkeys(("float", "float32", "float64", "double"), "number"),
    "bool": "boolean",
}
"""Names that tool definitions use in place of JSON Schema's."""
BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def properties_of(parameters: Any) -> Mapping[str, Any]:
    """Return the schema of each argument in a tool's `parameters`, which may be anything."""
    properties = resolve(parameters, parameters).get("properties")
    return properties if isinstance(properties, Mapping) else {}


def resolve(schema: Any, root: Any) -> Mapping[str, Any]:
    """Follow a schema's `$ref` within `root`. What is no schema gives the empty one."""
    for _ in range(MAX_SCHEMA_DEPTH):
        reference = schema.get("$ref") if isinstance(schema, Mapping) else None
        if not isinstance(reference, str):
            break
        schema = root
        for key in reference.split("/")[1:]:
            schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema if isinstance(schema, Mapping) else {}


def allowed_types(schema: Any, root: Any) -> set[str]:
    """Return the JSON types that a schema names, itself or in its unions. The default is string."""
    types: set[str] = set()
    level = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        resolved = [resolve(each, root) for each in level]
        level = []
        for each in {id(each): each for each in resolved}.values():
            names = [str(name).strip().lower() for name in _as_list(each.get("type"))]
            types.update(TYPE_ALIASES.get(name, name) for name in names)
            values = [each["const"]] if "const" in each else _as_list(each.get("enum"))
            types.update(TYPE_BY_CLASS[type(value)] for value in values)
            for union in ("anyOf", "oneOf", "allOf"):
                level += _as_list(each.get(union))
    return types or {"string"}


def typed_value(text: str, types: set[str]) -> Any:
    """Convert an argument's text to the first of `types` that fits it, in vLLM's order.

    Text that fits none is read as JSON if it can be, and otherwise stays text.
    """
    if "null" in types and text.lower() == "null":
        return None
    with suppress(ValueError):
        if "integer" in types:
            return int(text)
    with suppress(ValueError):
        if "number" in types and math.isfinite(number := float(text)):
            return int(number) if number.is_integer() else number
    if "boolean" in types and text.strip().lower() in BOOLEANS:
        return BOOLEANS[text.strip().lower()]
    if "string" in types and types.isdisjoint(("object", "array", "dict", "list")):
        return text
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return text
    return value


def _as_list(value: Any) -> list[Any]:
    """Return a list as it is, None as an empty list, and any other value as a list of one."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
