"""Operations that a user declares. One function serves training, prediction and the data generator."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, get_args

import msgspec

from cbns.executors.errors import InputError, located, unknown
from cbns.executors.programs import (
    BOOLEAN,
    FOR_GROUPS,
    INTEGER,
    OBJECT,
    SET,
    SIGNATURES,
    VALUE,
    WIDE,
    Signature,
)

_TYPES = (SET, OBJECT, INTEGER, BOOLEAN, VALUE)
_TAKEN = SIGNATURES.keys() - WIDE - FOR_GROUPS.keys()
_MOST_INPUTS = 2  # the interpreter reads the top of its stack, and the value below it
_SPELLINGS = {None: "{operation}", "attribute": "{operation}_{attribute}"}

Takes = Literal["value", "attribute", "relation"]


class Operation(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What `operation` makes. A file holds all of it but the `function`."""

    name: str
    inputs: tuple[str, ...]
    output: str
    takes: Takes | None = None
    needs: tuple[str, ...] = ()
    wording: str = ""
    function: Any = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            msgspec.structs.force_setattr(self, "function", None)
        if not re.fullmatch("[a-z][a-z0-9_]*", self.name) or self.name in _TAKEN:
            raise InputError(f"an operation needs a lower-case name that is not built in, not {self.name!r}")
        with located(f"the operation {self.name!r}"):
            self._validate()

    def _validate(self) -> None:
        for kind in (*self.inputs, self.output):
            if kind not in _TYPES:
                raise unknown("type", kind, _TYPES)
        if len(self.inputs) > _MOST_INPUTS:
            raise InputError(f"expected at most {_MOST_INPUTS} inputs, but got {len(self.inputs)}")
        if self.takes not in (None, *get_args(Takes)):
            raise unknown("kind of argument", self.takes, get_args(Takes))
        if VALUE in (*self.inputs, self.output) and self.takes != "attribute":
            raise InputError("a value belongs to an attribute, so it needs takes='attribute'")
        if wrong := [need for need in self.needs if need != "centres"]:
            raise unknown("need", wrong[0], ["centres"])
        fields = "|".join(["argument", *map(str, range(len(self.inputs)))])
        if re.search("[{}]", re.sub(rf"\{{({fields})\}}", "", self.wording)):
            raise InputError(
                f"its wording may hold only {{argument}} and the inputs' numbers: {self.wording!r}"
            )

    @property
    def signature(self) -> Signature:
        spelling = _SPELLINGS.get(self.takes, "{operation}[{argument}]")
        return Signature(self.inputs, self.output, self.takes, spelling)


def operation(
    *,
    inputs: Sequence[str],
    output: str,
    takes: Takes | None = None,
    needs: Iterable[str] = (),
    wording: str | None = None,
) -> Callable[[Callable], Operation]:
    """Declare an operation for `Domain.with_operations`. Its name is the function's.

    The function gets a batch of scenes and then its inputs, all with one row for each call. On a drawn scene
    every number is 0 or 1. In learning from answers they are probabilities, so write it with sums and
    products. It returns its result, or a pair of the result and the probability that it is defined.

    | type | shape | meaning |
    | --- | --- | --- |
    | `"set"` | `(calls, slots)` | each slot's chance of being a member |
    | `"object"` | `(calls, slots)` | a distribution over the slots |
    | `"boolean"` | `(calls,)` | the chance of yes |
    | `"integer"` | `(calls, slots + 1)` | a distribution over the counts from 0 |
    | `"value"` | `(calls, values)` | a distribution over `domain.values` |

    The scene has `exists` `(calls, slots)`, `attributes` `(calls, slots, values)`, `relations`
    `(calls, relations, slots, slots)` and, if it is needed, `centres` `(calls, slots, 2)`.

    Args:
        inputs: The types of at most two inputs.
        output: The type of the result.
        takes: `"value"`, `"attribute"` or `"relation"`, to make one token for each of the domain's. The
            function then gets `argument=`, which holds each call's position among them.
        needs: `["centres"]` if it reads the objects' centres, which only a free layout has.
        wording: How `generate` words it on a grid, with `{0}` and `{1}` for the inputs and `{argument}` for
            the argument. By default, its name and then those.

    Example:
        ```python
        @cbns.operation(inputs=["set"], output="set", wording="anything but {0}")
        def without(scene, members):
            return scene.exists * (1 - members)

        domain = cbns.SHAPES.with_operations(without)
        ```
    """
    types, wanted = ((given,) if isinstance(given, str) else tuple(given) for given in (inputs, needs))

    def declare(function: Callable) -> Operation:
        name = getattr(function, "__name__", repr(function))
        inputs_said = " and ".join(f"{{{number}}}" for number in range(len(types)))
        usual = " ".join(filter(None, [name.replace("_", " "), takes and "{argument}", inputs_said]))
        return Operation(name, types, output, takes, wanted, wording or usual, function)

    return declare
