import copy
import json
import sys
from pathlib import Path

import numpy as np
import pyro
import pytest
import torch
from box_folders import write_yolo
from matplotlib.patches import Rectangle
from PIL import Image
from toy_boxes import CellDetector, picture, pictures

import cbns
from cbns.cli import main
from cbns.models.perception import detectors
from cbns.models.perception.proposals import CACHE

COFFEE = Path(__file__).parents[2] / "docs" / "coffee.jpg"
SHOWN = ["Ripe-Berry", None, "Box", "green berry", None, "Ripe-Berry", None, "Ripe-Berry"]


@pytest.fixture
def toy_detector(monkeypatch, made_once):
    monkeypatch.setattr(detectors, "OpenDetector", CellDetector)
    monkeypatch.setenv(CACHE, str(made_once("toy features", lambda folder: None)))


@pytest.fixture
def berries(toy_detector, made_once):
    def train(folder):
        write_yolo(folder / "data", {"train": pictures(40, 0), "valid": pictures(3, 1)})
        steps = ["--perception-steps", "120", "--guide", "variational-dropout"]
        assert main(["train", "cbns", str(folder / "data"), "--out", str(folder / "run"), *steps]) == 0

    return made_once("berries", train)


@pytest.fixture
def model(berries):
    return cbns.CBNS.load(berries / "run", device="cpu")


@pytest.fixture(scope="module")
def photos():
    return cbns.CBNS.pretrained("photos", device="cpu")


def test_one_command_learns_boxes_and_then_answers_in_plain_words(model):
    image = picture(SHOWN)[0]
    expected = {
        "How many ripe berries are there?": "3",
        "count the BERRIES": "4",
        "Is there a box?": "yes",
        "Are there more boxes than ripe-berries?": "no",
        "How many ripe berries are left of the box?": "2",
        "Are there at least three berries?": "yes",
        "What is the leftmost thing?": "ripe_berry",
    }
    found = {question: model.ask(image, question) for question in expected}
    assert {question: one.answer for question, one in found.items()} == expected
    assert not any(one.abstain for one in found.values())
    assert (model.supervision.images, model.calibration.images) == (35, 5)


def test_a_count_has_a_distribution_an_interval_and_boxes_in_the_images_own_pixels(model, tmp_path):
    image, objects = picture(SHOWN, size=(300, 120))
    image.save(tmp_path / "wide.png")
    result = model._result_of(tmp_path / "wide.png", "How many ripe berries are there?", 100, 0)
    [found] = result
    low, high = found.interval
    assert low <= 3 <= high and sum(found.probabilities[str(n)] for n in range(low, high + 1)) > 0.89
    assert np.allclose(sorted(found.boxes), sorted(box for _, box in objects), atol=0.1)
    assert sum(isinstance(one, Rectangle) for one in result.explain(0).axes[1].patches) == 3
    result.save(tmp_path / "result")
    assert cbns.Result.load(tmp_path / "result")[0].to_dict() == found.to_dict()


@pytest.mark.parametrize(
    "question", ["How many wheels are there?", "How many boxes are open?", "Why is it red?"]
)
def test_what_no_program_can_answer_is_an_abstention(model, question):
    found = model.ask(picture(SHOWN)[0], question)
    assert found.abstain and found.confidence < 0.8


def test_more_objects_than_the_limit_is_no_silently_low_count(model, monkeypatch):
    monkeypatch.setattr(CellDetector, "cells", 11)
    found = model.ask(picture(["Box"] * 121, (99, 99), 11)[0], "How many boxes are there?")
    assert found.abstain and "limit of 67" in found.reason


def test_neither_a_second_question_nor_a_refit_runs_the_detector_again(model, berries):
    image, train = picture(SHOWN[::-1], (97, 61))[0], cbns.load(berries / "data")["train"]
    model.ask(image, "Is there a box?")
    before = len(CellDetector.calls)
    refitted = model.refit(train, layers="perception", prior="normal", guide="mean-field", steps=5)
    assert refitted.ask(image, "How many boxes?").answer == "1"
    assert len(CellDetector.calls) == before
    model.ask(image.rotate(180), "Is there a box?")
    assert len(CellDetector.calls) == before + 1


def test_predict_and_evaluate_take_the_domain_from_the_model(berries, cli, tmp_path):
    picture(SHOWN)[0].save(tmp_path / "a.png")
    rows = [
        "image,question,answer",
        "a.png,How many boxes are there?,one",
        "a.png,What is the weather?,sunny",
    ]
    (tmp_path / "questions.csv").write_text("\n".join(rows))
    scores = json.loads(cli("evaluate", tmp_path, "--split", "val", "--model", berries / "run", "--json"))
    assert (scores["scored"], scores["errors"], scores["abstained"]) == (2, 1, 1)
    lines = cli("predict", berries / "data", "--split", "val", "--model", berries / "run", "--out", "-")
    assert [json.loads(line)["answer"] for line in lines.splitlines()] == [
        question.answer for question in cbns.load(berries / "data")["val"]
    ]


def test_pyros_tools_and_the_checks_work_on_photographs(model, berries):
    val = cbns.load(berries / "data")["val"][:3]
    empty = pyro.poutine.condition(model.predict, {"scene.exists": torch.zeros(100)})(val, draws=10)
    assert empty.answer == ["0"] * 3 != model.predict(val, draws=10).answer
    assert np.isfinite(pyro.infer.Trace_ELBO().loss(model.model, model.guide, model.batch(val)))
    assert model.predict(val, draws=10).uncertainty().total.between(0, 1).all()
    assert model.posterior_check(val).to_frame().shape[0] > 0
    assert model.predict(val, draws=10, gold_scenes=True).answer == [question.answer for question in val]


