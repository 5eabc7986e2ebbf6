"""A folder of files, one to a key, that many processes may share. A file appears whole or not at all."""

import hashlib
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from convsmith.runtime.whole_files import UNFINISHED, write_whole
from convsmith.settings import cache_folder

_DIGEST_BYTES = 32
_LOCK_WAIT_S = 10
_ABANDONED_AFTER_S = 3600


def key_of(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:40]


def _statuses(paths: list[Path]) -> Iterator[tuple[Path, os.stat_result]]:
    for path in paths:
        with suppress(OSError):  # another process may have deleted it
            yield path, path.stat()


@dataclass(frozen=True)
class Store:
    """A `sealed` store ends each file with a digest, and takes a file that no longer matches it for missing."""

    name: str
    suffix: str
    sealed: bool = False

    @property
    def folder(self) -> Path:
        return cache_folder() / self.name

    def path(self, key: str) -> Path:
        return self.folder / f"{key}{self.suffix}"

    def files(self) -> list[Path]:
        return sorted(self.folder.glob(f"{'[0-9a-f]' * 40}{self.suffix}"))

    def statuses(self) -> list[tuple[Path, os.stat_result]]:
        return list(_statuses(self.files()))

    def unfinished(self) -> list[Path]:
        """Those being written, and those whose writer was killed."""
        return sorted(self.folder.glob(UNFINISHED))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """For a write that depends on a read. It ends with its process; where it cannot be had, work goes on."""
        from filelock import FileLock

        with ExitStack() as stack:
            with suppress(OSError, NotImplementedError):
                self.folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.folder / ".lock", _LOCK_WAIT_S))
            yield

    def read(self, key: str) -> bytes | None:
        """A Path would intern its name, and Python 3.12 never frees such a string."""
        try:
            with open(f"{self.folder}{os.sep}{key}{self.suffix}", "rb") as file:  # noqa: PTH123
                content = file.read()
        except OSError:
            return None
        if not self.sealed:
            return content
        body, digest = content[:-_DIGEST_BYTES], content[-_DIGEST_BYTES:]
        return body if hashlib.sha256(body).digest() == digest else None

    def write(self, key: str, content: bytes) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        sealed = content + hashlib.sha256(content).digest() if self.sealed else content
        write_whole(self.path(key), sealed, removes_abandoned=False)  # listing a large folder each time would be slow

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
        """Delete abandoned files, and those that were used longest ago until the rest fit the limit."""
        long_ago = time.time() - _ABANDONED_AFTER_S
        unwanted = [path for path, status in _statuses(self.unfinished()) if status.st_mtime < long_ago]
        kept_bytes = 0
        for path, status in sorted(self.statuses(), key=lambda entry: -entry[1].st_mtime):
            kept_bytes += status.st_size
            if kept_bytes > limit_bytes:
                unwanted.append(path)
        for path in unwanted:
            with suppress(OSError):
                path.unlink()
