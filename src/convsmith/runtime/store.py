"""A folder of files, one to a key, that many processes may share. A file appears whole or not at all."""

import hashlib
import os
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from convsmith.settings import cache_folder

_DIGEST_BYTES = 32


def key_of(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:40]


def write_whole(path: Path, content: bytes) -> None:
    with whole_file(path) as temporary:
        temporary.write_bytes(content)


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """A temporary name to write under, which is then renamed into place."""
    temporary = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        yield temporary
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            temporary.unlink()


@dataclass(frozen=True)
class Store:
    """A `sealed` store ends each file with a digest, and takes a file that no longer matches it for missing."""

    name: str
    suffix: str
    sealed: bool = False

    def path(self, key: str) -> Path:
        return cache_folder() / self.name / f"{key}{self.suffix}"

    def files(self) -> list[Path]:
        return sorted((cache_folder() / self.name).glob(f"{'[0-9a-f]' * 40}{self.suffix}"))

    def read(self, key: str) -> bytes | None:
        try:
            content = self.path(key).read_bytes()
        except OSError:
            return None
        if not self.sealed:
            return content
        body, digest = content[:-_DIGEST_BYTES], content[-_DIGEST_BYTES:]
        return body if hashlib.sha256(body).digest() == digest else None

    def write(self, key: str, content: bytes) -> None:
        self.path(key).parent.mkdir(parents=True, exist_ok=True)
        write_whole(self.path(key), content + hashlib.sha256(content).digest() if self.sealed else content)

    def offer(self, key: str, content: bytes) -> None:
        """Write if the folder allows it. Work goes on without a cache, only slower."""
        try:
            self.write(key, content)
        except OSError as error:
            message = f"convsmith cannot write to {cache_folder()} ({error.strerror}); set CONVSMITH_CACHE to move it"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def touch(self, key: str) -> None:
        with suppress(OSError):
            os.utime(self.path(key))

    def trim(self, limit_bytes: int) -> None:
        """Delete the files that were used longest ago until the rest fit the limit."""
        entries = []
        for path in self.files():
            with suppress(OSError):  # another process may be trimming too
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
        excess = sum(size for _, size, _ in entries) - limit_bytes
        for _, size, path in sorted(entries):
            if excess <= 0:
                return
            excess -= size
            with suppress(OSError):
                path.unlink()
