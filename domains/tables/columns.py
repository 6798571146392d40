"""The columns that a table should have, and where its header has them."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from types import MappingProxyType
from typing import NamedTuple

from cbns.domains.data.text import as_name
from cbns.executors.errors import InputError

_log = logging.getLogger("cbns")


class Columns(NamedTuple):
    required: Sequence[str]
    optional: Sequence[str] = ()
    stand_ins: Mapping[str, str] = MappingProxyType({})  # each with the required column that it can replace

    def fit(self, header: Iterable[str]) -> int:
        """How many of the required columns are there."""
        names = {self.stand_ins.get(name, name) for name in map(as_name, header)}
        return sum(as_name(column) in names for column in self.required)

    def find(self, header: Iterable[object], source: object) -> dict[str, int]:
        """The position of each column that is there, whatever its case and spacing."""
        names = [as_name(str(name)) for name in header]
        wanted = {column: as_name(column) for column in (*self.required, *self.optional)}
        others = [name for name in names if name and name not in wanted.values()]
        stand_ins = {n: n for n in names if n in self.stand_ins and self.stand_ins[n] not in names}
        for column, name in (wanted | stand_ins).items():
            if names.count(name) > 1:
                raise InputError(f"{source}: there are {names.count(name)} columns called {column!r}")
            if name in names or column in map(self.stand_ins.get, stand_ins):
                continue
            if column in self.required:
                found = ", ".join(filter(None, names)) or "none"
                raise InputError(f"{source}: the column {column!r} is missing (found: {found})")
            if alike := get_close_matches(name, others, 1, 0.85):
                _log.warning(f"{source}: the column {alike[0]!r} is ignored. Should it be {column!r}?")
        return {column: names.index(name) for column, name in (wanted | stand_ins).items() if name in names}
