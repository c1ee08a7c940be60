"""Images as prompts carry them: a file's own bytes, known by their digest."""

import base64
import hashlib
import io
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from specdec.errors import SpecdecError
from specdec.limits import LARGEST_IMAGE, MOST_PIXELS

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
"""Pillow knows more, and opens some of those by running other programs."""
BROKEN, OVERSIZED = "a broken image", "an oversized image"


class BadImage(Exception):
    """The message is `BROKEN` or `OVERSIZED`."""


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


@dataclass(frozen=True)
class Image:
    digest: str
    source: bytes | Path = field(compare=False, repr=False)
    """Its bytes, or the file in a run folder that has them."""

    @classmethod
    def of(cls, data: bytes) -> "Image":
        """Raises `BadImage`, unless all of it decodes."""
        image = cls(digest_of(data), data)
        image.decoded()
        return image

    def data(self) -> bytes:
        if isinstance(self.source, bytes):
            return self.source
        if not self.source.is_file() or digest_of(data := self.source.read_bytes()) != self.digest:
            raise SpecdecError(f"The image {self.source} is missing or damaged. Restore it from a copy.")
        return data

    def decoded(self) -> Any:
        """Pillow's image in RGB. As in vLLM, it is turned upright, and what is transparent becomes white."""
        import PIL.Image  # Text prompts need none of this.
        import PIL.ImageOps

        if len(data := self.data()) > LARGEST_IMAGE:
            raise BadImage(OVERSIZED)
        try:
            with warnings.catch_warnings(action="ignore"):
                picture = PIL.Image.open(io.BytesIO(data), formats=FORMATS)
                if picture.width * picture.height > MOST_PIXELS:
                    raise PIL.Image.DecompressionBombError
                upright = PIL.ImageOps.exif_transpose(picture).convert("RGBA")
        except PIL.Image.DecompressionBombError as error:
            raise BadImage(OVERSIZED) from error
        except Exception as error:  # Each decoder has errors of its own.
            raise BadImage(BROKEN) from error
        return PIL.Image.alpha_composite(PIL.Image.new("RGBA", upright.size, "white"), upright).convert("RGB")

    def url(self) -> str:
        import PIL.Image

        kind = PIL.Image.open(io.BytesIO(data := self.data()), formats=FORMATS).get_format_mimetype()
        return f"data:{kind};base64,{base64.b64encode(data).decode()}"


class PlacedImage(NamedTuple):
    """An image in a prompt's tokens: from its first placeholder at `start`, up to and with its last."""

    image: Image
    options: str
    """For the target's image processor, as JSON text."""
    start: int
    end: int

    @property
    def identity(self) -> str:
        """Different images have the same token ids, so whatever goes by tokens needs this too."""
        return f"{self.image.digest} {self.options} {self.start} {self.end}"


class ImagePrompt(list[int]):
    """Token ids, some of which stand for images."""

    def __init__(self, ids: Iterable[int] = (), images: Iterable[PlacedImage] = ()) -> None:
        super().__init__(ids)
        self.images = tuple(images)


def largest_image(images: Iterable[PlacedImage]) -> PlacedImage | None:
    return max(images, key=lambda image: image.end - image.start, default=None)


def images_of(ids: object) -> tuple[PlacedImage, ...]:
    return ids.images if isinstance(ids, ImagePrompt) else ()


def with_images(ids: Iterable[int], images: Sequence[PlacedImage]) -> list[int]:
    return ImagePrompt(ids, images) if images else list(ids)
