"""A table's rows as questions, with programs in their printed form."""

import re
from functools import partial

from cbns.domains.data.splits import Question
from cbns.domains.data.text import known_answer, question_words
from cbns.domains.tables.table import Columns, Row
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError, located
from cbns.executors.programs import BOOLEAN, INTEGER, Program

QUESTION_COLUMNS = Columns(("image", "question"), ("answer", "program", "split", "question_index"))


def read_question(domain: Domain, row: Row, number: int) -> Question:
    text, printed = row.require("question"), row.cells.get("program")
    with located(row.place):
        question_words(text)
        answer = known_answer(domain, row.cells.get("answer", ""))
    index = row.cells.get("question_index", str(number))
    return Question(
        index=int(index) if re.fullmatch(r"0|[1-9][0-9]{0,17}", index) else index,
        text=text,
        image=row.require("image"),
        answer=answer,
        read_program=partial(_program, domain, printed, answer, row.place) if printed else None,
    )


def _program(domain: Domain, printed: str, answer: str | None, place: str) -> Program:
    with located(f"{place}: in the program {printed!r}"):
        program = domain.program(printed)
        program.check()
        last = program[-1]
        if answer and last.output != domain.attribute_of.get(
            answer, INTEGER if answer.isdigit() else BOOLEAN
        ):
            raise InputError(f"the last step ({last.text}) can never give the row's answer, {answer!r}")
    return program
