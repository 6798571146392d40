"""Chooses which questions' programs training may read."""

from collections import defaultdict
from collections.abc import Hashable
from itertools import chain, zip_longest

import numpy as np

from cbns.domains.data.splits import Question, Split
from cbns.domains.data.text import split_words
from cbns.executors.domain import Domain, Grid
from cbns.executors.errors import InputError
from cbns.inference.randomness import seed_of


def choose_programs(split: Split, count: int | None, seed: int) -> list[int]:
    """The rows of `count` questions that have a program, taking each family in turn. `None` takes all.

    The choice reads no program. On a grid, where one question is asked of many images, it counts once.
    """
    rows = [row for row, question in enumerate(split) if question.read_program]
    on_grid = isinstance(split.domain.layout, Grid)
    if on_grid:
        rows = sorted({split[row].words: row for row in reversed(rows)}.values())
    if not rows:
        raise InputError(
            f"{split.source}: no question has a program, and the parser needs some to learn from"
        )
    if count is None:
        return rows
    if not 1 <= count <= len(rows):
        kind = "distinct questions" if on_grid else "questions"
        raise InputError(
            f"{split.source}: {count:,} programs were asked for, but {len(rows):,} {kind} have one"
        )

    kinds = _kinds(split.domain)
    families: dict[Hashable, list[int]] = defaultdict(list)
    for row in np.random.default_rng(seed_of(seed, "programs")).permutation(rows).tolist():
        families[_family(split[row], kinds)].append(row)
    members = list(families.values())
    in_turn = (row for row in chain.from_iterable(zip_longest(*members)) if row is not None)
    return sorted(next(in_turn) for _ in range(count))


def _family(question: Question, kinds: dict[str, str]) -> Hashable:
    """Where the data names none: the question's words, with the domain's names replaced by their kind."""
    if question.family is not None:
        return question.family
    return tuple(kinds.get(word, word) for word in question.words if kinds.get(word) != "")


def _kinds(domain: Domain) -> dict[str, str]:
    kinds: dict[str, str] = {}
    for name, kind in (domain.attribute_of | dict.fromkeys(domain.relations, "relation")).items():
        first, *rest = split_words(name) or ("",)
        kinds |= dict.fromkeys(rest, "") | {first: f"<{kind}>"}
    return kinds
