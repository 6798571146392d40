import numpy as np
from PIL import Image

from cbns.analysis.readable import readable
from cbns.inference.predictive.prediction import Prediction, Step


def said(*steps, confidence=0.7):
    return readable(
        Prediction(
            question_index=0,
            question="",
            image="",
            answer="2",
            confidence=confidence,
            p_valid=1.0,
            abstain=False,
            reason=None,
            program="",
            probabilities={"2": 0.7, "1": 0.2, "3": 0.1},
            steps=tuple(Step(*step) for step in steps),
        )
    )


def test_the_text_names_the_runners_up_and_the_weakest_step():
    text = said(("scene", (), 0.9), ("filter_color[red]", (), 0.7), ("count", "2", 0.6))
    assert "runners-up  1 at 0.200, 3 at 0.100" in text and text.endswith("step 2, filter_color[red]")
    assert said(("scene", (), 0.5), ("unique", "invalid", 1.0)).endswith("step 2, unique")
    assert "weakest" not in said(("scene", (), 1.0))


def test_runners_up_fall_with_the_answers_confidence():
    assert "runners-up  1 at 0.050, 3 at 0.025" in said(confidence=0.7 / 4)


def test_each_panel_rings_its_steps_objects_in_an_image_of_any_size(clevr_model, clevr, clevr_original):
    question = clevr["val"][0]
    image = Image.open(clevr_original / "images/val" / question.image).resize((960, 640))
    prediction, figure = clevr_model.ask(image, question.text), clevr_model.explain(image, question.text)
    assert len(figure.axes) == len(prediction.steps) and figure.axes[0].get_xlim() == (0, 960)
    for axes, step in zip(figure.axes, prediction.steps, strict=True):
        chosen = [
            thing.centre for thing in prediction.objects if thing.slot in np.atleast_1d(step.result).tolist()
        ]
        assert [tuple(ring.get_xydata()[0]) for ring in axes.lines] == chosen
    assert figure.axes[0].lines and question.text in figure.get_suptitle()


def test_neural_modules_are_drawn_with_their_attention(prob_nmn, shapes):
    result = prob_nmn.predict(shapes["val"][::200])
    *attending, last = result.explain(-1).axes
    for axes, step in zip(attending, result[-1].steps, strict=False):
        opacity = axes.images[1].get_array()[..., 3]
        assert tuple(np.flatnonzero(opacity > 0.3)) == step.result
    assert attending and len(last.images) == 1


def test_ask_writes_a_plot_but_never_over_its_image(cli, refusal, clevr_folder, clevr_run, tmp_path):
    image = clevr_folder / "images/val/CLEVR_val_000000.png"
    ask = ("ask", image, r"Any $\nonsense{ cubes$?", "--model", clevr_run, "--plot")
    assert "abstains" in cli(*ask, tmp_path / "new/why.PNG")
    assert Image.open(tmp_path / "new/why.PNG").format == "PNG"
    assert "overwrite the image" in refusal(*ask, image)
    assert "ends in one of" in refusal(*ask, tmp_path / "why")


def test_answers_alone_keep_one_line_for_each_question(cli, clevr_folder, clevr_run, clevr_model, clevr):
    (clevr_folder / "images/val/CLEVR_val_000000.png").unlink()
    lines = cli(
        "predict", clevr_folder, "--split", "val", "--model", clevr_run, "--out", "-", "--answers-only"
    )
    expected = [
        "" if prediction.image.endswith("0.png") else prediction.answer
        for prediction in clevr_model.predict(clevr["val"])
    ]
    assert lines.splitlines() == expected
