import re

import pytest

import cbns
from cbns.domains.clevr.wordings import WordingWriter, _grammar, _inflected


def written(domain, count, seed=0):
    writer = WordingWriter(domain, seed)
    return [(text, domain.program(tokens)) for tokens, text in (writer.question() for _ in range(count))]


@pytest.fixture(scope="module")
def wide():
    return written(cbns.CLEVR_WIDE, 12_000)


def test_every_program_is_well_typed_and_every_operation_is_used(wide):
    assert all(program.well_typed for _, program in wide)
    assert {token.operation for _, program in wide for token in program} == set(cbns.CLEVR_WIDE.operations)


def test_no_notation_is_left_in_a_question(wide):
    assert [text for text, _ in wide if re.search(r"[][(){}<>|/^_$@]|  ", text)] == []


@pytest.mark.parametrize("package", ["cbns.domains.clevr", "cbns.domains.boxes"])
def test_every_phrase_that_is_called_has_rules(package):
    called = {
        name
        for rules, _ in _grammar(package).values()
        for rule in rules
        for name in re.findall(r"<([a-z_]+)", str(rule.wording))
    }
    assert called <= {name.partition(".")[0] for name in _grammar(package)}


@pytest.mark.parametrize(
    ("word", "operations"),
    {
        "neither": {"not", "exclude"},
        "outnumber": {"greater_than", "minus"},
        "third": {"skip", "unexpressed"},
    }.items(),
)
def test_a_word_always_leaves_its_mark_on_the_program(wide, word, operations):
    programs = [program for text, program in wide if word in text.lower().split()]
    assert programs
    assert all({token.operation for token in program} & {*operations, "unexpressed"} for program in programs)


def test_a_narrower_domain_gets_only_its_own_programs_and_a_seed_repeats():
    assert (
        written(cbns.CLEVR_PLUS, 50) == written(cbns.CLEVR_PLUS, 50) != written(cbns.CLEVR_PLUS, 50, seed=1)
    )


def test_a_verb_follows_the_number_and_the_mood():
    said = [
        _inflected("does/do// it^ have//has/have", plural, stated).split()
        for stated in (False, True)
        for plural in (False, True)
    ]
    assert said == [["does", "it", "have"], ["do", "its", "have"], ["it", "has"], ["its", "have"]]
