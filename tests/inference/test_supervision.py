from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from flat_clevr import SCENES, edit

import cbns
from cbns import CLEVR, SHAPES, InputError
from cbns.domains.augment.questions import Pair, QuestionAugmenter, induce_lexicon
from cbns.domains.data.text import question_words
from cbns.domains.shapes.questions import wording
from cbns.inference.stages.supervision import choose_programs


def pairs_of(split, count):
    return [Pair(split[row].words, split[row].program) for row in choose_programs(split, count, 0)]


def test_the_choice_is_exact_seeded_and_spread_over_families(clevr):
    rows = choose_programs(clevr["train"], 9, seed=1)
    assert rows == choose_programs(clevr["train"], 9, seed=1) != choose_programs(clevr["train"], 9, seed=2)
    assert list(Counter(row % 3 for row in rows).values()) == [3, 3, 3]


def test_on_a_grid_distinct_questions_count(shapes):
    assert len({pair.words for pair in pairs_of(shapes["train"], 42)}) == 42
    with pytest.raises(InputError, match="64 distinct questions have one"):
        choose_programs(shapes["train"], 65, 0)


@pytest.mark.parametrize("name", ["shapes", "clevr"])
@pytest.mark.slow
def test_no_other_program_is_learned_from(request, name, tmp_path):
    train = request.getfixturevalue(name)["train"]
    chosen = choose_programs(train, 12, 0)
    spoiled = [
        q if row in chosen else replace(q, read_program=train[0].read_program) for row, q in enumerate(train)
    ]
    for folder, split in {"given": train, "spoiled": replace(train, questions=spoiled)}.items():
        model = cbns.CBNS(train.domain, guide="variational-dropout", device="cpu")
        model.fit(split, programs=12, parser_steps=2, perception_steps=2, out=tmp_path / folder)
    assert model.supervision.program_rows == tuple(chosen)
    assert (tmp_path / "given/run.json").read_text() == (tmp_path / "spoiled/run.json").read_text()


def test_without_scene_labels_perception_learns_from_answers(clevr_folder):
    edit(clevr_folder, SCENES.format("train"), lambda scene: scene.update(objects=[{}, {}]))
    model = cbns.CBNS(CLEVR, guide="variational-dropout").fit(
        cbns.load(clevr_folder)["train"], parser_steps=2, perception_steps=2
    )
    assert model.supervision.perception == "answers"


def test_augmented_pairs_still_say_what_their_programs_do(shapes):
    pairs, rng = pairs_of(shapes["train"], 42), np.random.default_rng(0)
    augment = QuestionAugmenter(SHAPES, pairs)
    made = {augment(pair, rng) for pair in pairs * 10}
    assert len(made) > 200
    for words, program in made:
        said = question_words(wording(SHAPES, program))
        assert [w for w in words if w not in ("a", "shape")] == [w for w in said if w not in ("a", "shape")]


def test_augmentation_repeats_a_relation_that_no_pair_repeats(shapes):
    def repeats(program):
        return len(program) == 5 and program[2] == program[3]

    pairs = [pair for pair in pairs_of(shapes["train"], 42) if not repeats(pair.program)]
    augment, rng = QuestionAugmenter(SHAPES, pairs), np.random.default_rng(0)
    assert any(repeats(augment(pair, rng).program) for pair in pairs * 5)


def test_the_lexicon_finds_clevrs_synonyms(real_data):
    lexicon = induce_lexicon(pairs_of(cbns.load(real_data / "clevr")["train"], 630))
    expected = {"ball": "sphere", "blocks": "cube", "shiny": "metal", "matte": "rubber", "tiny": "small"}
    assert {word: lexicon.get(word) for word in expected} == expected
