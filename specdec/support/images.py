"""The images in prompts, kept as their files' original bytes and identified by a digest."""

import base64
import hashlib
import io
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from specdec.errors import SpecdecError
from specdec.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS

ALLOWED_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
"""Pillow knows more formats, but opens some of those by running other programs."""
BROKEN = "a broken image"
OVERSIZED = "an oversized image"


class BadImage(Exception):
    """An image cannot be used. The message is the reason: `BROKEN` or `OVERSIZED`."""


def digest_of(data: bytes) -> str:
    """Return the digest that identifies an image file: the first 32 hex digits of its SHA-256."""
    return hashlib.sha256(data).hexdigest()[:32]


@dataclass(frozen=True)
class Image:
    """An encoded image file. Two images are equal if their digests are."""

    digest: str
    source: bytes | Path = field(compare=False, repr=False)
    """The file's bytes, or its path in a run folder."""

    @classmethod
    def of(cls, data: bytes) -> "Image":
        """Create an image from a file's bytes. Raise `BadImage` if it is broken or too large."""
        image = cls(digest_of(data), data)
        image.decoded()
        return image

    def data(self) -> bytes:
        """Return the file's bytes. Those read from disk are checked against the digest."""
        if isinstance(self.source, bytes):
            return self.source
        if self.source.is_file():
            data = self.source.read_bytes()
            if digest_of(data) == self.digest:
                return data
        raise SpecdecError(
            f"The image {self.source} is missing or damaged. Restore it from a copy."
        )

    def decoded(self) -> Any:
        """Decode to a Pillow image in RGB. Raise `BadImage` if it is broken or too large.

        As in vLLM, the EXIF orientation is applied, and transparent pixels become white.
        """
        import PIL.Image  # Text prompts do not need Pillow.
        import PIL.ImageOps

        data = self.data()
        if len(data) > MAX_IMAGE_BYTES:
            raise BadImage(OVERSIZED)
        try:
            with warnings.catch_warnings(action="ignore"):
                picture = PIL.Image.open(io.BytesIO(data), formats=ALLOWED_FORMATS)
                if picture.width * picture.height > MAX_IMAGE_PIXELS:
                    raise PIL.Image.DecompressionBombError
                upright = PIL.ImageOps.exif_transpose(picture).convert("RGBA")
        except PIL.Image.DecompressionBombError as error:
            raise BadImage(OVERSIZED) from error
        except Exception as error:  # Each format's decoder raises different exceptions.
            raise BadImage(BROKEN) from error
        background = PIL.Image.new("RGBA", upright.size, "white")
        return PIL.Image.alpha_composite(background, upright).convert("RGB")

    def url(self) -> str:
        """Return the image as a base64 `data:` URL."""
        import PIL.Image

        data = self.data()
        mime_type = PIL.Image.open(io.BytesIO(data), formats=ALLOWED_FORMATS).get_format_mimetype()
        return f"data:{mime_type};base64,{base64.b64encode(data).decode()}"


class PlacedImage(NamedTuple):
    """An image with its position in a prompt: `ids[start:end]` spans all its placeholder tokens."""

    image: Image
    options: str
    """The keyword arguments for the target's image processor, as JSON text."""
    start: int
    end: int

    @property
    def identity(self) -> str:
        """Return a string that identifies the image, its processor options and its position.

        Different images have the same placeholder tokens, so a key made of token ids needs it too.
        """
        return f"{self.image.digest} {self.options} {self.start} {self.end}"


class ImagePrompt(list[int]):
    """A prompt's token ids, together with the `images` that its placeholder tokens stand for."""

    def __init__(self, ids: Iterable[int] = (), images: Iterable[PlacedImage] = ()) -> None:
        super().__init__(ids)
        self.images = tuple(images)


def largest_image(images: Iterable[PlacedImage]) -> PlacedImage | None:
    """Return the image that spans the most tokens, or None if there is none."""
    return max(images, key=lambda image: image.end - image.start, default=None)


def images_of(ids: object) -> tuple[PlacedImage, ...]:
    """Return the images of an `ImagePrompt`, or an empty tuple for plain token ids."""
    return ids.images if isinstance(ids, ImagePrompt) else ()


def with_images(ids: Iterable[int], images: Sequence[PlacedImage]) -> list[int]:
    """Return `ids` as an `ImagePrompt` that carries `images`, or a plain list if there are none."""
    return ImagePrompt(ids, images) if images else list(ids)
