"""How a prediction's draws are shared among passes through the networks."""

from typing import NamedTuple

DRAWS_AT_ONCE = 200
DRAWS_IN_A_PASS = 5  # that share one draw of the layers below the heads, as each such draw costs a pass


class Chunk(NamedTuple):
    """Draws that differ only in their heads, programs and scenes, and so take one pass."""

    number: int
    size: int
    component: int
    round: int


def in_rounds(
    draws: int, at_once: int, components: int, below_heads: bool, views: int = 1
) -> list[list[Chunk]]:
    """Each round has `at_once` draws, of every component alike, and a pass for each of the `views`."""
    rounds, number = list[list[Chunk]](), 0
    for start in range(0, draws, at_once):
        size = min(draws - start, at_once)
        needed = max(views, -(-size // DRAWS_IN_A_PASS) * below_heads)
        passes = min(components * -(-needed // components), size)
        sizes = [size // passes + (place < size % passes) for place in range(passes)]
        rounds.append(
            [Chunk(n, some, n % components, len(rounds)) for n, some in enumerate(sizes, start=number)]
        )
        number += passes
    return rounds