def test_a_detector_of_ones_own_keeps_to_the_protocol(berries):
    domain = cbns.load(berries / "data").domain
    model = cbns.MLE(domain, perception=CellDetector)
    batch = model.batch(cbns.load(berries / "data")["val"][:1], observe=False)
    assert pyro.poutine.trace(model.model).get_trace(batch).nodes["scene.class"]["value"].shape == (1, 100)
    with pytest.raises(cbns.InputError, match=r"\(features, boxes, log_odds\)"):
        cbns.CBNS(domain, perception=torch.nn.Identity())


def test_a_copy_of_the_pyro_model_shares_its_detector(model):
    assert copy.deepcopy(model._guides()[0].model).screen.proposer is model._guides()[0].model.screen.proposer


def test_a_comparison_claims_no_augmentation_for_a_detector_of_ones_own(berries):
    val = cbns.load(berries / "data")["val"]
    model = cbns.MLE(val.domain, perception=CellDetector).fit(val, parser_steps=1, perception_steps=1)
    assert model.predict(val[:1], draws=2)._origin.aids["augmentation"] is None


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: cbns.NSCL(cbns.PHOTOS), "cbns and mle"),
        (lambda: cbns.CBNS(cbns.PHOTOS, parts={"framing": True}), "framing"),
        (lambda: cbns.CBNS(cbns.CLEVR, detector=detectors.DETR), "Boxes"),
        (lambda: cbns.CBNS.pretrained("cats"), "clevr, photos"),
    ],
)
def test_an_option_that_does_not_go_with_boxes_is_refused(make, cause):
    with pytest.raises(cbns.InputError, match=cause):
        make()


@pytest.mark.parametrize(
    ("question", "program"),
    [
        ("How many dogs are left of the car?", "scene.[car].unique.relate[left].[dog].noticed.count"),
        ("how many HOT-DOGS", "scene.[hot_dog].noticed.count"),
        ("Is there a sofa in the image?", "scene.[couch].exist"),
        ("Are there any vehicles?", "scene.among[vehicle].exist"),
        ("How many orange cats are there?", "scene.[cat].filter_color[orange].noticed.count"),
        ("Is there an orange?", "scene.[orange_fruit].exist"),
        ("What colour is the girafe?", "scene.[giraffe].unique.query_color"),
        (
            "Are there fewer knives than forks?",
            "less_than(scene.[knife].noticed.count, scene.[fork].noticed.count)",
        ),
        ("Are there more than 20 sheep?", "greater_than(scene.[sheep].noticed.count, number[20])"),
        ("How many women are there?", "scene.[person].noticed.unexpressed.count"),
        ("Is the dog not black?", "scene.unexpressed.exist"),
        ("How many dog bowls are there?", "scene.unexpressed.count"),
        ("Is there a woman on the left?", "scene.[person].half[left].unexpressed.exist"),
        ("Is the dog asleep?", "scene.unexpressed.exist"),
    ],
)
def test_the_shipped_photo_model_reads_everyday_questions(photos, question, program):
    [(found, _)] = photos.parse(question, width=1)
    assert found.replace(".filter_class", ".").replace("filter_notice[noticed]", "noticed") == program


def test_without_the_extra_one_line_says_what_to_do(refusal, monkeypatch, tmp_path):
    monkeypatch.setenv(CACHE, str(tmp_path))
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "cbns[photos]" in refusal("ask", COFFEE, "Is there a cup?", "--model", "photos")


@pytest.mark.slow
def test_without_a_network_one_line_says_what_to_do(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(
        cbns.InputError, match=r"^nobody/detr could not be loaded; its first use needs a network.*\)$"
    ):
        detectors.ClosedDetector("nobody/detr", ["cup"])


@pytest.mark.slow
def test_the_real_detector_answers_about_a_photograph_however_it_was_saved(cli, monkeypatch, tmp_path):
    monkeypatch.setenv(CACHE, str(tmp_path))
    printed = cli(
        "ask", COFFEE, "How many cups are there?", "--model", "photos", "--plot", tmp_path / "why.png"
    )
    assert "answer      1\n" in printed and "interval" in printed and (tmp_path / "why.png").exists()
    model, turned = cbns.CBNS.pretrained("photos"), Image.open(COFFEE).rotate(90, expand=True)
    (exif := turned.getexif())[0x0112] = 6
    turned.save(tmp_path / "turned.webp", exif=exif)
    for image in (COFFEE, tmp_path / "turned.webp"):
        asked = ("Is there a spoon?", "Is there a dog?", "Is the cup left of the spoon?")
        assert [model.ask(image, question).answer for question in asked] == ["yes", "no", "yes"]
    assert "--model photos" in cli("ask", COFFEE, "Is there a cube?")


@pytest.mark.slow
def test_the_open_detector_finds_a_class_by_its_name():
    image = torch.from_numpy(np.array(Image.open(COFFEE))).permute(2, 0, 1)[None] / 255
    with torch.no_grad():
        features, found, log_odds = detectors.OpenDetector(detectors.OWL_VIT, ["coffee cup", "zebra"])(image)
    left, top, right, bottom = found[0, log_odds[0, :, 0].argmax()]
    assert left < 290 < right and top < 140 < bottom and log_odds[..., 0].max() > log_odds[..., 1].max() + 2
    assert features.shape == (1, 576, detectors.OpenDetector.features)
