"""Response formats that compile, and that llguidance then cannot follow."""


def response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "thing", "schema": schema}}


def _object(properties, **more):
    return {"type": "object", "properties": properties, "additionalProperties": False, **more}


TOO_WIDE = {"anyOf": [_object({f"k{n}": {"type": "null"}}, required=[f"k{n}"]) for n in range(2500)]}
NO_SPACES = {"x-guidance": {"whitespace_flexible": False}}
FAILS_AT_ONCE = response_format(TOO_WIDE)
FAILS_LATE = response_format(_object({"a": {"enum": ["bcd", "bce"]}, "e": TOO_WIDE}, required=["a", "e"], **NO_SPACES))
"""Whatever the target prefers, it fails some tokens into the answer."""
BAD_SCHEMAS = (
    FAILS_AT_ONCE,
    FAILS_LATE,
    response_format({"$ref": "#"}),
    response_format(_object({f"field_{n}": {"type": "integer"} for n in range(600)})),
)
