"""Find a row's images and read them. A row may name only what lies in its own folder, unless the user opts in."""

import base64
import io
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, unquote_to_bytes

from specdec.limits import LARGEST_IMAGE, MOST_IMAGES
from specdec.prompts.messages import Message, Parts, UnusableRow, fields_of, image_parts
from specdec.prompts.readers.values import structured
from specdec.prompts.rows import Prompt
from specdec.support.images import BROKEN, OVERSIZED, BadImage, Image

COLUMNS = ("images", "image", "image_url", "image_path", "decoded_image")
EXTENSIONS = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
MARK = "<image>"
"""Where LLaVA's data sets want an image in a text."""
REMOTE, OUTSIDE, MISSING = "a remote image", "an image outside the prompts' folder", "a missing image"
FETCH_SECONDS = 30
URL_PIECE = re.compile(r".{1,65536}[^%]*", re.DOTALL)
"""Cuts no escape in two. Decoding a long URL whole takes hundreds of bytes for each escape."""


class Access(NamedTuple):
    """Where images may come from, beside the rows themselves."""

    folders: tuple[Path, ...] = ()
    """A relative path is looked for in each."""
    any_file: bool = False
    remote: bool = False


def column_images(row: Any) -> list[Any]:
    """A text counts only if it looks like an image's place, as a column of that name may hold a container's."""
    fields = fields_of(row) if isinstance(row, Mapping) else {}
    for name in (name for name in COLUMNS if name in fields):
        value = structured(fields[name]) if str(fields[name])[:2] in ('["', "['") else fields[name]
        if found := [each for each in (value if isinstance(value, list) else [value]) if _is_image(each)]:
            return found
    return []


def _is_image(value: Any) -> bool:
    if isinstance(value, str):
        text = value.strip().lower()
        return text.startswith(("data:image", "http://", "https://")) or text.endswith(EXTENSIONS)
    named = isinstance(value, Mapping) and not value.keys().isdisjoint(("bytes", "path", "url"))
    return named or isinstance(value, bytes) or hasattr(value, "getexif")


def with_images_read(prompt: Prompt, column: list[Any], access: Access) -> Prompt:
    """The `column` fills the parts that name no image, or else the text's marks, or else opens the first question."""
    messages, spare = prompt.messages, list(column)
    if spare and not any(map(image_parts, messages)):
        messages = _with_slots(messages, len(spare))
    if sum(len(image_parts(message)) for message in messages) > MOST_IMAGES:
        raise UnusableRow(f"more than {MOST_IMAGES} images")

    def read(part: Mapping[str, Any]) -> Mapping[str, Any]:
        if part["type"] != "image":
            return part
        if part["image"] is None and not spare:
            raise UnusableRow(MISSING)
        return {**part, "image": read_image(spare.pop(0) if part["image"] is None else part["image"], access)}

    own = [
        each | {"content": Parts.of(list(map(read, each["content"].parts)))} if image_parts(each) else each
        for each in messages
    ]
    return replace(prompt, messages=own, raw=prompt.raw or False)


def _with_slots(messages: list[Message], count: int) -> list[Message]:
    slot = {"type": "image", "text": "", "image": None}
    first = next((message for message in messages if message["role"] == "user"), messages[-1])
    marked = any(MARK in message["content"] for message in messages if message["role"] == "user")

    def slotted(message: Message) -> Message:
        texts = message["content"].split(MARK) if marked else [""] * count + [str(message["content"])]
        parts = [part for text in texts for part in (slot, {"type": "text", "text": text.strip("\n")})][1:]
        return message | {"content": Parts.of([part for part in parts if part is slot or part["text"]])}

    def takes_images(message: Message) -> bool:
        return message["role"] == "user" and MARK in message["content"] if marked else message is first

    return [slotted(message) if takes_images(message) else message for message in messages]


def read_image(source: Any, access: Access) -> Image:
    try:
        return Image.of(_bytes(source, access))
    except BadImage as reason:
        raise UnusableRow(str(reason)) from reason


def _bytes(source: Any, access: Access) -> bytes:
    if isinstance(source, Mapping):
        if source.get("type") == "base64":  # The Messages API.
            return _bytes(f"data:;base64,{source.get('data')}", access)
        source = source.get("bytes") or source.get("url") or source.get("path")
    if isinstance(source, bytes):
        return source
    if hasattr(source, "getexif"):  # A Hub data set hands out Pillow's images.
        source.convert("RGBA").save(file := io.BytesIO(), "PNG")
        return file.getvalue()
    if not isinstance(source, str | Path):
        raise BadImage(BROKEN)
    text = str(source).strip()
    scheme = text.partition(":")[0].lower()
    if scheme == "data":
        header, _, body = text.partition(",")
        try:
            data = b"".join(unquote_to_bytes(piece[0]) for piece in URL_PIECE.finditer(body))
            if not header.lower().endswith(";base64"):
                return data
            # Clients write both the standard alphabet and the URL-safe one.
            return base64.b64decode(data.translate(bytes.maketrans(b"-_", b"+/")) + b"==")
        except ValueError as error:
            raise BadImage(BROKEN) from error
    if scheme != "file" and "://" in text:
        return _fetched(text, access)
    return _file(unquote(text[len("file://") :]) if scheme == "file" else text, access)


def _file(name: str, access: Access) -> bytes:
    try:
        # Logs that were written on Windows have its separator.
        paths = [Path(name).expanduser()] if access.any_file else [f / name.replace("\\", "/") for f in access.folders]
        roots = [folder.resolve() for folder in access.folders]
        allowed = [path for path in paths if access.any_file or any(map(path.resolve().is_relative_to, roots))]
        if not allowed:
            raise UnusableRow(OUTSIDE)
        with next(path for path in allowed if path.is_file()).open("rb") as file:
            return file.read(LARGEST_IMAGE + 1)
    except (OSError, ValueError, RuntimeError, StopIteration) as error:
        raise UnusableRow(MISSING) from error


def _fetched(url: str, access: Access) -> bytes:
    if not access.remote:
        raise UnusableRow(REMOTE)
    import httpx  # Slow to import, and needed only here.

    data = bytearray()
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=FETCH_SECONDS) as response:
            for chunk in response.raise_for_status().iter_bytes():
                if len(data := data + chunk) > LARGEST_IMAGE:
                    raise BadImage(OVERSIZED)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise UnusableRow(MISSING) from error
    return bytes(data)
