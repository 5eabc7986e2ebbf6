"""Writes a file whole or not at all, and never over one that the same job reads."""

import os
import stat
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from convsmith.errors import InvalidProblem

if sys.platform != "win32":  # where a file that is open cannot be deleted, which serves as the lock
    import fcntl

UNFINISHED = f".{'[0-9a-f]' * 32}.partial"


def refuse_to_replace(output: Path, inputs: Iterable[Path]) -> None:
    """Links and other spellings of a path count as that path."""
    for each in inputs if output.is_file() else ():
        if each.is_file() and output.samefile(each):
            raise InvalidProblem(f"writing {output} would replace the input {each}; choose another name")


def write_whole(path: Path, content: bytes, removes_abandoned: bool = True) -> None:
    with whole_file(path, removes_abandoned) as file:
        file.write(content)


@contextmanager
def whole_file(path: Path, removes_abandoned: bool = True) -> Iterator[BinaryIO]:
    """A temporary file, which reaches the disk and then takes the place and the mode of the path's target.

    A pipe or a device is written directly. `removes_abandoned` first deletes the temporary files of killed writers.
    """
    try:
        mode = path.stat().st_mode if path.exists() else None
        if mode is not None and not stat.S_ISREG(mode):
            with path.open("wb") as file:
                yield file
            return
        target = Path(os.path.realpath(path))
        for abandoned in target.parent.glob(UNFINISHED) if removes_abandoned else ():
            with suppress(OSError), abandoned.open("r+b") as file:
                _lock(file, wait=False)
                _close_on_windows(file)
                abandoned.unlink()
        with _temporary(target.parent, mode) as (temporary, file):
            yield file
            file.flush()
            os.fsync(file.fileno())
            _close_on_windows(file)
            temporary.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


@contextmanager
def _temporary(folder: Path, mode: int | None) -> Iterator[tuple[Path, BinaryIO]]:
    """It is locked for as long as its writer lives."""
    while True:
        temporary = folder / f".{uuid.uuid4().hex}.partial"
        temporary.touch(0o666 if mode is None else 0o600, exist_ok=False)
        try:
            with temporary.open("wb") as file:
                with suppress(OSError):  # where nothing can be locked, nothing is swept either
                    _lock(file, wait=True)
                if not temporary.exists():  # another writer swept it before it was locked
                    continue
                if mode is not None:
                    temporary.chmod(stat.S_IMODE(mode))
                yield temporary, file
                return
        finally:
            with suppress(OSError):
                temporary.unlink()


def _lock(file: BinaryIO, wait: bool) -> None:
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def _close_on_windows(file: BinaryIO) -> None:
    if sys.platform == "win32":
        file.close()
