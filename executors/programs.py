"""Programs: typed operations in postfix order, and their printed form."""

import re
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

from cbns.executors.errors import InputError

SET, OBJECT, INTEGER, BOOLEAN = "set", "object", "integer", "boolean"
VALUE = "value"  # in a signature, stands for the type of one attribute's values


class Signature(NamedTuple):
    inputs: tuple[str, ...]
    output: str
    takes: Literal["value", "attribute", "relation", "number", "group"] | None = None
    spelling: str = "{operation}"


SIGNATURES = {
    "scene": Signature((), SET),
    "find": Signature((), SET, "value", "find[{argument}]"),
    "filter": Signature((SET,), SET, "value", "filter_{attribute}[{argument}]"),
    "unique": Signature((SET,), OBJECT),
    "relate": Signature((OBJECT,), SET, "relation", "relate[{argument}]"),
    "shift": Signature((SET,), SET, "relation", "shift[{argument}]"),
    "same": Signature((OBJECT,), SET, "attribute", "same_{attribute}"),
    "union": Signature((SET, SET), SET),
    "intersect": Signature((SET, SET), SET),
    "count": Signature((SET,), INTEGER),
    "exist": Signature((SET,), BOOLEAN),
    "is": Signature((SET, SET), BOOLEAN),
    "query": Signature((OBJECT,), VALUE, "attribute", "query_{attribute}"),
    "equal": Signature((VALUE, VALUE), BOOLEAN, "attribute", "equal_{attribute}"),
    "equal_integer": Signature((INTEGER, INTEGER), BOOLEAN),
    "less_than": Signature((INTEGER, INTEGER), BOOLEAN),
    "greater_than": Signature((INTEGER, INTEGER), BOOLEAN),
}
# What people ask for and CLEVR lacks. None takes an object and a set, or the grammar would have a state for
# every order of the two.
EVERYDAY = {
    "outermost": Signature((SET,), SET, "relation", "outermost[{argument}]"),
    "largest": Signature((SET,), SET),
    "smallest": Signature((SET,), SET),
    "larger": Signature((OBJECT, OBJECT), BOOLEAN),
    "smaller": Signature((OBJECT, OBJECT), BOOLEAN),
    "nearest": Signature((SET, SET), SET),
    "farthest": Signature((SET, SET), SET),
    "central": Signature((SET,), SET),
    "between": Signature((SET,), SET),
    "others": Signature((SET,), SET),
    "alike": Signature((SET,), SET, "attribute", "alike_{attribute}"),
    "odd": Signature((SET,), SET, "attribute", "odd_{attribute}"),
    "all": Signature((SET, SET), BOOLEAN),
    "all_same": Signature((SET,), BOOLEAN, "attribute", "all_same_{attribute}"),
    "commonest": Signature((SET,), VALUE, "attribute", "commonest_{attribute}"),
    "kinds": Signature((SET,), INTEGER, "attribute", "kinds_{attribute}"),
    "unexpressed": Signature((SET,), SET),
}
# What ordinary questions also need. A user's operation may take one of these names.
WIDE = {
    "number": Signature((), INTEGER, "number", "number[{argument}]"),
    **dict.fromkeys(("plus", "minus", "difference"), Signature((INTEGER, INTEGER), INTEGER)),
    **dict.fromkeys(("at_least", "at_most"), Signature((INTEGER, INTEGER), BOOLEAN)),
    "not": Signature((BOOLEAN,), BOOLEAN),
    **dict.fromkeys(("and", "or"), Signature((BOOLEAN, BOOLEAN), BOOLEAN)),
    **dict.fromkeys(("most", "only"), Signature((SET, SET), BOOLEAN)),
    "exclude": Signature((SET,), SET, "value", "exclude_{attribute}[{argument}]"),
    "except": Signature((SET, SET), SET),
    "unlike": Signature((OBJECT,), SET, "attribute", "unlike_{attribute}"),
    "matching": Signature((SET,), SET, "attribute", "matching_{attribute}"),
    **dict.fromkeys(("larger_than", "smaller_than"), Signature((OBJECT,), SET)),
    **dict.fromkeys(("looks_largest", "looks_smallest"), Signature((SET,), SET)),
    **dict.fromkeys(
        ("past_all", "past_any", "skip", "half"),
        Signature((SET,), SET, "relation", "{operation}[{argument}]"),
    ),
    **dict.fromkeys(
        ("shared", "rarest", "missing"), Signature((SET,), VALUE, "attribute", "{operation}_{attribute}")
    ),
}
FOR_GROUPS = {"among": Signature((SET,), SET, "group", "among[{argument}]")}  # so may a user's operation
SIGNATURES |= EVERYDAY | WIDE | FOR_GROUPS
SIZE = "size"  # the attribute that `largest` and its kin read, whose values run from small to large


