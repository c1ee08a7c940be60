"""Parse a request's JSON body, at a cost in memory and time that stays near the body's size."""

import codecs
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from pydantic_core import from_json

from specdec.errors import SpecdecError
from specdec.limits import MAX_BODY_TEXT_LENGTH, MAX_BODY_VALUES
from specdec.prompts.reading import MAX_DEPTH

VALUE_SEPARATORS = (b",", b":", b"[", b"{", b"%")
"""Each of these bytes may cost a Python object. The last begins an escape in a data: URL."""
INDENT_WIDTH = 2
"""The characters that a value counts for each level of nesting, since a template may indent it."""
IMAGE_PART_TYPES = ("image_url", "input_image", "image")
IMAGE_SOURCE_KEYS = ("image_url", "image", "url", "source")


def parse_body(data: bytes | bytearray) -> Any:
    """Parse a JSON body, within the limits on its number of values, its depth and its text.

    Raises a `SpecdecError` past a limit, and a `ValueError` for a body that is not JSON.
    """
    if sum(map(data.count, VALUE_SEPARATORS)) > MAX_BODY_VALUES:
        raise SpecdecError(f"The body has more than {MAX_BODY_VALUES:,} values. Send less.")
    if data.startswith(codecs.BOM_UTF8):
        data = data[len(codecs.BOM_UTF8) :]
    body = from_json(data)
    text_length = _estimate_printed_length(body) - sum(map(len, _inline_images(body)))
    if text_length > MAX_BODY_TEXT_LENGTH:
        raise SpecdecError(
            f"The request is far longer than any prompt: it has over {MAX_BODY_TEXT_LENGTH:,} "
            "characters beside its images. Shorten it."
        )
    return body


def _estimate_printed_length(value: Any) -> int:
    """Estimate the characters of a JSON value when printed: its strings and its indentation.

    Raises a `SpecdecError` if it is nested more than `MAX_DEPTH` levels deep.
    """
    length = 0
    level = [value]
    for depth in range(MAX_DEPTH + 1):
        length += INDENT_WIDTH * depth * len(level)
        length += sum(len(item) for item in level if isinstance(item, str))
        level = list(chain.from_iterable(map(_children, level)))
        if not level:
            return length
    raise SpecdecError(f"The body is nested more than {MAX_DEPTH} levels deep. Flatten it.")


def _children(value: Any) -> Iterable[Any]:
    """Return a list's items, or an object's keys and values. Any other value has no children."""
    if isinstance(value, dict):
        return chain(value, value.values())
    return value if isinstance(value, list) else ()


def _inline_images(body: Any) -> Iterator[str]:
    """Yield the ASCII data or URL of each image in a body's messages, in any API's layout."""
    for part in _content_parts(body):
        if part.get("type") not in IMAGE_PART_TYPES:
            continue
        for key in IMAGE_SOURCE_KEYS:
            source = part.get(key)
            if isinstance(source, dict):
                source = source.get("url") or source.get("data")
            if isinstance(source, str) and source.isascii():
                yield source


def _content_parts(body: Any) -> Iterator[dict[str, Any]]:
    """Yield the content parts of a body's messages, skipping whatever is malformed."""
    messages = body.get("messages") if isinstance(body, dict) else None
    for message in _children(messages):
        if isinstance(message, dict):
            parts = _children(message.get("content"))
            yield from (part for part in parts if isinstance(part, dict))
