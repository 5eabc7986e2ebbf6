"""Zip files, opened only if they unpack to a sane size."""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from convsmith.errors import Error, ModelError
from convsmith.runtime.compile_pool import usable_cores

MAX_UNPACKED_BYTES = 16 << 30
_ANY_RATIO_BYTES, _MAX_RATIO = 256 << 20, 100
_LARGE_MEMBER_BYTES = 128 << 10
_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends in the lengths of the name and the extra field, which follow it
# What the readers of zip, JSON and NumPy's formats, and our own unpacking of their contents, raise on damaged data.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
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


def all_members(archive: zipfile.ZipFile, path: Path | None) -> dict[str, bytes]:
    """Given the archive's `path`, its large members are read side by side.

    zipfile lets only one thread read at a time, and the weights are most of the time that an engine takes to load.
    """

    def read(member: zipfile.ZipInfo) -> bytes:
        if path is None or member.compress_type != zipfile.ZIP_STORED or member.file_size < _LARGE_MEMBER_BYTES:
            return archive.read(member)
        with path.open("rb") as file:
            file.seek(member.header_offset)
            file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), io.SEEK_CUR)
            data = file.read(member.file_size)
        if (len(data), zlib.crc32(data)) != (member.file_size, member.CRC):
            raise zipfile.BadZipFile(f"Bad CRC-32 for file {member.filename!r}")
        return data

    with ThreadPoolExecutor(usable_cores()) as pool:
        return dict(zip(archive.namelist(), pool.map(read, archive.infolist()), strict=True))
