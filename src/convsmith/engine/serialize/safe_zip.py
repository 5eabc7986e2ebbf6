"""Zip files, opened only if they unpack to a sane size."""

import io
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from convsmith.errors import Error, ModelError

MAX_UNPACKED_BYTES = 16 << 30
_ANY_RATIO_BYTES, _MAX_RATIO = 256 << 20, 100
# What the readers of zip, JSON and NumPy's formats, and our own unpacking of their contents, raise on damaged data.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)


@contextmanager
def opened(path: Path, kind: str, content: bytes | None = None) -> Iterator[zipfile.ZipFile]:
    """A member never yields more than its stated size, and its checksum is tested as it is read.

    Given the `content`, the path only names it.
    """
    try:
        file = path.open("rb") if content is None else io.BytesIO(content)
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from None
    try:
        with file, zipfile.ZipFile(file) as archive:
            unpacked, packed = sum(member.file_size for member in archive.infolist()), file.seek(0, io.SEEK_END)
            if unpacked > min(max(_ANY_RATIO_BYTES, _MAX_RATIO * packed), MAX_UNPACKED_BYTES):
                raise ModelError(
                    f"{path} has {packed} bytes and unpacks to {unpacked}; the limit is 16 GiB, and past 256 MiB, "
                    f"{_MAX_RATIO} times the file's size"
                )
            yield archive
    except Error:
        raise
    except (*_DAMAGE, OSError) as error:
        raise ModelError(f"{path} is not a whole {kind} ({type(error).__name__}: {error})") from None
