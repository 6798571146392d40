"""CLEVR's program graphs to token sequences and back."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import msgspec

from cbns.domains.data.text import as_name
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError, PastLimit
from cbns.executors.programs import Program


class Node(msgspec.Struct):
    """The release names the operation `function`; the generator names it `type`."""

    function: str | None = None
    type: str | None = None
    inputs: tuple[int, ...] = ()
    value_inputs: tuple[str, ...] = ()
    side_inputs: tuple[str, ...] = ()

    @property
    def token(self) -> str:
        return _token_text(self.function or self.type or "", *(self.value_inputs or self.side_inputs))


@lru_cache(maxsize=4096)
def _token_text(*parts: str) -> str:
    operation, *arguments = map(as_name, parts)
    return operation + "".join(f"[{argument}]" for argument in arguments)


def running_order(nodes: Sequence[Node], max_steps: int) -> list[int]:
    """The nodes that lead to the last one, in postfix order. A node that two others read runs twice."""

    def visit(number: int, depth: int) -> Iterator[int]:
        if depth > max_steps:
            raise PastLimit(f"the program has more than the limit of {max_steps} steps")
        for source in nodes[number].inputs:
            if not 0 <= source < number:
                raise InputError(f"node {number} reads node {source}, which does not come before it")
            yield from visit(source, depth + 1)
        yield number

    order: list[int] = []
    for number in visit(len(nodes) - 1, 1):
        order.append(number)
        if len(order) > max_steps:
            raise PastLimit(f"the program has more than the limit of {max_steps} steps")
    return order


def from_graph(domain: Domain, graph: Sequence[Node | dict[str, Any]]) -> Program:
    nodes = [node if isinstance(node, Node) else msgspec.convert(node, Node) for node in graph]
    if not nodes:
        raise InputError("the program is empty")
    tokens = [domain.token(node.token) for node in nodes]
    for number, (node, token) in enumerate(zip(nodes, tokens, strict=True)):
        if len(node.inputs) != len(token.inputs):
            raise InputError(
                f"node {number} ({token.text}) has {len(node.inputs)} inputs but takes {len(token.inputs)}"
            )
    program = Program(tokens[number] for number in running_order(nodes, domain.max_steps))
    program.check()
    return program


def to_graph(program: Program) -> list[dict[str, Any]]:
    """In the release format."""
    return [
        {
            "function": token.text.partition("[")[0],
            "inputs": inputs,
            "value_inputs": [token.argument] if "[" in token.text else [],
        }
        for token, inputs in zip(program, program.inputs(), strict=True)
    ]
