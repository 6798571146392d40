"""Text and JSON files, with errors that name the file."""

import os
import re
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from cbns.executors.domain import Domain
from cbns.executors.errors import InputError, located, naming_the_file

Schema = TypeVar("Schema")
Folder = str | os.PathLike[str]

DOMAIN_FILE = "domain.json"
ZIP, OFFICE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_KEYS_SEARCHED = 1_000_000  # bytes
_FORMATS = {
    b"\x89HDF": "an HDF5 file",
    b"PAR1\x15": "a Parquet file",
    b"ARROW1\0": "an Arrow file",
    b"\x93NUMPY": "a NumPy array",
    b"SQLite format 3\0": "an SQLite database",
    b"\x1f\x8b": "a gzip archive",
    b"%PDF-": "a PDF file",
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
    b"{\\rtf": "a Rich Text file",
    ZIP: "a ZIP archive or a workbook",
    OFFICE: "an Office file",
    **{bytes([0x80, protocol]): "a pickle" for protocol in range(2, 6)},
}


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    content = read_bytes(path)
    with located(path):
        return as_text(content)


def as_text(content: bytes) -> str:
    """From Unicode or Windows-1252."""
    import chardet  # most commands decode nothing

    if kind := next((name for start, name in _FORMATS.items() if content.startswith(start)), None):
        raise InputError(f"it is {kind}, which is not read; save its content as text")
    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=[*_ENCODINGS, "cp1252"])
    try:
        return content.decode(found["encoding"] or "utf-8")
    except UnicodeError:
        raise InputError("it is not text in Unicode or Windows-1252; save it as UTF-8") from None


def as_json(content: bytes) -> bytes | str:
    """What `parse_json` takes. ASCII stays as it is, since a copy would double a large file's memory."""
    return content if content.isascii() and b"\0" not in content[:4] else as_text(content)


def read_json(path: Path, schema: type[Schema]) -> Schema:
    content = read_bytes(path)
    with located(path):
        return parse_json(as_json(content), schema)


def parse_json(source: str | bytes, schema: Any, lines: bool = False) -> Any:
    """With `lines`, a list of all the values that follow each other."""
    decoder = _decoder(schema)
    try:
        return decoder.decode_lines(source) if lines else decoder.decode(source)
    except msgspec.ValidationError as error:
        raise InputError(str(error)) from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"malformed JSON ({_fault(source, str(error))})") from None


def _fault(source: str | bytes, message: str) -> str:
    """With the line and the text in place of a byte's number, which an editor does not show."""
    message = message.removeprefix("JSON is malformed: ")
    if not (numbered := re.fullmatch(r"(.*) \(byte (\d+)\)", message)):
        return message
    content, at = source.encode() if isinstance(source, str) else source, int(numbered[2])
    line, text = content.count(b"\n", 0, at) + 1, content[at : at + 20].decode(errors="ignore")
    return f"{numbered[1]}, at {text!r} in line {line:,}"


def parse_records(source: str | bytes, schema: Any, key: str) -> list[Any]:
    """From a list, from an object that has the list under `key`, or from one record on each line."""
    source = _with_keys_in_lower_case(source, [key, *getattr(schema, "__struct_encode_fields__", ())])
    documents = parse_json(source, _listing(schema, key), lines=True)
    if not documents:
        raise InputError("the file is empty")
    lists = [document if isinstance(document, list) else document.records for document in documents]
    if None in lists:
        return parse_json(source, schema, lines=True)
    return [record for records in lists for record in records]


def _with_keys_in_lower_case(source: str | bytes, keys: list[str]) -> str | bytes:
    """Only the start is searched for one that is not, since a file may be very large."""
    pattern = re.compile(f'"({"|".join(map(re.escape, keys))})"(?=\\s*:)'.encode(), re.IGNORECASE)
    start = source[:_KEYS_SEARCHED]
    if all(map(bytes.islower, pattern.findall(start.encode() if isinstance(start, str) else start))):
        return source
    return pattern.sub(lambda key: key[0].lower(), source.encode() if isinstance(source, str) else source)


@cache
def _decoder(schema: Any) -> msgspec.json.Decoder:
    return msgspec.json.Decoder(schema, strict=False)


@cache
def _listing(schema: Any, key: str) -> Any:
    records: Any = list[schema]
    return msgspec.defstruct("File", [("records", records | None, None)], rename={"records": key}) | records


def as_domain(domain: Domain | str | os.PathLike[str]) -> Domain:
    if isinstance(domain, Domain):
        return domain
    if not isinstance(domain, str | os.PathLike):
        raise InputError(f"domain must be a cbns.Domain or the path of a domain file, not {domain!r}")
    return read_json(Path(domain).expanduser(), Domain)


def write_bytes(path: Path, content: bytes) -> None:
    with naming_the_file(path):
        path.write_bytes(content)


def write_domain(domain: Domain, path: Path) -> None:
    write_bytes(path, msgspec.json.format(msgspec.json.encode(domain.as_data())))
