import itertools
import json

import interpreter
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import poutine
from random_cases import SMALL, random_program, random_scene

import cbns
from cbns import CLEVR, CLEVR_PLUS, CLEVR_WIDE, SHAPES
from cbns.domains.clevr.programs import Node, running_order
from cbns.domains.data.batch import Objects
from cbns.executors.interpreter import execute
from cbns.executors.programs import OBJECT, SET
from cbns.executors.scenes import Scene, one_hot_attributes


def read_step(domain, token, value):
    if token.output == SET:
        return set(value.nonzero()[:, 0].tolist())
    return int(value.argmax()) if token.output == OBJECT else domain.answers[value.argmax()]


def as_read(token, result):
    return result if token.output in (SET, OBJECT) else interpreter.label(result)


@pytest.mark.parametrize(
    ("domain", "slots"), [(CLEVR, 3), (CLEVR, 10), (CLEVR_PLUS, 8), (CLEVR_WIDE, 7), (SHAPES, 9), (SMALL, 3)]
)
@given(seed=st.integers(0, 10**6))
def test_every_step_agrees_with_the_interpreter(domain, slots, seed):
    rng = np.random.default_rng(seed)
    scene, things, related = random_scene(domain, rng, slots)
    programs = [random_program(domain, rng) for _ in range(12)]
    traced = poutine.trace(execute).get_trace(domain, domain.encode(programs), scene).nodes
    outcome = traced["_RETURN"]["value"]
    for row, program in enumerate(programs):
        try:
            results = interpreter.run(
                [token.text for token in program], things, related, scene.centres.tolist()
            )
        except interpreter.Invalid as failure:
            assert (outcome.invalid_at[row], outcome.p_valid[row]) == (failure.step, 0)
            continue
        assert (outcome.invalid_at[row], outcome.p_valid[row], outcome.result[row].max()) == (0, 1, 1)
        for step, (token, result) in enumerate(zip(program, results, strict=True), 1):
            assert read_step(domain, token, traced[f"step.{step}"]["value"][row]) == as_read(token, result)


@given(st.lists(st.sampled_from([token.text for token in SMALL.tokens] + ["scene"] * 6), max_size=8))
def test_any_token_sequence_fails_where_the_interpreter_does(tokens):
    scene, things, related = random_scene(SMALL, np.random.default_rng(len(tokens)), 3)
    try:
        interpreter.run(tokens, things, related)
        expected = 0
    except interpreter.Invalid as failure:
        expected = failure.step
    assert execute(SMALL, SMALL.encode([SMALL.program(tokens)]), scene).invalid_at.item() == expected


@pytest.mark.parametrize(
    "program",
    [
        "scene.filter_tone[dark].count",
        "scene.filter_tone[dark].exist",
        "scene.unique.query_tone",
    ],
)
def test_on_probabilities_it_equals_the_sum_over_all_scenes(program):
    exists, dark = torch.tensor([0.9, 0.4, 0.2]), torch.tensor([0.3, 0.8, 0.5])
    expected = torch.zeros(len(SMALL.answers))
    for states in itertools.product((None, "dark", "pale"), repeat=3):
        chance = {None: 1 - exists, "dark": exists * dark, "pale": exists * (1 - dark)}
        things = [state and {"tone": state} for state in states]
        try:
            result = interpreter.run([token.text for token in SMALL.program(program)], things, {})[-1]
        except interpreter.Invalid:
            continue
        weight = torch.stack([chance[state][slot] for slot, state in enumerate(states)]).prod()
        expected[SMALL.answers.index(interpreter.label(result))] += weight
    scene = Scene(exists, torch.stack([dark, 1 - dark], -1), torch.zeros(1, 3, 3))
    outcome = execute(SMALL, SMALL.encode([program]), scene)
    torch.testing.assert_close((outcome.result * outcome.p_valid[:, None])[0], expected)


