"""Writes files and folders one process at a time, and so that a failure leaves them as they were."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from cbns.executors.errors import InputError, naming_the_file

_LOCK, _UNFINISHED = ".lock", ".unfinished"


@contextmanager
def sole_writer(target: Path, is_folder: bool = True) -> Iterator[None]:
    """The lock is the operating system's, so a writer that is killed leaves none behind."""
    from filelock import FileLock, Timeout  # slow to import

    real = target.resolve()  # a link has the lock of what it points to
    path = target / _LOCK if is_folder else real.with_name(f".{real.name}{_LOCK}")
    if is_folder and target.exists() and not target.is_dir():
        raise InputError(f"{target}: not a folder")
    made = list(takewhile(lambda folder: not folder.exists(), path.absolute().parents))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        held = FileLock(path, blocking=False).acquire()
    except Timeout:
        raise InputError(
            f"{target}: another process is writing it; wait for that, or choose another"
        ) from None
    except PermissionError as error:
        raise InputError(f"{target}: {error.strerror}") from None
    try:
        with held:
            try:
                yield
            finally:
                with suppress(OSError):  # Windows deletes no open file, and there the library does it
                    path.unlink()
    finally:
        with suppress(OSError):
            for folder in made:
                folder.rmdir()


def write_whole(path: Path, content: bytes, by_way_of: str = ".partial") -> None:
    """The file keeps its old content until the new is all written, under the name `by_way_of`."""
    partial = path.with_name(by_way_of)
    try:
        with naming_the_file(path), partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def claimed(folder: Path, force: bool) -> Iterator[None]:
    """For the one writer of a data folder, which must be empty unless `force`."""
    with sole_writer(folder):
        if not force and any(path.name not in (_LOCK, _UNFINISHED) for path in folder.iterdir()):
            raise InputError(f"{folder}: not an empty folder; use --force to write into it")
        yield


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A place for files, which move to `folder` once all of them are written."""
    stage = folder / _UNFINISHED
    shutil.rmtree(stage, ignore_errors=True)  # a killed process leaves one
    stage.mkdir(parents=True)
    try:
        yield stage
        for path in sorted(stage.rglob("*")):
            target = folder / path.relative_to(stage)
            if path.is_dir():
                target.mkdir(exist_ok=True)
            else:
                shutil.move(path, target)
    except OSError as error:
        error.filename = str(error.filename or stage).replace(str(stage), str(folder))
        raise
    finally:
        shutil.rmtree(stage, ignore_errors=True)
