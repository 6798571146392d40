"""Text and JSON files, with errors that name the file."""

import json
import os
from pathlib import Path
from typing import TypeVar

import msgspec

from cbns.executors.domain import Domain
from cbns.executors.errors import InputError

Schema = TypeVar("Schema")


def read_text(path: Path) -> str:
    return _text(path, _content(path))


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def _text(path: Path, content: bytes) -> str:
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeError:
        raise InputError(f"{path}: not Unicode text; save it as UTF-8") from None


def require_empty(folder: Path, force: bool) -> None:
    if folder.exists() and not force and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder}: not an empty folder; use --force to write into it")


def read_json(path: Path, schema: type[Schema]) -> Schema:
    content = _content(path)
    # Most files need no decoding, which would double the memory that a large one takes.
    text = content if content.isascii() and b"\0" not in content[:4] else _text(path, content)
    del content
    try:
        return parse_json(text, schema)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def parse_json(source: str | bytes, schema: type[Schema]) -> Schema:
    try:
        return msgspec.json.decode(source, type=schema, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(str(error)) from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"malformed JSON ({str(error).removeprefix('JSON is malformed: ')})") from None


DOMAIN_FILE = "domain.json"


def as_domain(domain: Domain | str | os.PathLike[str]) -> Domain:
    if isinstance(domain, Domain):
        return domain
    if not isinstance(domain, str | os.PathLike):
        raise InputError(f"domain must be a cbns.Domain or the path of a domain file, not {domain!r}")
    return read_json(Path(domain).expanduser(), Domain)


def write_domain(domain: Domain, path: Path) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(domain.as_data())))
