"""Results that are saved, and those of other systems."""

import copy
import json
import math

import numpy as np
import pandas as pd
import pytest

import cbns
from cbns import InputError, Result


def whole(result):
    return [(one.to_dict(), None if one.draws is None else one.draws.tolist()) for one in result]


def test_a_saved_result_opens_whole_and_compares_as_before(clevr_model, clevr_folder, tmp_path):
    (clevr_folder / "images/val/CLEVR_val_000001.png").unlink()
    val = cbns.load(clevr_folder)["val"]
    result = clevr_model.calibrate(val, draws=5).predict(val, draws=5)
    result.save(tmp_path / "result")
    record = tmp_path / "result/result.json"
    record.write_text(json.dumps(json.loads(record.read_text()), sort_keys=True))
    for again in (Result.load(tmp_path / "result"), copy.deepcopy(result)):
        assert whole(again) == whole(result) and again.to_frame().equals(result.to_frame())
        assert again.answer_sets(0.5) == result.answer_sets(0.5) and again.log_score() == result.log_score()
        comparison = cbns.compare({"then": result, "now": again})
        assert not comparison.to_frame().loc["now"].filter(like="_difference").any()
        assert comparison.conditions()["then"].equals(comparison.conditions()["now"])
        assert again.to_arviz()["posterior_predictive"]["answer"].shape == (1, 5, 9)
        assert again.explain(0).axes and cbns.diagnose(again).findings[0].topic.startswith("ELBO of")
        with pytest.raises(InputError, match="needs the model"):
            again.uncertainty()


def test_a_result_is_replaced_only_by_force_and_damage_is_named(shapes_model, shapes, tmp_path):
    result = shapes_model.predict(shapes["val"][:3], draws=2)
    result.save(tmp_path)
    with pytest.raises(InputError, match="already holds a result"):
        result[:1].save(tmp_path)
    result[:1].save(tmp_path, force=True)
    assert len(Result.load(tmp_path)) == 1 and len(list(tmp_path.iterdir())) == 2
    next(tmp_path.glob("*.safetensors")).write_bytes(b"cut")
    with pytest.raises(InputError, match="the draws are damaged"):
        Result.load(tmp_path)
    with pytest.raises(InputError, match="no such result"):
        Result.load(tmp_path / "gone")


def test_another_systems_answers_get_the_scores_worked_out_by_hand(shapes, tmp_path):
    val = shapes["val"][::64]
    truth, other = [question.answer for question in val], {"yes": "No", "no": True}
    answers = pd.Series([truth[0], {truth[1]: 0.6, other[truth[1]]: 0.4}, other[truth[2]], None])
    result = Result.from_answers(val, answers, np.array([0.9, 0.5, 0.8, 0]), name="theirs")
    result.save(tmp_path / "saved")
    comparison = cbns.compare({"theirs": Result.load(tmp_path / "saved")})
    row = comparison.to_frame().loc["theirs"]
    assert (row.accuracy, row.brier) == pytest.approx((2 / 3, (0.1**2 + 0.5**2 + 0.8**2) / 3))
    assert row.log_score == pytest.approx(math.log(0.9 * 0.6 * 0.2) / 3) == result.log_score()
    assert "Left out 1" in repr(comparison)


def test_another_system_stands_beside_ours_in_a_report(shapes_model, shapes, tmp_path):
    val = shapes["val"][::16]
    theirs = Result.from_answers(val, ["no"] * len(val), name="always no")
    comparison = cbns.compare({"always no": theirs, "CBNS": shapes_model.predict(val, draws=4)})
    table = comparison.to_frame()
    assert table.accuracy["always no"] == table.accuracy["majority"] and np.isfinite(theirs.log_score())
    assert comparison.conditions().loc["draws"].tolist() == ["not known", "4"]
    assert "may not be like for like" in repr(comparison) and "prediction seed" not in repr(comparison)
    assert "always no" in comparison.save(tmp_path).read_text(encoding="utf-8")
    with pytest.raises(InputError, match="these predictions are always no's"):
        cbns.diagnose(theirs)


@pytest.mark.parametrize(
    ("answers", "confidence", "cause"),
    [
        (["no"], None, "answers has 1 entries, but the split has 2"),
        ("no", None, "a list with one entry for each question, not str"),
        (["no", "no"], [0.5, 90], "row 1: expected a probability from 0 to 1, not 90"),
        ([{"no": 0.7, "yes": 0.7}, "no"], None, "row 0: .* at most 1, not 1.4"),
    ],
)
def test_what_is_no_prediction_is_refused(shapes, answers, confidence, cause):
    with pytest.raises(InputError, match=cause):
        Result.from_answers(shapes["val"][:2], answers, confidence)


def test_the_log_score_is_a_number_with_its_interval(shapes_model, shapes):
    score = shapes_model.predict(shapes["val"], draws=3).log_score()
    assert score.low <= score == score.value <= score.high < 0 and score.count == 256
    assert (f"{score:.2f}", np.exp(score), -2 * score) == (
        f"{score.value:.2f}",
        np.exp(score.value),
        -2 * score.value,
    )
    assert score == shapes_model.evaluate(shapes["val"], draws=3).log_score
    assert copy.deepcopy(score).low == score.low and json.loads(json.dumps(score)) == score.value


def test_another_systems_answers_are_read_as_those_of_a_file_are(clevr):
    written = ["grey", "Three", "ball", "Y", {"03": 0.3, "three": 0.3, "2": 0.4}, "mauve"]
    result = cbns.Result.from_answers(clevr["val"][:6], written)
    assert result.answer == ["gray", "3", "sphere", "yes", "3", "mauve"]


def test_another_systems_ones_and_zeros_are_read_by_the_kind_of_question(clevr, shapes):
    for split in (clevr["val"], shapes["val"]):
        truth = [question.answer for question in split]
        written = [{"yes": 1, "no": 0}.get(answer, answer) for answer in truth]
        assert cbns.Result.from_answers(split, written).answer == truth


def test_another_systems_answers_may_be_rows_but_not_blanks(shapes, caplog):
    two = shapes["val"][:2]
    assert cbns.Result.from_answers(two, np.array([[0.2, 0.8], [0.9, 0.1]])).answer == ["yes", "no"]
    with pytest.raises(cbns.InputError, match="row 1: the answer is blank"):
        cbns.Result.from_answers(two, ["yes", ""])
    cbns.Result.from_answers(two, ["yes", "mauve"])
    assert "count as wrong: 'mauve'" in caplog.text
