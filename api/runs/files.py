"""A folder with a JSON record and the safetensors file that it names, which one process writes at a time.

The tensors are written first, under a name taken from their contents, and the record is then replaced in one
step. So the folder holds a whole pair, whenever its writer is stopped.
"""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from cbns.domains.data.writing import write_whole
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError

TENSORS = r"(weights|draws)-[0-9a-f]{16}\.safetensors"
TensorFile = Annotated[str, msgspec.Meta(pattern=f"^{TENSORS}$")]


def write_pair(
    record: Path, kind: str, tensors: Mapping[str, Tensor], naming: Callable[[str], object]
) -> None:
    """`naming` gives the record's contents, from the name of the file of this `kind` of tensors."""
    # Cloned, since safetensors refuses tied weights.
    content = safetensors.torch.save(
        {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
    )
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
