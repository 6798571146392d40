"""SHAPES' programs, such as `(is blue (above green))`, to token sequences and back."""

import re

from cbns.executors.domain import Domain
from cbns.executors.errors import InputError
from cbns.executors.programs import Program, Token


def from_s_expression(domain: Domain, text: str) -> Program:
    names = {_name(token): token.text for token in domain.tokens}
    order: list[str] = []
    waiting: list[str] = []
    for opens, name, closes in re.findall(r"(\()?\s*([^\s()]+)|(\))", text.casefold()):
        if opens:
            waiting.append(name)
        elif not closes:
            order.append(name)
        elif waiting:
            order.append(waiting.pop())
    if waiting or text.count("(") != text.count(")"):
        raise InputError("the program's brackets are unbalanced")
    for name in order:
        if name not in names:
            raise InputError(f"unknown operation {name!r} (known: {', '.join(names)})")
    program = domain.program(names[name] for name in order)
    program.check()
    return program


def to_s_expression(program: Program) -> str:
    texts: list[str] = []
    for token, inputs in zip(program, program.inputs(), strict=True):
        parts = [_name(token), *(texts[source] for source in inputs)]
        texts.append(f"({' '.join(parts)})" if inputs else parts[0])
    return texts[-1]


def _name(token: Token) -> str:
    return token.argument if token.argument and token.operation in ("find", "shift") else token.text
