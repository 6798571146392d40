"""Runs that a release wrote must open in every later one. Never write these folders again: add new ones."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from stored.store_runs import answers

import cbns
from cbns.cli.options import METHODS, open_run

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


def test_a_calibrated_refit_of_format_3_opens_whole(shapes):
    model = cbns.ProbNMN.load(STORED / "format-3-refit-shapes", device="cpu")
    assert model.layers()["prior"].tolist() == ["Normal(scale=1.0)", "Horseshoe(scale=0.1)"]
    result = model.predict(shapes["val"][::2])
    assert result.to_frame()["correct"].mean() > 0.9
    assert (
        model.calibration.images == 200
        and np.mean([len(answer_set) for answer_set in result.answer_sets(0.9)]) < 1.2
    )
    assert cbns.diagnose(result).findings[0].verdict == "fine"
    with pytest.raises(cbns.InputError, match="fitted on"):
        model.calibrate(shapes["train"][:20])


@pytest.mark.parametrize("method", METHODS)
def test_each_method_answers_as_the_release_that_stored_it_did(method):
    folders = sorted(STORED.glob(f"format-?-{method}"))
    assert folders
    for folder in folders:
        then, now = json.loads((folder / "answers.json").read_text()), answers(open_run(folder, "cpu"))
        np.testing.assert_allclose(now["yes"], then["yes"], atol=0.03)
        for (program, probability), stored in zip(now["parses"], then["parses"], strict=True):
            assert [program, pytest.approx(probability, rel=1e-3)] == stored


def test_runs_of_rows_are_stored_as_ranges_and_come_back_whole(shapes, tmp_path):
    train = shapes["train"][::32]
    given = train.with_programs([*range(20), *range(30, 60)])
    model = cbns.MLE(train.domain).fit(given, parser_steps=1, perception_steps=1, out=tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["program_ranges"] == [[0, 20], [30, 60]]
    assert cbns.MLE.load(tmp_path).supervision == model.supervision
