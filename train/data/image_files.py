"""A run keeps each image once, in `samples/images`, under its digest. Shards only refer to them."""

import json
from collections.abc import Sequence
from pathlib import Path

from specdec.support.formats import replacing
from specdec.support.images import Image, PlacedImage

FOLDER = "images"


def _folder(shard: Path) -> Path:
    return (shard.parent.parent if shard.parent.name == "prompts" else shard.parent) / FOLDER


def kept(image: Image, folder: Path) -> Image:
    """The same image, as a file in `folder`."""
    if not (path := folder / image.digest).exists():
        with replacing(path, private=True) as scratch:
            scratch.write_bytes(image.data())
    return Image(image.digest, path)


def stored(images: Sequence[PlacedImage], shard: Path) -> str:
    """Write those that the run lacks, and return what the `shard` holds of them."""
    entries = [(kept(each.image, _folder(shard)).digest, *each[1:]) for each in images]
    return json.dumps(entries) if entries else ""


def found(text: str, shard: Path) -> tuple[PlacedImage, ...]:
    entries = json.loads(text) if text else ()
    return tuple(PlacedImage(Image(digest, _folder(shard) / Path(digest).name), *place) for digest, *place in entries)
