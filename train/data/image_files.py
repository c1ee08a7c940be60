"""Store each of a run's images once, in `samples/images` under its digest. Shards refer to them."""

import json
from collections.abc import Sequence
from pathlib import Path

from specdec.support.formats import atomic_write
from specdec.support.images import Image, PlacedImage

FOLDER = "images"


def _image_folder(shard_path: Path) -> Path:
    """Return the image folder for a shard file, which is in `samples` or in `samples/prompts`."""
    parent = shard_path.parent
    return (parent.parent if parent.name == "prompts" else parent) / FOLDER


def store_image(image: Image, folder: Path) -> Image:
    """Write an image to `folder` unless it is there, and return an `Image` backed by that file."""
    path = folder / image.digest
    if not path.exists():
        with atomic_write(path, private=True) as temporary:
            temporary.write_bytes(image.data())
    return Image(image.digest, path)


def save_images(images: Sequence[PlacedImage], shard_path: Path) -> str:
    """Store a sample's images beside its shard, and return the JSON that refers to them, or ""."""
    references = []
    for placed in images:
        stored = store_image(placed.image, _image_folder(shard_path))
        references.append((stored.digest, *placed[1:]))
    return json.dumps(references) if references else ""


def parse_images(references: str, shard_path: Path) -> tuple[PlacedImage, ...]:
    """Return a sample's images from the JSON of `save_images`, without reading their files."""
    if not references:
        return ()
    folder = _image_folder(shard_path)
    return tuple(
        PlacedImage(Image(digest, folder / Path(digest).name), *placement)
        for digest, *placement in json.loads(references)
    )
