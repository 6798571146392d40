"""Writes a data folder so that a failure leaves it as it was."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cbns.executors.errors import InputError

_UNFINISHED = ".unfinished"


def require_empty(folder: Path, force: bool) -> None:
    if force or not folder.exists():
        return
    if folder.is_file() or any(path.name != _UNFINISHED for path in folder.iterdir()):
        raise InputError(f"{folder}: not an empty folder; use --force to write into it")


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A place for files, which move to `folder` once all of them are written."""
    stage, existed = folder / _UNFINISHED, folder.exists()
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
        if not existed and not any(folder.iterdir()):
            folder.rmdir()
