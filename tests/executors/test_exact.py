import dataclasses
import itertools

import interpreter
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from random_cases import SMALL, random_program, random_scene

import cbns
from cbns import CLEVR, CLEVR_PLUS, CLEVR_WIDE, SHAPES, Free
from cbns.executors.bitmask import DrawnRuns, PackedScenes, execute_exactly, first_member, pack, size, unpack
from cbns.executors.interpreter import distinct_draws, distinct_rows, execute
from cbns.executors.programs import EVERYDAY, OBJECT, SET
from cbns.executors.scenes import Scene

ROOMY = replace(CLEVR_PLUS, layout=Free(slots=100))


def stacked(cases, *shape):
    fields = zip(*(list(vars(scene).values())[:4] for scene, *_ in cases), strict=True)
    return Scene(*(torch.stack(field).unflatten(0, shape) for field in fields))


@given(st.sets(st.integers(0, 99)), st.integers(0, 30))
def test_a_mask_holds_a_set(members, spare):
    slots = max(members, default=0) + 1 + spare
    masks = pack(torch.tensor([slot in members for slot in range(slots)]))
    assert set(unpack(masks).nonzero()[:, 0].tolist()) == members
    assert size(masks[None, :, None]) == len(members)
    assert min(first_member(masks[None, :, None]), slots) == min(members, default=slots)


def test_a_domain_without_relations_has_an_empty_table_of_them():
    assert pack(torch.zeros(0, 1, 1, dtype=torch.bool).expand(2, 1, 0, 24, 24)).shape == (2, 1, 0, 24, 1)


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=40, max_size=40), min_size=1), st.sampled_from([1, 5000])
)
def test_distinct_rows_are_those_that_torch_finds(rows, scale):
    rows = scale * torch.tensor(rows + rows[::2])
    (first, kind), (kinds, expected) = distinct_rows(rows), rows.unique(dim=0, return_inverse=True)
    assert torch.equal(rows[first], kinds) and torch.equal(kind, expected)


@given(st.integers(1, 6), st.integers(1, 5), st.integers(0, 1000))
def test_distinct_draws_are_the_distinct_rows_with_their_keys(draws, questions, seed):
    rng = torch.Generator().manual_seed(seed)
    drawn, key = (torch.randint(2, shape, generator=rng) for shape in ((draws, questions, 2), (questions,)))
    keys, rows, kind = distinct_draws(drawn, key)
    pairs = torch.cat([key.expand(draws, -1)[..., None], drawn], -1).flatten(0, 1)
    kinds, expected = pairs.unique(dim=0, return_inverse=True)
    assert torch.equal(torch.cat([keys[:, None], rows], -1), kinds) and torch.equal(kind.flatten(), expected)


@pytest.mark.parametrize(
    ("domain", "slots"), [(CLEVR, 4), (CLEVR_PLUS, 7), (CLEVR_WIDE, 24), (ROOMY, 50), (SHAPES, 9)]
)
@settings(max_examples=25)
@given(seed=st.integers(0, 10**6))
def test_every_step_of_every_draw_agrees_with_the_interpreter(domain, slots, seed):
    rng = np.random.default_rng(seed)
    cases = [random_scene(domain, rng, slots) for _ in range(6)]
    programs = [random_program(domain, rng) for _ in range(16)]
    scenes, image_of = PackedScenes.of(domain, stacked(cases, 3, 2)), torch.arange(16) % 2
    runs = execute_exactly(domain, domain.encode(programs), scenes, image_of, keep_steps=True)
    for (row, program), draw in itertools.product(enumerate(programs), range(3)):
        scene, things, related = cases[2 * draw + row % 2]
        try:
            results = interpreter.run(
                [token.text for token in program], things, related, scene.centres.tolist()
            )
        except interpreter.Invalid as failure:
            assert runs.invalid_at[row, draw] == failure.step
            continue
        assert (runs.invalid_at[row, draw], domain.answers[runs.result[row, draw]]) == (
            0,
            interpreter.label(results[-1]),
        )
        for token, result, step in zip(program, results, runs.steps, strict=False):
            if token.output == SET:
                assert set(unpack(step[row, :, draw]).nonzero()[:, 0].tolist()) == result
            elif token.output == OBJECT:
                assert step[row, 0, draw] == result


