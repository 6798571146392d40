import itertools

import msgspec
import pytest
import torch

from cbns import CLEVR, SHAPES, Domain, Free, Grid, InputError
from cbns.executors.grammar import DONE, Grammar
from cbns.executors.programs import Program
from cbns.executors.scenes import expected_free_relations, free_relations

BRANCHED = "less_than(union(scene.filter_color[red], scene.filter_shape[cube]).count, scene.count)"


def test_a_program_prints_as_it_is_written():
    program = CLEVR.program(BRANCHED)
    assert [token.operation for token in program][:5] == ["scene", "filter", "scene", "filter", "union"]
    assert str(program) == BRANCHED
    assert CLEVR.decode(CLEVR.encode([program])[0]) == program


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("scene.filter_color[pink].count", "unknown operation 'filter_color.pink.'"),
        ("union(scene, scene.count", "unbalanced"),
        ("scene" + ".filter_size[small]" * 40, "the limit is 40"),
    ],
)
def test_a_bad_program_names_its_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        CLEVR.program(text)


def test_the_grammar_accepts_exactly_the_well_typed_programs():
    domain = Domain(
        "tiny", {"tone": ("dark",)}, {}, ("scene", "unique", "union", "count", "query"), Free(2), 5
    )
    grammar = Grammar(domain)
    sequences = [Program(s) for n in range(1, 6) for s in itertools.product(domain.tokens, repeat=n)]
    ids = torch.nn.functional.pad(domain.encode(sequences), (0, 2))
    accepted = (grammar.states(ids)[:, -1] == DONE).tolist()

    def well_typed(program):
        try:
            program.check()
        except InputError:
            return False
        return True

    assert accepted == [well_typed(program) for program in sequences]
    assert sum(accepted) == 4


def test_expected_relations_are_the_mean_of_sampled_ones():
    loc, scale = torch.randn(4, 2), torch.rand(4, 2) + 0.2
    sampled = free_relations(CLEVR, loc + scale * torch.randn(20_000, 4, 2)).float().mean(0)
    torch.testing.assert_close(expected_free_relations(CLEVR, loc, scale), sampled, atol=0.015, rtol=0)


@pytest.mark.parametrize("domain", [CLEVR, SHAPES])
def test_a_domain_survives_json(domain):
    assert msgspec.json.decode(msgspec.json.encode(domain), type=Domain) == domain


@pytest.mark.parametrize(
    ("attributes", "operations", "cause"),
    [
        ({"tone": ("dark",)}, ("find", "jump"), "unknown operation 'jump'"),
        ({"tone": ("dark", "dark")}, ("find", "is"), "used twice"),
        ({"tone": ("Very dark",)}, ("find", "is"), "one lower-case word"),
        ({}, ("find", "is"), "at least one attribute"),
    ],
)
def test_a_bad_domain_names_its_cause(attributes, operations, cause):
    with pytest.raises(InputError, match=cause):
        Domain("bad", attributes, {}, operations, Grid(2, 2))


def test_a_narrowed_grammar_allows_exactly_the_programs_of_one_kind():
    domain = Domain(
        name="small",
        attributes={"color": ["red", "blue"]},
        operations=("scene", "filter", "unique", "query", "count", "exist"),
        max_steps=4,
    )

    def allowed(grammar):
        rows = torch.cartesian_prod(*[torch.arange(1 + len(domain.tokens))] * 4)
        each = grammar.allowed(grammar.states(rows), torch.arange(4)[:, None]).gather(-1, rows[..., None])
        return {domain.decode(row) for row in rows[each[..., 0].all(-1)]}

    grammar, number = Grammar(domain), {token.text: n for n, token in enumerate(domain.tokens, 1)}
    every, queries = allowed(grammar), allowed(grammar.ending_like([number["query_color"]]))
    assert len(queries) == 3 and queries == {one for one in every if one[-1].operation == "query"}
    unfiltered = {one for one in every if "[red]" not in str(one)}
    assert allowed(grammar.without(number["filter_color[red]"])) == unfiltered != every
