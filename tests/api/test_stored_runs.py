"""Runs that a release wrote must open in every later one. Never write these folders again: add new ones."""

import json
import shutil
from pathlib import Path

import pytest

import cbns

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("name", ["shapes", "clevr"])
def test_a_run_of_format_1_still_answers_rightly(request, name):
    model = cbns.CBNS.load(STORED / f"format-1-{name}", device="cpu")
    frame = model.predict(request.getfixturevalue(name)["val"]).to_frame()
    assert frame["correct"].mean() > 0.9 and frame["confidence"].mean() > 0.85
    assert model.supervision.perception == {"shapes": "answers", "clevr": "scene labels"}[name]


def test_a_record_saved_again_with_sorted_keys_is_the_same_run(tmp_path):
    run = shutil.copytree(STORED / "format-1-shapes", tmp_path / "run")
    (run / "run.json").write_text(json.dumps(json.loads((run / "run.json").read_text()), sort_keys=True))
    [(program, _)] = cbns.CBNS.load(run).parse("Is a red shape above a circle?", width=1)
    assert program == "is(find[red], find[circle].shift[above])"


@pytest.mark.parametrize("name", ["shapes", "clevr"])
def test_a_prob_nmn_run_of_format_2_still_answers_rightly(request, name):
    model = cbns.ProbNMN.load(STORED / f"format-2-prob-nmn-{name}", device="cpu")
    scores = model.evaluate(request.getfixturevalue(name)["val"])
    assert scores.accuracy.value > 0.9 > scores.baselines["question_only"].value > 0.3
    assert scores.coding.reconstruction.value > 0.8
