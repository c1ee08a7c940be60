"""Open a file's bytes, whether it lies on disk or in an archive, and whether or not it is compressed."""

import bz2
import gzip
import io
import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path, PurePath
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

from specdec.errors import SpecdecError, first_line


def _arrow_codec(codec: str, file: Any) -> Any:
    import pyarrow  # Slow to import, and needed only here.

    return io.BufferedReader(pyarrow.CompressedInputStream(file, codec))


COMPRESSIONS: dict[str, Callable[[Any], Any]] = {
    **{".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".lz4": partial(_arrow_codec, "lz4")},
    ".tgz": gzip.open,
    **dict.fromkeys((".zst", ".zstd"), partial(_arrow_codec, "zstd")),
}
ARCHIVES = {".zip": "zip", ".tar": "tar", ".tgz": "tar"}
DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)
UNREADABLE = (RuntimeError, ValueError, LookupError, AttributeError)
"""What an archive's readers raise for a password, an unknown method, a broken link or a damaged index."""


class File(NamedTuple):
    path: PurePath
    """For a member of an archive, the archive's path continued by the member's."""
    open_stored: Callable[[], Any]
    slow_to_seek: bool = False

    @classmethod
    def on_disk(cls, path: Path) -> "File":
        return cls(path, partial(path.open, "rb"))

    @property
    def extension(self) -> str:
        """The one before that of any compression."""
        compressed = self.path.suffix.lower() in COMPRESSIONS.keys() - ARCHIVES.keys()
        return (self.path.with_suffix("") if compressed else self.path).suffix.lower()

    @contextmanager
    def opened(self, seekable: bool = False) -> Iterator[Any]:
        with explaining_damage(self.path), ExitStack() as stack:
            file = stack.enter_context(self.open_stored())
            if decompress := COMPRESSIONS.get(self.path.suffix.lower()):
                file = stack.enter_context(decompress(file))
            if seekable and (decompress or self.slow_to_seek):
                shutil.copyfileobj(file, copy := stack.enter_context(NamedTemporaryFile()))
                copy.seek(0)
                file = copy
            yield file


@contextmanager
def members(archive: File) -> Iterator[list[File]]:
    """Yield the files in a zip or tar archive. They can be opened until the block ends."""
    import fsspec

    def open_member(name: str) -> Any:
        with explaining_damage(archive.path / name, *UNREADABLE):
            return system.open(name, "rb")

    with ExitStack() as stack:
        # Members take turns, so a compressed tar is unpacked to a temporary file, in which seeking is cheap.
        file = stack.enter_context(archive.opened(seekable=True))
        with explaining_damage(archive.path, *UNREADABLE):
            system = fsspec.filesystem(ARCHIVES[archive.extension], fo=file, skip_instance_cache=True)
            names = sorted(system.find(""))
        # pandas gives the table in `prompts.csv.tar.gz` that same name.
        shown = {archive.path.name: archive.path.name.partition(".tar.")[0]}
        yield [File(archive.path / shown.get(n, n).lstrip("/"), partial(open_member, n), True) for n in names]


@contextmanager
def explaining_damage(path: PurePath, *more: type[Exception]) -> Iterator[None]:
    damage: tuple[type[Exception], ...] = (*DAMAGE, *more)
    try:
        yield
    except SpecdecError:
        raise
    except damage as error:
        if isinstance(error, OSError) and error.strerror:
            raise SpecdecError(f"{path} cannot be read: {error.strerror}. Check the path and permissions.") from error
        raise SpecdecError(
            f"{path} is cut short, damaged or not what its name says: {first_line(error)}. Copy or export it again."
        ) from error
