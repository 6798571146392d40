import json
import logging
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

import cbns
from cbns import InputError
from cbns.inference.predictive.calibration import apply_platt

SHORT = {"programs": 6, "parser_steps": 3, "perception_steps": 3}


@pytest.fixture(scope="module")
def noisy(shapes):
    """Held-out questions, a fifth of them with the wrong answer, so that a good model makes errors."""
    other = {"yes": "no", "no": "yes"}
    test = shapes["test"]
    return replace(
        test, questions=[replace(q, answer=other[q.answer]) if q.index % 5 == 0 else q for q in test]
    )


@pytest.fixture(scope="module")
def calibrated_run(shapes_run, shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrated")
    cbns.CBNS.load(shapes_run, device="cpu").calibrate(shapes["test"], draws=10).save(folder)
    return folder


@pytest.mark.parametrize("method", ["shapes_model", "prob_nmn"])
def test_calibration_corrects_confidences_and_sets_cover(request, method, noisy):
    model, (asked, held_out) = request.getfixturevalue(method), noisy.by_image(150)
    before = model.predict(asked, draws=10)
    result = model.calibrate(held_out, draws=10).predict(asked, draws=10)
    assert result.answer == before.answer
    assert before.confidence.mean() > 0.9
    assert result.confidence.mean() == pytest.approx(1 - model.calibration.errors / 150, abs=0.03)
    brier = np.mean((result.confidence - result.to_frame().correct) ** 2)
    assert model.evaluate(asked, draws=10).brier.value == pytest.approx(brier)

    assert result.answer_sets(0.5) == [(answer,) for answer in result.answer]
    sets = result.answer_sets(0.95)
    assert [answer_set[0] for answer_set in sets] == result.answer
    assert (
        np.mean([question.answer in answer_set for question, answer_set in zip(asked, sets, strict=True)])
        > 0.9
    )
    assert result[:7].answer_sets(0.95) == sets[:7]

    assert result.selective(0.05).abstain.all() and "under 5%" in result.selective(0.05).reason[0]
    assert result.selective(0.05).answer_sets(0.95) == sets
    assert not result.selective(0.4).abstain.any()


def test_an_abstention_keeps_its_low_confidence_and_its_reason(calibrated_run, shapes_model, shapes):
    strange = replace(shapes["val"], questions=[replace(shapes["val"][0], text="is a purple shape a circle")])
    result = cbns.CBNS.load(calibrated_run).predict(strange, draws=10).selective(0.1)
    before = shapes_model.predict(strange, draws=10)[0]
    line = result._origin.state.calibration.record
    assert result[0].confidence == pytest.approx(apply_platt(before.confidence, line.slope, line.intercept))
    assert result[0].confidence < 0.5 and result[0].reason == before.reason


def test_a_guess_gets_a_larger_set_than_an_answer_with_the_same_draws(shapes_model, shapes):
    held_out = shapes["test"]
    unknown = [replace(q, text=f"{q.text} purple", answer="yes") for q in held_out[::4]]
    asked = replace(held_out, questions=[*held_out, *unknown])
    result = shapes_model.calibrate(asked, draws=10).predict(asked, draws=10)
    sizes = np.array([len(answer_set) for answer_set in result.answer_sets(0.97)])
    assert sizes[result.abstain].mean() > 1.5 and sizes[~result.abstain].mean() < 1.1


def test_a_calibration_is_only_for_its_own_draws(calibrated_run, shapes_model, shapes, caplog):
    with caplog.at_level(logging.WARNING):
        result = cbns.CBNS.load(calibrated_run).predict(shapes["val"][:8], draws=20)
    assert "not recalibrated" in caplog.text
    plain = shapes_model.predict(shapes["val"][:8], draws=20)
    assert (result.confidence == plain.confidence).all()
    with pytest.raises(InputError, match="calibrated for 10 draws on images, not for 20 draws"):
        result.answer_sets(0.9)
    with pytest.raises(InputError, match="--calibration-images"):
        plain.selective(0.01)


def test_fitted_images_and_questions_without_answers_do_not_calibrate(shapes_model, shapes):
    with pytest.raises(InputError, match="fitted on 20 of these images"):
        shapes_model.calibrate(shapes["train"][:20])
    with pytest.raises(InputError, match="needs questions with an image and an answer"):
        shapes_model.calibrate(replace(shapes["val"], questions=[replace(shapes["val"][0], answer=None)]))


def test_a_copy_of_a_fitted_image_under_another_name_is_left_out(clevr_model, clevr_folder, caplog):
    original, copy = (min((clevr_folder / "images" / name).iterdir()) for name in ("train", "val"))
    copy.write_bytes(original.read_bytes())
    assert clevr_model.calibrate(cbns.load(clevr_folder)["val"], draws=2).calibration.images == 3
    assert "leaves out 1 of its images" in caplog.text


def test_scenes_that_taught_only_the_parser_do_not_calibrate(clevr_folder):
    for image in (clevr_folder / "images/train").iterdir():
        image.unlink()
    data = cbns.load(clevr_folder)
    model = cbns.CBNS(data.domain, guide="variational-dropout", device="cpu").fit(data["train"], **SHORT)
    with pytest.raises(InputError, match="fitted on 24 of these"):
        model.calibrate(data["train"], gold_scenes=True)
    assert model.calibrate(data["val"], draws=2, gold_scenes=True).calibration.images == 4


@pytest.mark.parametrize(("kind", "more"), [(cbns.CBNS, {}), (cbns.NMN, {"joint_steps": 1})])
@pytest.mark.slow
def test_reserved_images_survive_a_resume_and_not_a_new_fit(kind, more, shapes, tmp_path, interrupt_at):
    train, options = shapes["train"][::16], SHORT | more
    whole = kind(shapes.domain, device="cpu").fit(train, **options, calibration_images=20)
    assert (whole.calibration.images, whole.supervision.questions) == (20, len(train) - 20)

    interrupt_at(5)
    with pytest.raises(KeyboardInterrupt):
        kind(shapes.domain, device="cpu").fit(train, **options, calibration_images=20, out=tmp_path)
    with pytest.raises(InputError, match="calibration_images=20, not 30"):
        kind(shapes.domain).fit(train, **options, calibration_images=30, out=tmp_path, resume=True)
    kind(shapes.domain, device="cpu").fit(train, **options, calibration_images=20, out=tmp_path, resume=True)
    assert kind.load(tmp_path).calibration == whole.calibration
    assert whole.fit(train, **options).calibration is None


def test_the_command_line_reserves_images(cli, refusal, clevr_folder, tmp_path):
    train = ("train", "cbns", clevr_folder, "--out", tmp_path, "--parser-steps", 2, "--perception-steps", 2)
    train += ("--guide", "variational-dropout")
    assert "would leave none" in refusal(*train, "--calibration-images", 24)
    assert "9 questions about 3 held-out images" in cli(*train, "--calibration-images", 3)


def test_predict_writes_the_decisions_that_python_makes(cli, refusal, calibrated_run, shapes_folder, shapes):
    predict = (
        "predict",
        shapes_folder,
        "--split",
        "val",
        "--model",
        calibrated_run,
        "--draws",
        10,
        "--out",
        "-",
    )
    lines = [json.loads(line) for line in cli(*predict, "--coverage", 0.99, "--max-error", 0.05).splitlines()]
    result = cbns.CBNS.load(calibrated_run).predict(shapes["val"], draws=10).selective(0.05)
    assert [tuple(line["answer_set"]) for line in lines] == result.answer_sets(0.99)
    assert [(line["abstain"], line["confidence"]) for line in lines] == [
        (p.abstain, p.confidence) for p in result
    ]
    assert "at least 459 calibration images, but the model has 256" in refusal(*predict, "--max-error", 0.01)
    assert "at least 999 calibration images" in refusal(*predict, "--coverage", 0.999)


def test_curves_match_counts_done_by_hand(shapes_model, shapes):
    result = shapes_model.predict(shapes["val"][:5], draws=1)
    stated = zip(result, ("yes", "yes", "no", "no", None), (0.95, 0.55, 0.55, 0.25, 0.0), strict=True)
    predictions = [
        structs.replace(prediction, answer=answer, confidence=sure) for prediction, answer, sure in stated
    ]
    result = replace(result, _predictions=predictions, _observed=["yes"] * 5)
    reliability, roc, risk = result.curves()
    assert reliability.to_numpy().tolist() == [[0.25, 0, 1], [0.55, 0.5, 2], [0.95, 1, 1]]
    assert np.diff(roc.false_positive_rate) @ roc.true_positive_rate.rolling(2).mean()[1:] == 3.5 / 4
    assert risk.to_numpy().tolist() == [[0.25, 0, 0.95], [0.75, 1 / 3, 0.55], [1, 0.5, 0.25]]
    assert result[:1].curves().roc.empty and result[:1].plot().png().startswith(b"\x89PNG")
    with pytest.raises(InputError, match="a true answer"):
        result[4:].curves()
