"""A folder with a JSON record and the safetensors file that it names, which one process writes at a time.

The tensors are written first, under a name taken from their contents, and the record is then replaced in one
step. So the folder holds a whole pair, whenever its writer is stopped.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Annotated

import msgspec
import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from cbns.executors.domain import Domain
from cbns.executors.errors import InputError, naming_the_file

Folder = str | os.PathLike[str]
TENSORS = r"(weights|draws)-[0-9a-f]{16}\.safetensors"
TensorFile = Annotated[str, msgspec.Meta(pattern=f"^{TENSORS}$")]


@contextmanager
def sole_writer(target: Path, is_folder: bool = True) -> Iterator[None]:
    """The lock is the operating system's, so a writer that is killed leaves none behind."""
    from filelock import FileLock, Timeout  # slow to import

    path = target / ".lock" if is_folder else target.resolve().with_name(f".{target.name}.lock")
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


def write_pair(
    record: Path, kind: str, tensors: Mapping[str, Tensor], naming: Callable[[str], object]
) -> None:
    """`naming` gives the record's contents, from the name of the file of this `kind` of tensors."""
    content = safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
    name = _named(kind, content)
    text = msgspec.json.format(msgspec.json.encode(naming(name), enc_hook=_without_code)) + b"\n"
    record.parent.mkdir(parents=True, exist_ok=True)
    write_whole(record.with_name(name), content)
    write_whole(record, text)
    for path in record.parent.glob(f"{kind}-*"):
        if path.name != name and re.fullmatch(TENSORS, path.name):
            path.unlink()


def read_tensors(path: Path) -> dict[str, Tensor]:
    kind = path.name.partition("-")[0]
    try:
        content = path.read_bytes()
        if _named(kind, content) != path.name:
            raise InputError(f"{path}: the {kind} are damaged")
        return safetensors.torch.load(content)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except SafetensorError:
        raise InputError(f"{path}: not a safetensors file") from None


def write_whole(path: Path, content: bytes) -> None:
    partial = path.with_name(".partial")
    try:
        with naming_the_file(path), partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def ordered(domain: Domain, order: Sequence[str]) -> Domain:
    """Ids follow the order of the attributes and relations, which a JSON editor need not keep."""
    fields: dict[str, dict] = {"attributes": domain.attributes, "relations": domain.relations}
    in_order = {
        field: {name: named[name] for name in order if name in named} for field, named in fields.items()
    }
    if in_order != fields:
        raise InputError("domain_order does not list the domain's attributes and relations")
    return msgspec.structs.replace(domain, **in_order)


def _named(kind: str, content: bytes) -> str:
    return f"{kind}-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"


def _without_code(value: object) -> None:
    """An operation's function is never stored."""
    if not callable(value):
        raise TypeError(f"{type(value).__name__} cannot be stored")
