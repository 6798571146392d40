import math

import numpy as np
import pytest
import torch
from random_cases import SMALL

from cbns.domains.data.vocabulary import StandIn, Vocabulary
from cbns.inference.predictive.checking import Checked, checked
from cbns.inference.predictive.drawn import Drawn
from cbns.models.parsers.reconstructors import Reconstructor, as_target
from cbns.models.parsers.transducer import Sizes

WORDS = Vocabulary(["how", "many", "dark", "things"], stand_ins={"dim": StandIn("dark", 0.8)})


def test_each_draw_is_checked_against_its_own_question_and_program():
    torch.manual_seed(0)
    checker = Reconstructor(SMALL, WORDS, Sizes(8, 8, 16, 8, dropout=0)).eval()
    checker.weight.data *= 60  # so that the program matters
    words = WORDS.encode([("how", "many", "dark", "things"), ("things",)])
    one, other = SMALL.encode(["scene.count", "scene.filter_tone[dark].exist"])
    programs = torch.stack([torch.stack([one, one]), torch.stack([other, one])])
    found = checked(checker, words, programs)

    def by_word(program, question):
        questions = checker(program[None])
        return questions.by_step(questions.read(as_target(question[None])))[0].detach()

    assert len(found.surprise) == 3 and found.unexplained.any()
    for draw, question in np.ndindex(2, 2):
        given, alone = (by_word(read, words[question]) for read in (programs[draw, question], 0 * one))
        reading = found.reading_of[draw, question]
        assert found.surprise[reading] == pytest.approx(-given.min().item(), abs=1e-4)
        assert found.unexplained[reading].sum() == pytest.approx(
            (alone - given - 1).clamp(min=0).sum().item(), abs=1e-4
        )


def test_the_reason_names_the_unexplained_words():
    check = Checked(
        np.array([[0, 0, 9, 1, 0], [0] * 5, [0, 0, 0, 0, 12]]), np.ones(3), np.array([[0], [1], [2]])
    )
    reasons = [check.verdict(0, shares, ["how", "many", "not", "red"])[2] for shares in np.eye(3)]
    assert reasons == [
        "the program does not explain 'not'",
        None,
        "the program has more than the question asks",
    ]


def drawn(answers, ambiguous=False):
    answers = torch.tensor(answers)[:, None]
    programs = SMALL.encode(["scene.count"]).expand(len(answers), 1, -1)
    marks = torch.tensor(ambiguous).expand(len(answers))[:, None]
    return Drawn(
        answers, answers % len(SMALL.answers), answers == len(SMALL.answers), marks, programs, None, None
    )


def test_a_program_loses_weight_for_what_it_leaves_unexplained_even_to_one_that_fails():
    check = Checked(np.array([[2 + math.log(3)], [2]]), np.zeros(2), np.array([[0], [1]]))
    assert drawn([0, 1]).votes(SMALL, check)[0][0, :2] == pytest.approx([0.5, 1.5])
    assert drawn([0, len(SMALL.answers)]).votes(SMALL, check)[0].sum() == pytest.approx(0.5)


def test_a_reading_with_one_referent_outweighs_one_with_several():
    counts = drawn([0, 1, len(SMALL.answers)], [True, False, False]).votes(SMALL, None)[0]
    assert counts[0, :2] == pytest.approx([2 / 21, 40 / 21])


def test_a_word_is_read_as_its_stand_in():
    assert torch.equal(WORDS.encode([("dim", "things")]), WORDS.encode([("dark", "things")]))
    assert WORDS.unresolved(("dim", "dogs")) == ["dogs"] and WORDS.unlikeness(
        ("dim", "things")
    ) == pytest.approx(0.2)
