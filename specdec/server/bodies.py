"""Parse the JSON body of a request, at a cost in memory and time that stays near its size."""

import codecs
from collections.abc import Iterable
from itertools import chain
from typing import Any

from pydantic_core import from_json

from specdec.errors import SpecdecError
from specdec.limits import LONGEST_BODY_TEXT, MOST_BODY_VALUES
from specdec.prompts.reading import MAX_DEPTH

SEPARATORS = (b",", b":", b"[", b"{", b"%")
"""Each may cost a Python object. The last begins an escape in a data: URL."""
INDENT = 2
"""A value counts as so many characters for each level of its nesting, since a template may indent it."""


def parse_body(data: bytes | bytearray) -> Any:
    """Return the body's value. Raises a `SpecdecError` past a limit, and a `ValueError` for what is not JSON."""
    if sum(map(data.count, SEPARATORS)) > MOST_BODY_VALUES:
        raise SpecdecError(f"The body has more than {MOST_BODY_VALUES:,} values. Send less.")
    fields = from_json(data[len(codecs.BOM_UTF8) :] if data.startswith(codecs.BOM_UTF8) else data)
    if _characters(fields) - sum(map(len, _inline_images(fields))) > LONGEST_BODY_TEXT:
        raise SpecdecError(
            f"The request is far longer than any prompt: it has over {LONGEST_BODY_TEXT:,} characters beside its "
            "images. Shorten it."
        )
    return fields


def _characters(value: Any) -> int:
    """Estimate how long a value is when printed."""
    total, level = 0, [value]
    for depth in range(MAX_DEPTH + 1):
        total += INDENT * depth * len(level) + sum(len(item) for item in level if isinstance(item, str))
        level = list(chain.from_iterable(map(_members, level)))
        if not level:
            return total
    raise SpecdecError(f"The body is nested more than {MAX_DEPTH} levels deep. Flatten it.")


def _members(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return chain(value, value.values())
    return value if isinstance(value, list) else ()


def _inline_images(fields: Any) -> list[str]:
    """Return the encoded data in the image parts of the messages, in any API's layout."""
    messages = fields.get("messages") if isinstance(fields, dict) else None
    contents = (message.get("content") for message in _members(messages) if isinstance(message, dict))
    parts = (part for content in contents for part in _members(content) if isinstance(part, dict))
    images = (part for part in parts if part.get("type") in ("image_url", "input_image", "image"))
    sources = (image.get(key) for image in images for key in ("image_url", "image", "url", "source"))
    texts = (source.get("url") or source.get("data") if isinstance(source, dict) else source for source in sources)
    return [text for text in texts if isinstance(text, str) and text.isascii()]
