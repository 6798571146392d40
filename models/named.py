"""What the built-in priors and guides share: a name, and settings that a run can store."""

import math
from numbers import Real
from types import NoneType
from typing import ClassVar, get_args

import msgspec
from msgspec.structs import fields, force_setattr

from cbns.executors.errors import InputError


class Named(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="name"):
    """Every number is above 0."""

    kind: ClassVar[str]

    def __post_init__(self) -> None:
        for field in fields(self):
            kinds, value = get_args(field.type) or (field.type,), getattr(self, field.name)
            if kinds[0] in (int, float) and not (value is None and NoneType in kinds):
                whole = kinds[0] is int
                value = value.item() if hasattr(value, "item") else value  # a tensor cannot be stored
                if not isinstance(value, Real) or not 0 < float(value) < math.inf or (whole and value % 1):
                    wanted = "a whole number above 0" if whole else "above 0"
                    raise InputError(f"the {self.kind}'s {field.name} must be {wanted}, not {value}")
                force_setattr(self, field.name, kinds[0](value))


class Custom(msgspec.Struct, frozen=True, tag_field="name", tag="custom"):
    """A user's own prior, guide or network. Code is never stored, so `load` must be given it again."""

    called: str

    def __repr__(self) -> str:
        return self.called