def test_gradients_match_finite_differences_for_every_operation():
    rng = np.random.default_rng(0)
    programs = [random_program(SMALL, rng) for _ in range(40)]
    assert {token.operation for program in programs for token in program} == set(SMALL.operations)

    def outcome(exists, attributes, relations):
        scene = Scene(exists.sigmoid(), attributes.softmax(-1), relations.sigmoid())
        walk = execute(SMALL, SMALL.encode(programs), scene)
        return walk.result * walk.p_valid[:, None]

    inputs = [
        torch.randn(shape, dtype=torch.double, requires_grad=True) for shape in ((3,), (3, 2), (1, 3, 3))
    ]
    assert torch.autograd.gradcheck(outcome, inputs, fast_mode=True)


def test_draws_and_questions_broadcast():
    rng = np.random.default_rng(1)
    scenes = [[random_scene(CLEVR, rng, 6)[0] for _ in range(2)] for _ in range(3)]
    fields = ("exists", "attributes", "relations")
    stacked = Scene(
        *(torch.stack([torch.stack([getattr(s, f) for s in row]) for row in scenes]) for f in fields)
    )
    programs = CLEVR.encode(random_program(CLEVR, rng) for _ in range(5))
    scene_of = torch.tensor([0, 1, 1, 0, 1])
    together = execute(CLEVR, programs, stacked, scene_of)
    for draw, question in itertools.product(range(3), range(5)):
        alone = execute(CLEVR, programs[question], scenes[draw][scene_of[question]])
        torch.testing.assert_close(together.result[draw, question], alone.result)
        assert together.invalid_at[draw, question] == alone.invalid_at


def test_conditioning_on_a_step_changes_what_follows():
    scene = Scene(torch.ones(3), torch.eye(2)[[0, 0, 1]], torch.zeros(1, 3, 3))
    program = SMALL.encode(["scene.filter_tone[dark].count"])
    nothing = {"step.2": torch.zeros(1, len(SMALL.answers))}
    assert SMALL.answers[execute(SMALL, program, scene).result.argmax()] == "2"
    assert SMALL.answers[poutine.condition(execute, nothing)(SMALL, program, scene).result.argmax()] == "0"


def run_on_gold_scenes(split):
    objects = Objects.of(CLEVR, [split.scenes[question.image] for question in split])
    attributes = one_hot_attributes(CLEVR, list(objects.attributes.unbind(-1)))
    scene = Scene(objects.exists.float(), attributes, objects.relations)
    return poutine.trace(execute).get_trace(CLEVR, CLEVR.encode(q.program for q in split), scene).nodes


@pytest.mark.parametrize("pattern", ["clevr/questions/CLEVR_train_questions.json", "closure/**/*.json"])
@pytest.mark.slow
def test_every_published_step_output(real_data, pattern):
    paths = sorted(real_data.glob(pattern))
    assert paths
    for path in paths:
        split = cbns.load(real_data / "clevr", questions=path)["train"]
        traced = run_on_gold_scenes(split)
        for row, (question, record) in enumerate(
            zip(split, json.loads(path.read_text())["questions"], strict=True)
        ):
            nodes = record["program"]
            order = running_order([Node(inputs=node["inputs"]) for node in nodes], CLEVR.max_steps)
            for step, (token, number) in enumerate(zip(question.program, order, strict=True), 1):
                output = nodes[number]["_output"]
                expected = set(output) if token.output == SET else as_read(token, output)
                assert read_step(CLEVR, token, traced[f"step.{step}"]["value"][row]) == expected


def test_published_validation_answers(real_data):
    val = cbns.load(real_data / "clevr")["val"]
    val = val[[row for row, question in enumerate(val) if question.image in val.scenes]]
    outcome = run_on_gold_scenes(val)["_RETURN"]["value"]
    assert [CLEVR.answers[best] for best in outcome.result.argmax(-1)] == [q.answer for q in val]
    assert outcome.p_valid.all()
