"""Chooses which questions' programs training may read, and records all that it was given."""

from collections import defaultdict
from collections.abc import Hashable
from itertools import chain, zip_longest
from typing import Literal

import msgspec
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


class Supervision(msgspec.Struct, frozen=True):
    """Everything that training was given, as `model.supervision` shows it. It prints as sentences.

    Attributes:
        questions: The number of questions in the split, without those kept for calibration.
        program_rows: The rows of the questions whose programs were learned from.
        perception: What perception learned from, or None if it was not trained.
        images: The number of images that it learned from.
        questions_without_image: How many questions have a missing or broken image.
        questions_unused: How many perception could not use, for want of an image, labels, an answer or a sure
            parse.
        fingerprint: A hash of the data, by which a resumed fit knows that it has the same.
        unaligned_programs: How many programs an empirical program prior read, without their questions.
        answers: How many answers were given, before any was left out for want of a sure parse.
        labelled_images: How many images came with scene labels.
        selected_programs: How many programs Algorithm 1 selected for questions without one, if it was run.
        parser_answers: How many questions had answers that the parser could learn from.
        parser_scenes: Whether it checked those answers on `"given"` or on `"perceived"` scenes.
        never_empty: Whether each scene that perception learned from had an object.
        written_programs: How many questions, with their programs, were written for the parser.

    Example:
        ```python
        print(model.supervision)
        labelled = data["train"][model.supervision.program_rows]
        ```
    """

    questions: int
    program_rows: tuple[int, ...]  # of the questions whose programs were learned from
    perception: Literal["scene labels", "answers", "positions and answers"] | None
    images: int
    questions_without_image: int
    questions_unused: int  # by perception, for want of an image, labels, an answer or a sure parse
    fingerprint: str
    unaligned_programs: int = 0  # read by an empirical program prior, without their questions
    # As given, before any was left out for want of a sure parse. Formats 1 and 2 do not say.
    answers: int | None = None
    labelled_images: int | None = None
    selected_programs: int | None = None  # by Algorithm 1, among the distinct questions without a label
    parser_answers: int = 0  # the questions whose answers the parser could learn from
    parser_scenes: Literal["given", "perceived"] | None = None  # on which it checked those answers
    never_empty: bool = False
    written_programs: int = 0

    @property
    def programs(self) -> int:
        """The number of programs that were learned from."""
        return len(self.program_rows)

    def __repr__(self) -> str:
        seen = f"{self.perception} on {self.images:,} images" if self.perception else "nothing"
        sentences = [f"The parser learned from {self.programs:,} programs, and perception from {seen}."]
        if self.written_programs:
            given = f" and {self.programs:,} given ones" * bool(self.programs)
            sentences = [
                f"The parser learned from {self.written_programs:,} written programs{given}, "
                f"and perception from {seen}."
            ]
        elif not self.programs:
            sentences = [f"It learned from {seen}, and from no program."]
        if self.selected_programs is not None:
            sentences.append(f"Algorithm 1 selected {self.selected_programs:,} more programs for perception.")
        if self.parser_answers:
            sentences.append(
                f"The parser also had the answers to {self.parser_answers:,} questions, "
                f"on {self.parser_scenes} scenes."
            )
        if self.questions_unused:
            sentences.append(
                f"Perception could not use {self.questions_unused:,} of {self.questions:,} questions, of "
                f"which {self.questions_without_image:,} have a missing or broken image."
            )
        if self.unaligned_programs:
            sentences.append(
                f"As extra supervision, the program prior read {self.unaligned_programs:,} programs."
            )
        return " ".join(sentences)
