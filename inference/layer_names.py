"""Finds the layers that a name or a pattern stands for."""

from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from textwrap import shorten
from typing import NamedTuple

from cbns.executors.errors import InputError

_LONGEST_LIST = 4000  # characters


class Layers(NamedTuple):
    heads: Sequence[str]  # what a prior or a guide is for when no layer is named
    others: Callable[[], Iterable[str]] = tuple  # a model must be built to list them

    def matching(self, given: object) -> list[str]:
        """A head's name is that head alone. Any other module's name is every layer in it."""
        name = str(given).strip()
        if name in self.heads:
            return [name]
        known, pattern = [*dict.fromkeys([*self.heads, *self.others()])], name.lower()
        if pattern in self.heads:
            return [pattern]
        found = [one for one in known if any(fnmatchcase(one.lower(), pattern + end) for end in ("", ".*"))]
        if not found:
            listed = shorten(", ".join(known), _LONGEST_LIST, placeholder=" ...") or "none"
            raise InputError(f"unknown layer {given!r} (known: {listed})")
        return [name] if name in found else found
