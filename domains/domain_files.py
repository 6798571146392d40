"""A domain as a JSON file."""

import os
from pathlib import Path

import msgspec

from cbns.domains.files import read_json
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError

DOMAIN_FILE = "domain.json"


def as_domain(domain: Domain | str | os.PathLike[str]) -> Domain:
    if isinstance(domain, Domain):
        return domain
    if not isinstance(domain, str | os.PathLike):
        raise InputError(f"domain must be a cbns.Domain or the path of a domain file, not {domain!r}")
    return read_json(Path(domain).expanduser(), Domain)


def write_domain(domain: Domain, path: Path) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(domain)))
