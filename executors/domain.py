"""A domain: everything that the models and the executor know of a world, as data."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import msgspec
import torch
from jaxtyping import Int
from torch import Tensor

from cbns.executors.declarations import Operation
from cbns.executors.errors import InputError, PastLimit, unknown
from cbns.executors.programs import (
    BOOLEAN,
    EVERYDAY,
    FOR_GROUPS,
    INTEGER,
    OBJECT,
    SET,
    SIGNATURES,
    SIZE,
    VALUE,
    WIDE,
    Program,
    Signature,
    Token,
    postfix,
)

END = 0  # the id that follows a program's last token
MAX_SLOTS = 100
MAX_STEPS = 100
MAX_SIDE = 4096  # of the images that perception sees, in pixels
MAX_ATTRIBUTES, MAX_VALUES, MAX_RELATIONS = 100, 10_000, 100
MAX_DIRECTION = 10_000
# Type names, and the scene's own site names.
_RESERVED = (SET, OBJECT, INTEGER, BOOLEAN, "exists", "centre", "position", "relations", "heatmap")
_MEASURING = {"nearest", "farthest", "central", "between", "half", "looks_largest", "looks_smallest"}
_CLEVR_OPERATIONS = tuple(
    name for name in SIGNATURES if name not in ("find", "shift", "is", *EVERYDAY, *WIDE, *FOR_GROUPS)
)
_MOST_NAMED = 12  # of the numbers in a program, except among boxes
_TABLES = ("groups", "synonyms", "narrower", "swatches")
_SELDOM_SET = ("declared", "max_depth", *_TABLES)


class Grid(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag="grid"):
    """A layout of square cells, each of which holds at most one object.

    A relation is then a step of (columns right, rows up).

    Args:
        rows: The number of cells from top to bottom.
        columns: The number of cells from left to right.
        cell_pixels: The side of one cell, in pixels.

    Example:
        ```python
        layout = cbns.Grid(rows=2, columns=4, cell_pixels=8)
        print(layout.slots, layout.image_size)
        ```
    """

    rows: int
    columns: int
    cell_pixels: int = 10

    @property
    def slots(self) -> int:
        """The number of cells, which is the most objects that a scene can hold."""
        return self.rows * self.columns

    @property
    def image_size(self) -> tuple[int, int]:
        """The (width, height) of an image, in pixels."""
        return self.columns * self.cell_pixels, self.rows * self.cell_pixels


class Free(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag="free"):
    """A layout in which objects lie anywhere in the image.

    A relation is then a direction of (right, away from the viewer).

    Args:
        slots: The most objects that a scene can hold, up to 100.
        image_size: The (width, height) to which images are resized for perception.

    Example:
        ```python
        layout = cbns.Free(slots=8, image_size=(192, 144))
        ```
    """

    slots: int = 24
    image_size: tuple[int, int] = (480, 320)


class Boxes(Free, frozen=True, tag="boxes"):
    """A free layout for photographs of any shape, in which a pretrained detector proposes the objects.

    The domain's first attribute is an object's class. A relation is a direction of (right, up).

    Args:
        slots: The most objects that a scene can hold, up to 100. A sixth are for those that the detector
            misses.
        image_size: The (width, height) at which images are held. The detector sees their own proportions.
        most_counted: The limit of a count, if the detector has one. A higher count is an abstention.

    Example:
        ```python
        pets = cbns.Domain(name="pets", attributes={"class": ["cat", "dog"]}, layout=cbns.Boxes())
        ```
    """

    slots: int = MAX_SLOTS
    image_size: tuple[int, int] = (800, 800)
    most_counted: int | None = None


class Domain(msgspec.Struct, frozen=True, forbid_unknown_fields=True, dict=True):
    """What questions can be about: the objects' attributes, their relations, the operations and a layout.

    The tokens of programs and the possible answers follow from these. `cbns.SHAPES`, `cbns.CLEVR`,
    `cbns.CLEVR_PLUS`, `cbns.CLEVR_WIDE` and `cbns.PHOTOS` are domains.

    Args:
        name: What runs and messages call it.
        attributes: The values of each attribute. Every name is one lower-case word, and is used once.
        relations: The direction of each relation, such as `(-1, 0)` for left. On a grid it is a step in
            cells.
        operations: Those that programs may use: the names of built-in ones, or what `cbns.operation` gives.
            By default, CLEVR's.
        layout: A `Grid`, `Boxes`, or by default `Free`.
        max_steps: The length of the longest program, up to 100.
        declared: Those of `operations` that are your own. It is filled in for you.
        max_depth: The most results that may wait at once in a program. A limit keeps the parser's grammar
            small where operations join answers.
        groups: Wider kinds, such as animal, each with its values of one attribute. `among` selects them.
        synonyms: For `Boxes`, other names of a class or a group, each of any number of words.
        narrower: For `Boxes`, names that fit only some of a class, as "puppy" does. They cannot be counted.
        swatches: For `Boxes`, what pixels of a value look like, as in `{"red": ["#c02020"]}`.

    Example:
        ```python
        buttons = cbns.Domain(
            name="buttons",
            attributes={"pattern": ["plain", "striped"], "color": ["red", "green", "blue"]},
            relations={"left": (-1, 0), "right": (1, 0)},
            layout=cbns.Free(slots=8, image_size=(192, 144)),
        )
        print(buttons.answers)
        ```
    """

    name: str
    attributes: dict[str, Sequence[str]]
    relations: dict[str, tuple[float, float]] = msgspec.field(default_factory=dict)
    operations: Sequence[str] = _CLEVR_OPERATIONS
    layout: Grid | Free | Boxes = Free()
    max_steps: int = 40
    declared: tuple[Operation, ...] = ()  # those of `operations` that are the user's
    max_depth: int | None = None
    groups: dict[str, Sequence[str]] = msgspec.field(default_factory=dict)
    synonyms: dict[str, Sequence[str]] = msgspec.field(default_factory=dict)
    narrower: dict[str, Sequence[str]] = msgspec.field(default_factory=dict)
    swatches: dict[str, Sequence[str]] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        if any(isinstance(names, str) for names in (self.operations, *self.attributes.values())):
            raise InputError("operations, and each attribute's values, are a list of names, not one string")
        layout = msgspec.to_builtins(self.layout, enc_hook=int)  # NumPy's numbers cannot be stored
        msgspec.structs.force_setattr(self, "layout", msgspec.convert(layout, type(self.layout)))
        msgspec.structs.force_setattr(self, "max_steps", int(self.max_steps))
        # One form for each field, so that a domain equals itself after a trip through JSON.
        msgspec.structs.force_setattr(self, "attributes", {k: tuple(v) for k, v in self.attributes.items()})
        relations = {name: (float(x), float(y)) for name, (x, y) in self.relations.items()}
        msgspec.structs.force_setattr(self, "relations", relations)
        for table in _TABLES:
            lists = ((k, (v,) if isinstance(v, str) else tuple(v)) for k, v in getattr(self, table).items())
            msgspec.structs.force_setattr(self, table, dict(sorted(lists)))
        given: list[Any] = list(self.operations)
        declared = {one.name: one for one in (*self.declared, *given) if isinstance(one, Operation)}
        names = tuple(one.name if isinstance(one, Operation) else one for one in given)
        msgspec.structs.force_setattr(self, "operations", names)
        msgspec.structs.force_setattr(self, "declared", tuple(declared[n] for n in declared if n in names))
        self._validate()

    def _validate(self) -> None:
        self._require_within_limits()
        for operation in self.operations:
            if not isinstance(operation, str):
                raise InputError(
                    f"expected an operation's name or what cbns.operation gives, not {operation!r}"
                )
            if operation not in self.signatures:
                raise unknown("operation", operation, self.signatures)
        for declared in self.declared:
            types = (*declared.inputs, declared.output)
            for kind, source in {INTEGER: "count", VALUE: "query"}.items():
                if kind in types and source not in self.operations:
                    raise InputError(
                        f"the operation {declared.name!r} needs {source!r}, which has its answers"
                    )
            if declared.needs and isinstance(self.layout, Grid):
                raise InputError(f"the operation {declared.name!r} needs centres, which a grid has not")
        if "shift" in self.operations and not isinstance(self.layout, Grid):
            raise InputError("the operation 'shift' needs a grid layout")
        if everyday := [name for name in self._built_in if name in EVERYDAY | WIDE]:
            if isinstance(self.layout, Grid) or not {"count", "query"} <= set(self.operations):
                raise InputError(f"the operation {everyday[0]!r} needs a free layout, 'count' and 'query'")
            if re.search("large|small", " ".join(everyday)) and SIZE not in self.attributes:
                raise InputError(f"to compare sizes, a domain needs the attribute {SIZE!r}, smallest first")
        for name, direction in self.relations.items():
            if isinstance(self.layout, Free) and math.hypot(*direction) < 1 / MAX_DIRECTION:
                raise InputError(f"the relation {name!r} needs a direction, such as [-1, 0] for left")
        if not self.attributes or not all(self.attributes.values()):
            raise InputError("a domain needs at least one attribute, and each attribute a value")
        self._validate_names()

    def _validate_names(self) -> None:
        for name, members in self.groups.items():
            if not any(members and set(members) <= set(values) for values in self.attributes.values()):
                raise InputError(f"the group {name!r} must list values of one attribute")
        for name in (*self.synonyms, *self.narrower, *self.swatches):
            if name not in self.attribute_of and name not in self.groups:
                raise unknown("value or group", name, (*self.values, *self.groups))
        for swatch in (swatch for swatches in self.swatches.values() for swatch in swatches):
            if not re.fullmatch("#[0-9a-fA-F]{6}", swatch):
                raise InputError(f"a swatch is written as #c02020 is, not as {swatch!r}")
        names = [*self.attributes, *self.values, *self.relations, *self.groups]
        for name in names:
            if not re.fullmatch(r"\w+", name) or name != name.casefold() or name.isdigit():
                raise InputError(f"the name {name!r} must be one lower-case word; join words with '_'")
        for name, uses in Counter([*names, *self.operations, "yes", "no", "true", "false"]).items():
            if uses > 1 or (name in self.attributes and name in _RESERVED):
                raise InputError(f"the name {name!r} is reserved or used twice")
        if twice := [text for text, uses in Counter(t.text for t in self.tokens).items() if uses > 1]:
            raise InputError(f"two operations are both spelled {twice[0]!r}")

    def with_operations(self, *operations: Operation | str) -> "Domain":
        """This domain with more operations. A model of the result also takes this domain's data.

        Args:
            operations: What `cbns.operation` gives, or the names of built-in operations. One that the domain
                has already takes the place of its namesake.

        Example:
            ```python
            domain = cbns.CLEVR.with_operations("largest", "smallest")
            ```
        """
        declared = [one for one in operations if isinstance(one, Operation)]
        names = (one.name if isinstance(one, Operation) else one for one in operations)
        more: dict[str, Any] = {
            "operations": [*dict.fromkeys([*self.operations, *names])],
            "declared": (*self.declared, *declared),
        }
        return Domain(**msgspec.structs.asdict(self) | more)

    @cached_property
    def signatures(self) -> dict[str, Signature]:
        """The types of each operation's inputs and output, for the built-in and the declared ones."""
        return SIGNATURES | {declared.name: declared.signature for declared in self.declared}

    @property
    def _built_in(self) -> list[str]:
        return [name for name in self.operations if all(name != one.name for one in self.declared)]

    def _require_within_limits(self) -> None:
        layout = self.layout
        cells = msgspec.structs.asdict(layout) if isinstance(layout, Grid) else {}
        ranges = [
            *((f"the grid's {name}", number, 1, MAX_SIDE) for name, number in cells.items()),
            ("the number of slots", layout.slots, 1, MAX_SLOTS),
            *(("each side of image_size", side, 1, MAX_SIDE) for side in layout.image_size),
            ("max_steps", self.max_steps, 1, MAX_STEPS),
            ("max_depth", 1 if self.max_depth is None else self.max_depth, 1, MAX_STEPS),
            ("the number of attributes", len(self.attributes), 0, MAX_ATTRIBUTES),
            ("the number of values", len(self.values), 0, MAX_VALUES),
            ("the number of relations", len(self.relations), 0, MAX_RELATIONS),
            *(
                (f"each number of the relation {name!r}", number, -MAX_DIRECTION, MAX_DIRECTION)
                for name, direction in self.relations.items()
                for number in direction
            ),
        ]
        for name, number, least, most in ranges:
            if not least <= number <= most:
                raise PastLimit(f"{name} must be from {least:,} to the limit of {most:,}, not {number:,}")

    @cached_property
    def values(self) -> tuple[str, ...]:
        """The values of all attributes, in order."""
        return tuple(value for values in self.attributes.values() for value in values)

    @property
    def classes(self) -> Sequence[str]:
        """The values of the first attribute, which among `Boxes` say what an object is."""
        return next(iter(self.attributes.values()))

    @property
    def numbers(self) -> list[str]:
        """Those that a program can name."""
        most = self.layout.slots if isinstance(self.layout, Boxes) else min(self.layout.slots, _MOST_NAMED)
        return list(map(str, range(most + 1)))

    @cached_property
    def attribute_of(self) -> dict[str, str]:
        """The attribute that each value belongs to."""
        return {value: attribute for attribute, values in self.attributes.items() for value in values}

    @cached_property
    def tokens(self) -> tuple[Token, ...]:
        """Every token. The id of `tokens[i]` is i + 1."""
        arguments: dict[str | None, list[tuple[str | None, str]]] = {
            None: [(None, "")],
            "value": list(self.attribute_of.items()),
            "attribute": [(attribute, attribute) for attribute in self.attributes],
            "relation": [(relation, "") for relation in self.relations],
            "number": [(number, "") for number in self.numbers],
            "group": [(group, "") for group in self.groups],
        }
        return tuple(
            Token.of(operation, self.signatures[operation], *argument)
            for operation in self.operations
            for argument in arguments[self.signatures[operation].takes]
        )

    @cached_property
    def answers(self) -> tuple[str, ...]:
        """`no` and `yes`, then the counts if anything counts, then the values if anything queries."""
        counts = range(self.layout.slots + 1) if "count" in self.operations else ()
        return ("no", "yes", *map(str, counts), *(self.values if "query" in self.operations else ()))

    @property
    def measures(self) -> bool:
        """Whether an operation reads the objects' centres."""
        return bool(_MEASURING.intersection(self._built_in)) or any(
            declared.needs for declared in self.declared
        )

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {token.text: number for number, token in enumerate(self.tokens, 1)}

    def token(self, text: str) -> Token:
        """The token that is written so, such as `find[red]`."""
        if text not in self._ids:
            operation = text.partition("[")[0]
            siblings = [known for known in self._ids if known.partition("[")[0] == operation]
            raise unknown("operation", text, siblings or dict.fromkeys(t.split("[")[0] for t in self._ids))
        return self.tokens[self._ids[text] - 1]

    def program(self, source: str | Iterable[str]) -> Program:
        """Read a program.

        Args:
            source: Its printed form, or its tokens' texts in the order in which they run.

        Example:
            ```python
            program = cbns.CLEVR.program("scene.filter_color[red].count")
            print([token.text for token in program])
            ```
        """
        program = Program(map(self.token, postfix(source.casefold()) if isinstance(source, str) else source))
        if len(program) > self.max_steps:
            raise PastLimit(f"the program has {len(program)} steps; the limit is {self.max_steps}")
        if self.max_depth and program.depth > self.max_depth:
            raise PastLimit(
                f"the program keeps {program.depth} results at once; the limit is {self.max_depth}"
            )
        return program

    def encode(self, programs: Iterable[Program | str]) -> Int[Tensor, "programs steps"]:
        """Turn programs into the values that the `program` site takes.

        Args:
            programs: Each is a `Program`, or its printed form.

        Returns:
            A row of `max_steps` token ids for each program, padded with 0.

        Example:
            ```python
            program = data.domain.encode(["is(find[red], find[circle])"] * 8)
            what_if = pyro.poutine.condition(model.predict, {"program": program})(data["val"][:8])
            ```
        """
        rows = [[self._ids[t.text] for t in (self.program(p) if isinstance(p, str) else p)] for p in programs]
        padded = [row + [END] * (self.max_steps - len(row)) for row in rows]
        return torch.tensor(padded, dtype=torch.long).view(-1, self.max_steps)

    def decode(self, ids: Int[Tensor, "steps"]) -> Program:
        """Turn a value of the `program` site back into a program.

        Args:
            ids: One row of token ids. The first 0 ends the program.

        Example:
            ```python
            [ids] = cbns.SHAPES.encode(["is(find[red], find[circle])"])
            print(cbns.SHAPES.decode(ids))
            ```
        """
        numbers = [*ids.tolist(), END]
        return Program(self.tokens[number - 1] for number in numbers[: numbers.index(END)])

    def as_data(self) -> dict[str, Any]:
        """What a file holds of it, which is all but the functions of declared operations."""
        fields = msgspec.to_builtins(self, enc_hook=lambda function: None)
        return {name: value for name, value in fields.items() if value or name not in _SELDOM_SET}

    def matches(self, other: "Domain") -> bool:
        """Whether ids mean the same in both. Unlike `==`, this minds the order of attributes."""
        return msgspec.json.encode(self.as_data()) == msgspec.json.encode(other.as_data())

    def covers(self, other: "Domain") -> bool:
        """Whether it is the other, or the other with more operations and room for them."""
        ours, theirs = self.as_data(), other.as_data()
        if len(self.operations) > len(other.operations):
            ours["name"], ours["operations"] = other.name, self.operations[: len(other.operations)]
            ours["max_steps"] = min(self.max_steps, other.max_steps)
            ours.pop("max_depth", None), theirs.pop("max_depth", None)
            shared = [one for one in ours.pop("declared", ()) if one["name"] in other.operations]
            ours |= {"declared": shared} if shared else {}
        return msgspec.json.encode(ours) == msgspec.json.encode(theirs)