@dataclass(frozen=True, slots=True)
class Token:
    """An operation with its argument: a value, an attribute or a relation."""

    text: str
    operation: str
    argument: str | None
    inputs: tuple[str, ...]
    output: str

    @classmethod
    def of(cls, operation: str, signature: Signature, argument: str | None, attribute: str) -> "Token":
        *inputs, output = (attribute if t == VALUE else t for t in (*signature.inputs, signature.output))
        text = signature.spelling.format(operation=operation, argument=argument, attribute=attribute)
        return cls(text, operation, argument, tuple(inputs), output)

    def __hash__(self) -> int:
        return hash(self.text)

    @property
    def is_answer(self) -> bool:
        return self.output not in (SET, OBJECT)


class Program(tuple[Token, ...]):
    """Tokens in the order in which they run. Each takes its inputs from a stack and pushes its result.

    It prints as a chain, with brackets where two chains meet:
    `union(scene.filter_color[red], scene.filter_shape[cube]).count`.

    Example:
        ```python
        program = data["train"][0].program
        print(program, len(program), program[-1].operation)
        ```
    """

    __slots__ = ()

    def inputs(self) -> list[list[int]]:
        """For each step, the earlier steps that it reads."""
        stack: list[int] = []
        wiring = []
        for step, token in enumerate(self):
            first = len(stack) - len(token.inputs)
            if first < 0:
                raise InputError(f"step {step + 1} ({token.text}) lacks an input")
            wiring.append(stack[first:])
            stack[first:] = [step]
        return wiring

    def check(self) -> None:
        """Raise `InputError` unless the program is well typed and ends in one answer."""
        for step, (token, inputs) in enumerate(zip(self, self.inputs(), strict=True), 1):
            given = tuple([self[source].output for source in inputs])
            if given != token.inputs:
                raise InputError(
                    f"step {step} ({token.text}) takes {', '.join(token.inputs)} but gets {', '.join(given)}"
                )
        if sum(1 - len(token.inputs) for token in self) != 1 or not self[-1].is_answer:
            raise InputError("the program does not end in one answer")

    @property
    def depth(self) -> int:
        """The most results that wait at once."""
        return max(accumulate(1 - len(token.inputs) for token in self), default=0)

    @property
    def is_unexpressed(self) -> bool:
        """Whether it says that the question asks for something that no operation gives."""
        return any(token.operation == "unexpressed" for token in self)

    def chains(self) -> list[str]:
        """For each step, the printed form of everything that leads to it."""
        texts: list[str] = []
        for token, inputs in zip(self, self.inputs(), strict=True):
            parts = [texts[source] for source in inputs]
            texts.append(
                f"{token.text}({', '.join(parts)})" if len(parts) > 1 else ".".join([*parts, token.text])
            )
        return texts

    @property
    def well_typed(self) -> bool:
        """Whether each step gets inputs of the types that it takes, and the program ends in one answer."""
        stack: tuple[str, ...] = ()
        for token in self:
            kept = len(stack) - len(token.inputs)
            if kept < 0 or stack[kept:] != token.inputs:
                return False
            stack = (*stack[:kept], token.output)
        return len(stack) == 1 and self[-1].is_answer

    def __str__(self) -> str:
        return self.chains()[-1] if self.well_typed else " ".join(token.text for token in self)

    def __repr__(self) -> str:
        return f"<Program {self}>"


def postfix(printed: str) -> list[str]:
    """The token texts of a printed program, in running order."""
    order: list[str] = []
    waiting: list[str] = []
    tight = re.sub(r"""\s*\[[\s'"]*(\w*)[\s'"]*\]""", r"[\1]", printed)  # as if typed find[red]
    for text, opens, closes in re.findall(r"([^\s().,]+)\s*(\()?|(\))", tight):
        if opens:
            waiting.append(text)
        elif not closes:
            order.append(text)
        elif waiting:
            order.append(waiting.pop())
    if printed.count("(") != printed.count(")") or waiting:
        raise InputError(f"unbalanced brackets in the program {printed!r}")
    return order
