"""Find a row's images and load them.

A row may name only files in its own folder, unless the user allows more.
"""

import base64
import io
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, unquote_to_bytes

from specdec.limits import MAX_IMAGE_BYTES, MAX_IMAGES
from specdec.prompts.messages import Message, Parts, UnusableRow, fields_of, image_parts
from specdec.prompts.readers.values import parse_structured
from specdec.prompts.rows import Prompt
from specdec.support.images import BROKEN, OVERSIZED, BadImage, Image

IMAGE_COLUMNS = ("images", "image", "image_url", "image_path", "decoded_image")
IMAGE_EXTENSIONS = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
IMAGE_MARKER = "<image>"
"""The marker with which LLaVA's data sets place an image in a text."""

# The reasons under which skipped rows are counted.
REMOTE_IMAGE = "a remote image"
IMAGE_OUTSIDE_FOLDER = "an image outside the prompts' folder"
MISSING_IMAGE = "a missing image"

DOWNLOAD_TIMEOUT_SECONDS = 30
URL_CHUNK = re.compile(r".{1,65536}[^%]*", re.DOTALL)
"""A chunk of a URL that splits no escape. Decoding it whole takes hundreds of bytes an escape."""


class ImageAccess(NamedTuple):
    """Where images may be loaded from, besides the data that a row itself holds."""

    folders: tuple[Path, ...] = ()
    """The folders whose files may be read. A relative path is looked for in each."""
    any_file: bool = False
    """Whether any local path may be read."""
    remote: bool = False
    """Whether URLs may be downloaded."""


def column_images(row: Any) -> list[Any]:
    """Return the unloaded images in a row's first image column that has any.

    Text counts only if it looks like an image's path or URL, because a column named `image` may
    also name a container image.
    """
    fields = fields_of(row) if isinstance(row, Mapping) else {}
    for name in IMAGE_COLUMNS:
        if name not in fields:
            continue
        value = fields[name]
        if str(value)[:2] in ('["', "['"):
            value = parse_structured(value)
        candidates = value if isinstance(value, list) else [value]
        sources = [source for source in candidates if _is_image_source(source)]
        if sources:
            return sources
    return []


def _is_image_source(value: Any) -> bool:
    """Return whether a cell is an image's path, URL or bytes, a dict of these or a Pillow image."""
    if isinstance(value, str):
        text = value.strip().lower()
        is_url = text.startswith(("data:image", "http://", "https://"))
        return is_url or text.endswith(IMAGE_EXTENSIONS)
    if isinstance(value, Mapping) and not value.keys().isdisjoint(("bytes", "path", "url")):
        return True
    return isinstance(value, bytes) or hasattr(value, "getexif")


