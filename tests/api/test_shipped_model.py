import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image

import cbns
from cbns.domains.clevr.everyday_questions import EverydayWriter
from cbns.domains.clevr.renderer import Arrangement, Camera, Solid, render
from cbns.domains.data.images import as_pillow
from cbns.domains.data.spelling import meant
from cbns.executors.programs import EVERYDAY
from cbns.methods.cbns import SHIPPED

# From left to right in the picture. The cylinder is the nearest to the viewer.
SOLIDS = (
    Solid("small", "red", "rubber", "cube", -2.2, -2.2, 20),
    Solid("large", "blue", "metal", "sphere", -0.8, -0.4, 0),
    Solid("small", "red", "metal", "cylinder", 2.6, -0.8, 0),
    Solid("small", "green", "rubber", "cube", 1.0, 2.2, 60),
)


@pytest.fixture(scope="module")
def model():
    return cbns.CBNS.pretrained(device="cpu")


@pytest.fixture(scope="module")
def image():
    return as_pillow(render(Arrangement(Camera((7.48, -6.51, 5.34)), SOLIDS)))


def test_it_is_within_its_size():
    assert 0 < sum(path.stat().st_size for path in SHIPPED.iterdir()) <= 8_000_000


@pytest.mark.parametrize(
    ("question", "answer"),
    {
        "What colour is the leftmost object?": "red",
        "what shape's the biggest thing": "sphere",
        "What color is the cube nearest to the ball?": "red",
        "What shape is between the cubes?": "sphere",
        "Are all the cubes the same size?": "yes",
        "Are all of the boxes red?": "no",
        "What is the most common colour?": "red",
        "How many kinds of shape are there?": "3",
        "How many objects aren't shiny?": "2",
        "How many cubes don't have the same color as the cylinder?": "1",
        "How many green/blue things are there?": "2",
        "How many cubes & spheres are there>": "3",
        "How mnay cubse are there": "2",
        "What is the colr of the smalest sphre?": "blue",
        "Is there a golden orb?": "no",
        "Is the cube that is the same color as the cylinder the same size as the sphere?": "no",
    }.items(),
)
def test_it_answers_as_people_ask(model, image, question, answer):
    prediction = model.ask(image, question)
    assert (prediction.answer, prediction.abstain) == (answer, False), prediction.program


@pytest.mark.parametrize(
    ("question", "reason"),
    {
        "What size is the purple ball?": "no object matches",
        "Are all the yellow things shiny?": "no object matches",
        "How many dogs are there?": "does not know 'dogs'",
        "How many tubes are there?": "does not know 'tubes'",
        "How many cameras are there?": "no operation can express",
        "What color is the background?": "no operation can express",
        "Is there more than one cube?": "no operation can express",
        "How many objects are on the left?": "no operation can express",
        "How many more spheres than cubes?": "no operation can express",
        "how many FEWER cylinders than balls are there": "no operation can express",
        "Is there a green cube next to the cylinder?": "no operation can express",
        "Is there a \U0001f534 ball?": "does not know '\U0001f534'",
        "Is the number of cubes < the number of spheres?": "does not know '<'",
        "thanks": "does not know 'thanks'",
        "Is the ball touching the cylinder?": "does not know 'touching'",
    }.items(),
)
def test_it_abstains_and_says_why(model, image, question, reason):
    prediction = model.ask(image, question)
    assert prediction.abstain and reason in prediction.reason
    # Despite one unknown word, its guess at a person's question is right more often than not.
    assert prediction.confidence < (0.75 if "does not know" in reason else 0.5)


def test_only_a_slip_is_mended():
    known = {"cube", "green", "grey", "balls", "smallest"}
    assert [meant(word, known) for word in ("cueb", "gren", "smallestt")] == ["cube", "green", "smallest"]
    assert not any(meant(word, known) for word in ("tube", "walls", "grez1", "cb", "x" * 10**6))


