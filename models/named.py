"""What the built-in priors and guides share: a name, and settings that a run can store."""

import math
from numbers import Real
from typing import ClassVar

import msgspec
from msgspec.structs import fields, force_setattr

from cbns.executors.errors import InputError


class Named(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="name"):
    """Every number is above 0."""

    kind: ClassVar[str]

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type in (int, float):
                value, whole = getattr(self, field.name), field.type is int
                value = value.item() if hasattr(value, "item") else value  # a tensor cannot be stored
                if not isinstance(value, Real) or not 0 < float(value) < math.inf or (whole and value % 1):
                    wanted = "a whole number above 0" if whole else "above 0"
                    raise InputError(f"the {self.kind}'s {field.name} must be {wanted}, not {value}")
                force_setattr(self, field.name, field.type(value))