def load_prompt_images(prompt: Prompt, column: list[Any], access: ImageAccess) -> Prompt:
    """Return a copy of `prompt` in which every image part holds a loaded `Image`.

    `column` lists the images from the row's image column. They fill the image parts that name no
    image, or else the text's `<image>` markers, or else they open the first user turn. Raises
    `UnusableRow` if an image is missing, corrupt or not allowed by `access`.
    """
    messages = prompt.messages
    unused_sources = list(column)
    if unused_sources and not any(map(image_parts, messages)):
        messages = _insert_image_parts(messages, len(unused_sources))
    if sum(len(image_parts(message)) for message in messages) > MAX_IMAGES:
        raise UnusableRow(f"more than {MAX_IMAGES} images")

    def load_part(part: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return an image part with its image loaded, and any other part unchanged."""
        if part["type"] != "image":
            return part
        source = part["image"]
        if source is None:
            if not unused_sources:
                raise UnusableRow(MISSING_IMAGE)
            source = unused_sources.pop(0)
        return {**part, "image": load_image(source, access)}

    loaded_messages = []
    for message in messages:
        if image_parts(message):
            parts = [load_part(part) for part in message["content"].parts]
            message = message | {"content": Parts.of(parts)}
        loaded_messages.append(message)
    return replace(prompt, messages=loaded_messages, raw=prompt.raw or False)


def _insert_image_parts(messages: list[Message], num_images: int) -> list[Message]:
    """Return the messages with an empty image part in place of each `<image>` in a user turn.

    If there is no such marker, `num_images` parts go at the start of the first user turn.
    """
    user_turns = [message for message in messages if message["role"] == "user"]
    first_turn = user_turns[0] if user_turns else messages[-1]
    has_markers = any(IMAGE_MARKER in message["content"] for message in user_turns)
    result = []
    for message in messages:
        content = message["content"]
        if has_markers and message["role"] == "user" and IMAGE_MARKER in content:
            message = message | {"content": _join_with_image_parts(content.split(IMAGE_MARKER))}
        elif not has_markers and message is first_turn:
            texts = [""] * num_images + [str(content)]
            message = message | {"content": _join_with_image_parts(texts)}
        result.append(message)
    return result


def _join_with_image_parts(texts: list[str]) -> Parts:
    """Return content with an empty image part between each two texts. Empty texts are dropped."""
    parts: list[dict[str, Any]] = []
    for index, text in enumerate(texts):
        if index:
            parts.append({"type": "image", "text": "", "image": None})
        text = text.strip("\n")
        if text:
            parts.append({"type": "text", "text": text})
    return Parts.of(parts)


def load_image(source: Any, access: ImageAccess) -> Image:
    """Load and validate an image from any supported source, or raise `UnusableRow`."""
    try:
        return Image.of(_read_bytes(source, access))
    except BadImage as reason:
        raise UnusableRow(str(reason)) from reason


def _read_bytes(source: Any, access: ImageAccess) -> bytes:
    """Return an image's encoded bytes, from bytes, a path, a URL, a dict or a Pillow image."""
    if isinstance(source, Mapping):
        if source.get("type") == "base64":  # The Messages API.
            return _read_bytes(f"data:;base64,{source.get('data')}", access)
        source = source.get("bytes") or source.get("url") or source.get("path")
    if isinstance(source, bytes):
        return source
    if hasattr(source, "getexif"):  # A Hub data set yields Pillow images.
        buffer = io.BytesIO()
        source.convert("RGBA").save(buffer, "PNG")
        return buffer.getvalue()
    if not isinstance(source, str | Path):
        raise BadImage(BROKEN)
    location = str(source).strip()
    scheme = location.partition(":")[0].lower()
    if scheme == "data":
        return _decode_data_url(location)
    if scheme == "file":
        return _read_local_file(unquote(location[len("file://") :]), access)
    if "://" in location:
        return _download(location, access)
    return _read_local_file(location, access)


def _decode_data_url(url: str) -> bytes:
    """Return the payload of a `data:` URL, or raise `BadImage` if it is malformed."""
    header, _, body = url.partition(",")
    try:
        data = b"".join(unquote_to_bytes(chunk[0]) for chunk in URL_CHUNK.finditer(body))
        if not header.lower().endswith(";base64"):
            return data
        # Clients write both the standard alphabet and the URL-safe one.
        return base64.b64decode(data.translate(bytes.maketrans(b"-_", b"+/")) + b"==")
    except ValueError as error:
        raise BadImage(BROKEN) from error


def _read_local_file(name: str, access: ImageAccess) -> bytes:
    """Read an image file, or raise `UnusableRow` if it is missing or outside the allowed folders.

    Reading stops one byte past the size limit.
    """
    try:
        roots = [folder.resolve() for folder in access.folders]
        if access.any_file:
            allowed = [Path(name).expanduser()]
        else:
            # Logs that were written on Windows have its separator.
            paths = [folder / name.replace("\\", "/") for folder in access.folders]
            allowed = [path for path in paths if any(map(path.resolve().is_relative_to, roots))]
        if not allowed:
            raise UnusableRow(IMAGE_OUTSIDE_FOLDER)
        existing = next(path for path in allowed if path.is_file())
        with existing.open("rb") as file:
            return file.read(MAX_IMAGE_BYTES + 1)
    except (OSError, ValueError, RuntimeError, StopIteration) as error:
        raise UnusableRow(MISSING_IMAGE) from error


def _download(url: str, access: ImageAccess) -> bytes:
    """Download an image up to the size limit. Raise `UnusableRow` if that is barred or fails."""
    if not access.remote:
        raise UnusableRow(REMOTE_IMAGE)
    import httpx  # Slow to import, and needed only here.

    data = bytearray()
    try:
        with httpx.stream(
            "GET", url, follow_redirects=True, timeout=DOWNLOAD_TIMEOUT_SECONDS
        ) as response:
            for chunk in response.raise_for_status().iter_bytes():
                data += chunk
                if len(data) > MAX_IMAGE_BYTES:
                    raise BadImage(OVERSIZED)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise UnusableRow(MISSING_IMAGE) from error
    return bytes(data)
