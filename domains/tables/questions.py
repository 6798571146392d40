"""Rows as questions. Every layout and every format passes these checks."""

import gc
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import msgspec

from cbns.domains.clevr.programs import Node, from_graph
from cbns.domains.data import answers
from cbns.domains.data.compressed_texts import CompressedTexts
from cbns.domains.data.files import parse_json
from cbns.domains.data.splits import Question
from cbns.domains.data.text import answer_label, as_name, require_question
from cbns.domains.tables.rows import Places, QuestionRows
from cbns.executors.domain import Boxes, Domain
from cbns.executors.errors import InputError, located
from cbns.executors.programs import BOOLEAN, Program

_log = logging.getLogger("cbns")


class _Programs(NamedTuple):
    domain: Domain
    texts: CompressedTexts
    places: Places


class _ProgramReader(msgspec.Struct, gc=False):
    """A quarter of the size of a `partial`."""

    programs: _Programs
    row: int
    answer: str | None

    def __call__(self) -> Program:
        domain, texts, places = self.programs
        with located(places.of(self.row)):
            given = parse_json(texts[self.row], list[Node] | str)
            if isinstance(given, str) and given.startswith("["):  # a graph in a table's cell
                given = parse_json(given, list[Node])
            if not isinstance(given, str):
                return self._checked(from_graph(domain, given))
            with located(f"in the program {given!r}"):
                program = domain.program(given)
                program.check()
                return self._checked(program)

    def _checked(self, program: Program) -> Program:
        last = program[-1]
        if self.answer and last.output != answers.answer_type(self.programs.domain, self.answer):
            raise InputError(f"the last step ({last.text}) can never give the row's answer, {self.answer!r}")
        return program


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Questions hold no cycles, and searching them for any takes a fifth of the time on a large file."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_without_collecting()
def read_questions(
    domain: Domain,
    file: QuestionRows,
    numbers: Sequence[int],
    image_name: Callable[[int], str] = str,
    strict: bool = False,
) -> list[Question]:
    """The rows with these `numbers`. An unusable answer gives a warning, or with `strict` an error."""
    programs, families = _Programs(domain, file.programs, file.places), dict[Hashable, Any]()
    image_name = cache(image_name)
    spelled, counts = answers.spellings(domain.answers), "count" in domain.operations

    @cache
    def read(text: str) -> tuple[str | None, str | None, bool]:
        """The answer or else the unusable text, and whether it is 1 or 0."""
        label = answer_label(text) or ""
        answer = spelled.get(label if counts else answers.TRUTHS.get(label, label))
        # People give any answer about a photograph. One that no program can give is then an error of ours.
        answer = answer or (label if label and isinstance(domain.layout, Boxes) else None)
        return answer, text.strip() if label and not answer else None, counts and label in answers.TRUTHS

    questions, undecided = list[Question](), list[int]()
    try:
        for number in numbers:
            row = file.rows[number]
            if not (text := row.question):
                raise InputError("the question is blank")
            require_question(text)
            image, family = row.named_image, row.family
            image = image if isinstance(image, str) else image_name(image)
            reader = _ProgramReader(programs, number, None) if row.has_program else None
            answer, unusable, is_bit = read("" if row.answer is None else str(row.answer))
            if is_bit and not answers.asks_for_a_count(text):
                if (whether := _asks_whether(text, reader)) is None:
                    undecided.append(len(questions))
                answer = answers.TRUTHS[answer or ""] if whether else answer
            if reader:
                reader.answer = answer
            index = number if row.question_index is None else row.question_index
            family = family and families.setdefault(family, family)
            questions.append(Question(index, text, image, answer, family, reader, unusable))
    except InputError as error:
        raise InputError(f"{file.places.of(numbers[len(questions)])}: {error}") from None
    if undecided and any(read(str(row.answer))[0] in ("yes", "no") for row in file.rows):
        _log.warning(
            f"{len(undecided):,} answers of 1 or 0 are read as counts, only because the file writes "
            f"yes or no elsewhere. The first: {file.places.of(numbers[undecided[0]])}"
        )
    elif undecided:
        _set_ambiguous_aside(questions, undecided)
    _report_answers(domain, questions, lambda at: file.places.of(numbers[at]), strict)
    return questions


def _asks_whether(text: str, read_program: Callable[[], Program] | None) -> bool | None:
    """By its program, or else by its wording. None if neither tells."""
    with suppress(InputError):
        if read_program:
            return read_program()[-1].output == BOOLEAN
    return answers.asks_whether(text) or None


def _set_ambiguous_aside(questions: list[Question], undecided: Iterable[int]) -> None:
    """In any language, a question that starts like one whose answer is 2 or more asks for a count."""
    counting = {
        q.words[0] for q in questions if q.answer and q.answer.isdigit() and q.answer not in answers.TRUTHS
    }
    for at in undecided:
        if (question := questions[at]).words[0] not in counting:
            questions[at] = replace(question, answer=None, unusable_answer=question.answer)


def _report_answers(
    domain: Domain, questions: Sequence[Question], place: Callable[[int], str], strict: bool
) -> None:
    if not (unusable := {at: q.unusable_answer for at, q in enumerate(questions) if q.unusable_answer}):
        return
    at, text = next(iter(unusable.items()))
    fault = f"{place(at)}: {text!r} " + (
        f"is ambiguous, as the question may ask for a count or for {answers.TRUTHS[text]!r}; "
        "write it as a word"
        if text in answers.TRUTHS
        else f"is not an answer (known: {answers.known_answers(domain)}; a blank is none)"
    )
    if strict:
        raise InputError(fault)
    _log.warning(
        f"{len(unusable):,} of {len(questions):,} answers are unusable, and are left out: "
        f"{answers.some_of(unusable.values())}. The first: {fault}"
    )


def rows_by_split(file: QuestionRows) -> dict[str, list[int]]:
    """Rows that name no split are under the empty name."""
    numbers, spelled = defaultdict(list), cache(lambda name: as_name(name) or name)
    for number, row in enumerate(file.rows):
        numbers[spelled(row.split or "")].append(number)
    return dict(sorted(numbers.items()))
