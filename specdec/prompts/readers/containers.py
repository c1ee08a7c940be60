"""Open a file's bytes, whether it is on disk or in an archive, compressed or not."""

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


def _open_with_arrow(codec: str, file: Any) -> Any:
    """Return a binary stream that decompresses `file` with one of pyarrow's codecs."""
    import pyarrow  # Slow to import, and needed only here.

    return io.BufferedReader(pyarrow.CompressedInputStream(file, codec))


COMPRESSIONS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".lz4": partial(_open_with_arrow, "lz4"),
    ".tgz": gzip.open,
    ".zst": partial(_open_with_arrow, "zstd"),
    ".zstd": partial(_open_with_arrow, "zstd"),
}
"""For each file extension, the function that wraps a binary stream in its decompressor."""
ARCHIVES = {".zip": "zip", ".tar": "tar", ".tgz": "tar"}
"""For each archive extension, the fsspec file system that reads it."""
READ_ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)
"""The exceptions that a truncated, corrupt or unreadable file raises."""
ARCHIVE_ERRORS = (RuntimeError, ValueError, LookupError, AttributeError)
"""What archive readers raise for a password, an unknown method, a broken link or a bad index."""


class File(NamedTuple):
    """A file on disk or in an archive, which can be opened as a stream of decompressed bytes."""

    path: PurePath
    """For a member of an archive, the archive's path joined with the member's."""
    open_stored: Callable[[], Any]
    """Opens the bytes as they are stored, without decompressing them."""
    slow_to_seek: bool = False

    @classmethod
    def on_disk(cls, path: Path) -> "File":
        """Return the `File` for a path on disk, as opposed to a member of an archive."""
        return cls(path, partial(path.open, "rb"))

    @property
    def extension(self) -> str:
        """The lower-case extension without any compression suffix: `.csv` for `a.csv.gz`."""
        compressed = self.path.suffix.lower() in COMPRESSIONS.keys() - ARCHIVES.keys()
        path = self.path.with_suffix("") if compressed else self.path
        return path.suffix.lower()

    @contextmanager
    def opened(self, seekable: bool = False) -> Iterator[Any]:
        """Yield the decompressed binary stream, and report read errors as `SpecdecError`.

        With `seekable`, a stream that cannot seek cheaply is first copied to a temporary file.
        """
        with reporting_read_errors(self.path), ExitStack() as stack:
            file = stack.enter_context(self.open_stored())
            decompress = COMPRESSIONS.get(self.path.suffix.lower())
            if decompress:
                file = stack.enter_context(decompress(file))
            if seekable and (decompress or self.slow_to_seek):
                copy = stack.enter_context(NamedTemporaryFile())
                shutil.copyfileobj(file, copy)
                copy.seek(0)
                file = copy
            yield file


@contextmanager
def open_archive(archive: File) -> Iterator[list[File]]:
    """Yield the files in a zip or tar archive. They can be opened until the block ends."""
    import fsspec

    def open_member(name: str) -> Any:
        with reporting_read_errors(archive.path / name, *ARCHIVE_ERRORS):
            return file_system.open(name, "rb")

    def member(name: str) -> File:
        # pandas gives the table inside `prompts.csv.tar.gz` the archive's own name.
        shown_name = name.partition(".tar.")[0] if name == archive.path.name else name
        path = archive.path / shown_name.lstrip("/")
        return File(path, partial(open_member, name), slow_to_seek=True)

    # Members are read interleaved, so a compressed tar is unpacked to where seeking is cheap.
    with archive.opened(seekable=True) as file:
        with reporting_read_errors(archive.path, *ARCHIVE_ERRORS):
            protocol = ARCHIVES[archive.extension]
            file_system = fsspec.filesystem(protocol, fo=file, skip_instance_cache=True)
            names = sorted(file_system.find(""))
        yield [member(name) for name in names]


@contextmanager
def reporting_read_errors(path: PurePath, *extra_errors: type[Exception]) -> Iterator[None]:
    """Turn I/O and decompression errors, and `extra_errors`, into a `SpecdecError` about `path`."""
    read_errors: tuple[type[Exception], ...] = (*READ_ERRORS, *extra_errors)
    try:
        yield
    except SpecdecError:
        raise
    except read_errors as error:
        if isinstance(error, OSError) and error.strerror:
            raise SpecdecError(
                f"{path} cannot be read: {error.strerror}. Check the path and permissions."
            ) from error
        raise SpecdecError(
            f"{path} is cut short, damaged or not what its name says: {first_line(error)}. "
            "Copy or export it again."
        ) from error