@pytest.mark.parametrize("distinct", [2, 60])
def test_each_draws_own_program_gets_what_the_table_gives(distinct):
    """Few programs run on every draw's scene, and many each on its own. Half are not well typed."""
    rng = np.random.default_rng(0)
    scene = stacked([random_scene(SMALL, rng, 3) for _ in range(120)], 60, 2)
    pool = SMALL.encode([random_program(SMALL, rng) for _ in range(distinct)])
    pool[::2, 1] = torch.randint(len(SMALL.tokens), (distinct // 2,))
    drawn, image_of = pool[torch.randint(distinct, (60, 3))], torch.tensor([1, 0, 1])
    runs, table = DrawnRuns.of(SMALL, drawn, scene, image_of), execute(SMALL, drawn, scene, image_of)
    valid = table.invalid_at == 0
    assert torch.equal(runs.invalid_at.long(), table.invalid_at) and 0 < valid.sum() < valid.numel()
    assert torch.equal(runs.result[valid].long(), table.result.argmax(-1)[valid])


@pytest.mark.parametrize(
    "program",
    [
        "scene.outermost[left].count",
        "scene.odd_shape.count",
        "scene.all_same_size",
        "scene.commonest_size",
        "scene.kinds_color",
        "scene.shared_size",
        "scene.rarest_shape",
        "scene.missing_shape",
        "scene.skip[left].count",
        "minus(scene.filter_size[small].count, scene.filter_size[large].count)",
        "or(scene.filter_size[small].exist.not, at_least(scene.filter_size[large].count, number[2]))",
    ],
)
def test_on_uncertain_members_an_everyday_operation_is_the_mean_over_scenes(program):
    scene = random_scene(CLEVR_PLUS, np.random.default_rng(1), 5)[0]
    chances = torch.tensor([0.9, 0.2, 0.5, 0.7, 0.4])
    every = torch.tensor(list(itertools.product((0.0, 1.0), repeat=5)))
    ids, weights = CLEVR_WIDE.encode([program]), torch.where(every > 0, chances, 1 - chances).prod(-1)
    soft, each = (
        execute(CLEVR_WIDE, ids, Scene(exists, scene.attributes, scene.relations, scene.centres))
        for exists in (chances, every)
    )
    ours, expected = soft.p_valid * soft.result[0], (weights * each.p_valid) @ each.result
    if program.endswith("count"):  # it takes these members as independent, so only its mean is exact
        counts = torch.tensor([float(answer) if answer.isdigit() else 0 for answer in CLEVR_PLUS.answers])
        ours, expected = ours @ counts, expected @ counts
    torch.testing.assert_close(ours, expected)


@settings(max_examples=10)
@given(seed=st.integers(0, 10**6))
def test_with_salience_both_executors_take_the_same_reading(seed):
    rng = np.random.default_rng(seed)
    scene = dataclasses.replace(
        random_scene(CLEVR_WIDE, rng, 8)[0], salience=torch.tensor(rng.normal(size=(20, 1, 8))).float()
    )
    programs = CLEVR_WIDE.encode([random_program(CLEVR_WIDE, rng) for _ in range(12)]).expand(20, -1, -1)
    image_of = torch.zeros(12, dtype=torch.long)
    runs, table = (
        DrawnRuns.of(CLEVR_WIDE, programs, scene, image_of),
        execute(CLEVR_WIDE, programs, scene, image_of),
    )
    valid = table.invalid_at == 0
    assert torch.equal(runs.invalid_at == 0, valid)
    assert torch.equal(runs.result[valid].long(), table.result.argmax(-1)[valid])


def test_the_most_salient_of_several_is_meant_and_the_draw_is_marked():
    salience = torch.tensor([[[1.0, 0, 2]], [[0, 1, 2]]])
    scene = Scene(torch.tensor([1.0, 1, 0]), torch.eye(2)[[0, 1, 0]], torch.zeros(1, 3, 3), salience=salience)
    programs = SMALL.encode(["scene.unique.query_tone", "scene.filter_tone[pale].unique.query_tone"])
    runs = DrawnRuns.of(SMALL, programs.expand(2, -1, -1), scene, torch.zeros(2, dtype=torch.long))
    assert [[SMALL.answers[one] for one in row] for row in runs.result] == [
        ["dark", "pale"],
        ["pale", "pale"],
    ]
    assert runs.ambiguous.tolist() == [[True, False]] * 2 and not runs.invalid_at.any()


def test_the_wide_domain_takes_the_narrower_ones_data_and_states_its_depth():
    assert CLEVR_WIDE.covers(CLEVR) and CLEVR_WIDE.covers(CLEVR_PLUS) and not CLEVR_PLUS.covers(CLEVR_WIDE)
    assert "max_depth" not in CLEVR_PLUS.as_data()
    with pytest.raises(cbns.InputError, match="keeps 6 results at once; the limit is 5"):
        CLEVR_WIDE.program(["scene"] * 6 + ["union"] * 5 + ["count"])


def test_the_new_operations_leave_clevr_as_it_was_and_need_a_fitting_domain():
    assert (
        not set(EVERYDAY) & set(CLEVR.operations) and CLEVR_PLUS.tokens[: len(CLEVR.tokens)] == CLEVR.tokens
    )
    assert CLEVR_PLUS.covers(CLEVR) and not CLEVR.covers(CLEVR_PLUS) and not ROOMY.covers(CLEVR)
    with pytest.raises(cbns.InputError, match="attribute 'size'"):
        replace(SMALL, operations=CLEVR_PLUS.operations)
    with pytest.raises(cbns.InputError, match="no module for the operation 'outermost'"):
        cbns.ProbNMN(CLEVR_PLUS)