@pytest.mark.parametrize("kind", ["photograph", "grey photograph", "noise", "black", "ground"])
def test_an_image_of_another_world_gets_no_confident_count(model, kind):
    photograph = Image.fromarray(load_sample_image("china.jpg"))
    image = {
        "photograph": photograph,
        "grey photograph": photograph.convert("L"),
        "noise": torch.randint(256, (3, 320, 480), dtype=torch.uint8),
        "black": Image.new("RGB", (640, 480)),
        "ground": Image.new("RGB", (480, 320), (115, 113, 110)),
    }[kind]
    prediction = model.ask(image, "How many objects are there?")
    assert prediction.abstain and "the image is unlike" in prediction.reason and prediction.confidence <= 0.25


@pytest.mark.parametrize("colour", ["black", "white"])
def test_a_wide_border_is_named_and_a_thin_one_changes_nothing(model, image, colour):
    for framed in (ImageOps.pad(image, (480, 420), color=colour), ImageOps.expand(image, 30, colour)):
        assert "it has a border" in model.ask(framed, "How many cubes are there?", draws=20).reason
    thin = model.ask(ImageOps.expand(image, 2, colour), "How many cubes are there?", draws=20)
    assert (thin.answer, thin.abstain) == ("2", False)


def test_an_image_saved_in_any_ordinary_way_gives_the_same_answer(model, image, tmp_path):
    (turned := Image.Exif())[0x0112] = 6
    ways = {
        "alpha.png": (image.convert("RGBA"), {}),
        "palette.png": (image.quantize(256), {}),
        "dithered.png": (image.convert("P"), {}),
        "plain.jpg": (image, {"quality": 85}),
        "turned.jpg": (image.rotate(90, expand=True), {"exif": turned}),
        "alpha.webp": (image.convert("RGBA"), {}),
        "large.png": (image.resize((1440, 960)), {}),
        "small.jpg": (image.resize((240, 160)), {}),
        "stretched.png": (image.resize((224, 224)), {}),
    }
    for name, (saved, options) in ways.items():
        saved.save(tmp_path / name, **options)
        prediction = model.ask(tmp_path / name, "What shape is the red thing right of the ball?", draws=20)
        assert (prediction.answer, prediction.abstain) == ("cylinder", False), name


@pytest.mark.slow
def test_the_commands_need_no_model_and_ask_imports_nothing_heavy(
    cli, refusal, image, shapes_folder, tmp_path
):
    cli("generate", "clevr-plus", "--images", 12, "--out", tmp_path / "data")
    scores = json.loads(cli("evaluate", tmp_path / "data", "--split", "train", "--json", "--draws", 20))
    assert scores["accuracy"]["value"] > 0.93
    assert len(cli("predict", tmp_path / "data", "--split", "val", "--out", "-").splitlines()) == 20
    assert "the shipped model is for" in refusal("evaluate", shapes_folder, "--split", "val")
    image.save(tmp_path / "scene.png")
    script = "import sys; from cbns.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    ask = [sys.executable, "-c", script, "ask", tmp_path / "scene.png", "How many cubes?"]
    printed = subprocess.run(ask, capture_output=True, text=True, check=True).stdout.split()
    assert printed[:2] == ["answer", "2"]
    assert not {"scipy", "sklearn", "pandas", "torchvision", "matplotlib", "sympy", "spellchecker"} & set(
        printed
    )


def test_the_writer_has_well_typed_programs_for_every_operation():
    writer = EverydayWriter(np.random.default_rng(0))
    programs = [cbns.CLEVR_PLUS.program(writer.question().tokens) for _ in range(1500)]
    assert all(program.well_typed for program in programs)
    assert {token.operation for program in programs for token in program} == {
        *cbns.CLEVR.operations,
        *EVERYDAY,
    }


@pytest.mark.slow
def test_it_reads_real_images_and_real_peoples_questions(model, real_data):
    val = cbns.load(real_data / "clevr")["val"]
    assert (
        model.predict(val[[question.image in val.images for question in val]], draws=20)
        .to_frame()["correct"]
        .mean()
        > 0.99
    )
    humans = cbns.load(real_data / "clevr", questions=real_data / "clevr-humans/CLEVR-Humans-val.json")["val"]
    assert model.evaluate(humans, gold_scenes=True, draws=20).accuracy.value > 0.7
