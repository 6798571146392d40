"""Runs that a release wrote must open in every later one. Never write these folders again: add new ones."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from new_method import BagOfWords
from stored import interface, store_predictions
from stored.store_runs import answers, answers_about_boxes, stored
from toy_boxes import CellDetector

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
    assert model.layers()["prior"][:2].tolist() == ["Normal(scale=1.0)", "Horseshoe(scale=0.1, centred=True)"]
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
def test_each_method_answers_as_the_release_that_stored_it_did(method, tmp_path):
    folders = stored(method, tmp_path)
    assert folders
    for folder in folders:
        then, now = json.loads((folder / "answers.json").read_text()), answers(open_run(folder, "cpu"))
        np.testing.assert_allclose(now["yes"], then["yes"], atol=0.03)
        for (program, probability), parse in zip(now["parses"], then["parses"], strict=True):
            assert [program, pytest.approx(probability, rel=1e-3)] == parse


def test_a_run_of_a_users_method_answers_as_when_it_was_stored():
    folder = STORED / "format-6-bag-of-words"
    then = json.loads((folder / "answers.json").read_text())
    now = answers(BagOfWords.load(folder, device="cpu"))
    np.testing.assert_allclose(now["yes"], then["yes"], atol=0.01)


def test_a_run_on_boxes_opens_whole_and_answers_as_when_it_was_stored(tmp_path):
    folders = stored("boxes", tmp_path)
    assert folders
    for folder in folders:
        model = cbns.CBNS.load(folder, perception=CellDetector, device="cpu")
        then = json.loads((folder / "answers.json").read_text())
        assert answers_about_boxes(model) == [[*row[:-1], pytest.approx(row[-1], abs=0.03)] for row in then]
        assert (model.supervision.images, model.calibration.images) == (35, 5) and model._state.speaker


def as_released(name):
    """Each question's answer, program, abstention and confidence, from 4beef59."""
    rows = map(json.loads, (STORED / f"{name}.jsonl").read_text().splitlines())
    return [[*row[:3], pytest.approx(row[3], abs=0.03)] for row in rows]


@pytest.mark.parametrize("name", store_predictions.RUNS)
def test_a_trained_run_predicts_what_it_did(name, tmp_path):
    assert store_predictions.predictions(name, tmp_path) == as_released(name)


def test_a_saved_result_of_format_1_opens_whole():
    result = cbns.Result.load(STORED / "result-format-1")
    rows = [[one.answer, one.program, one.abstain, one.confidence] for one in result]
    assert rows == as_released("format-1-shapes") and -0.2 < result.log_score() < 0


@pytest.mark.parametrize("path", sorted(STORED.glob("interface-*.json")), ids=lambda path: path.stem)
def test_every_call_and_flag_of_a_release_still_works_as_it_was_written(path):
    then, now = json.loads(path.read_text()), interface.describe()
    assert not then.keys() - now.keys()
    for label, before in then.items():
        if before is None or label.startswith("$"):
            assert before in (None, now[label]), label
            continue
        # A seed that is left out is still 0, except that a run which is resumed keeps the one it has.
        after = ["*seed=0" if one == "*seed=None" and "*seed=0" in before else one for one in now[label]]
        if label.startswith("cbns.priors."):  # a scale that is left out is now learned
            after = [old if new.endswith("=None") else new for old, new in zip(before, after, strict=False)]
        positional = [one for one in before if not one.startswith("*")]
        assert after[: len(positional)] == positional and set(before) <= set(after), label
        assert all("=" in one for one in set(after) - set(before)), f"{label} requires more"


def test_runs_of_rows_are_stored_as_ranges_and_come_back_whole(shapes, tmp_path):
    train = shapes["train"][::32]
    given = train.with_programs([*range(20), *range(30, 60)])
    model = cbns.MLE(train.domain).fit(given, parser_steps=1, perception_steps=1, out=tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["program_ranges"] == [[0, 20], [30, 60]]
    assert cbns.MLE.load(tmp_path).supervision == model.supervision
