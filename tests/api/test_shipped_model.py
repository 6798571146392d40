import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps
from pyro import poutine
from sklearn.datasets import load_sample_image

import cbns
from cbns.domains.clevr.renderer import Arrangement, Camera, Solid, render
from cbns.domains.data.images import as_pillow
from cbns.domains.data.spelling import meant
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
    assert 0 < sum(path.stat().st_size for path in SHIPPED.iterdir()) <= 12_000_000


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
        "What color is the massive thing?": "blue",
        "How many objects are not the same color as the cylinder?": "2",
        "Is there more than one cube?": "yes",
        "Are there exactly three cubes?": "no",
        "How many more cubes than spheres are there?": "1",
        "How many cubes are not large and not red?": "1",
        "Is the number of cubes not equal to the number of spheres?": "yes",
        "Is the leftmost thing neither a cube nor a sphere?": "no",
        "Are only the cubes rubber?": "yes",
        "Are most of the objects small?": "yes",
        "How many red, green or blue things are there?": "4",
        "What shape is the second object from the left?": "sphere",
        "Which size is the least common?": "large",
        "How many objects are in the right half of the picture?": "2",
        "What is the red objects' size?": "small",
        "There are no yellow things.": "yes",
        "Is there a red cube and is there a green sphere?": "no",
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
        "What color is the floor?": "no operation can express",
        "How many other objects have its color?": "no operation can express",
        "What color and shape is the leftmost object?": "no operation can express",
        "What colors are the cubes?": "does not fit",
        "Are there any pink things?": "does not know 'pink'",
        "Is there a \U0001f534 ball?": "does not know '\U0001f534'",
        "Is the number of cubes < the number of spheres?": "does not know '<'",
        "thanks": "no operation can express",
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


def test_a_caption_changes_no_answer(model, image):
    ImageDraw.Draw(image := image.copy()).text((20, 280), "Fig. 3", "red", font_size=28)
    assert model.ask(image, "How many small things are there?", draws=20).answer == "3"


@pytest.mark.parametrize(
    "edit",
    [
        lambda image: ImageOps.pad(image, (480, 420), color="black"),
        lambda image: ImageOps.pad(image, (336, 336), color=(114, 114, 114)),
        lambda image: ImageOps.expand(image, 30, "white"),
        lambda image: image.crop((50, 20, 430, 300)),
    ],
)
def test_an_edited_image_gives_the_same_answers(model, image, edit):
    for question, answer in {
        "How many small things are there?": "3",
        "What shape is the leftmost?": "cube",
    }.items():
        prediction = model.ask(edit(image), question, draws=20)
        assert (prediction.answer, prediction.abstain) == (answer, False), prediction


def test_centres_are_in_the_pixels_of_the_image_as_it_was_given(model, image):
    plain, padded = (
        sorted(thing.centre for thing in model.ask(one, "How many things are there?", draws=20).objects)
        for one in (image, ImageOps.expand(image, (100, 0, 0, 80)))
    )
    assert np.abs(np.subtract(padded, plain) - (100, 0)).max() < 6


def test_what_is_transparent_is_not_there(model, image):
    (erased := image.convert("RGBA")).putalpha(
        ImageOps.expand(Image.new("L", (300, 320), 255), (0, 0, 180, 0))
    )
    assert model.ask(erased, "How many cubes are there?", draws=20).answer == "1"


def test_an_unknown_object_is_marked_and_lowers_only_the_answers_that_depend_on_it(model, image):
    ImageDraw.Draw(drawn := image.copy()).regular_polygon((130, 250, 36), 5, fill=(240, 200, 40))
    count, other = (
        model.ask(drawn, text) for text in ("How many things are there?", "What color is the cylinder?")
    )
    assert count.abstain and "no known kind" in count.reason and count.confidence < 0.7
    assert [thing.attributes["shape"] for thing in count.objects].count("unknown") == 1
    assert (other.answer, other.abstain) == ("red", False) and other.confidence > count.confidence


def test_where_the_fits_two_it_gives_both_readings(model, image):
    differing, alike = (model.ask(image, f"What {name} is the cube?") for name in ("color", "size"))
    assert differing.probabilities == pytest.approx({"red": 0.5, "green": 0.5}, abs=0.12)
    assert not differing.abstain and 0.25 < differing.confidence < 0.62 < alike.confidence


def test_a_program_that_drops_a_word_loses_its_confidence_and_the_word_is_named(model, image):
    def read_as(program):
        given = {"program": model.domain.encode([program])}
        return poutine.condition(model.ask, given)(image, "How many cubes are not red?")

    whole, careless = map(
        read_as,
        [
            "scene.filter_shape[cube].exclude_color[red].count",
            "scene.filter_shape[cube].count",
        ],
    )
    assert whole.confidence > 0.95 > careless.confidence and not whole.abstain
    assert "does not explain 'not'" in careless.reason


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
    cli("generate", "clevr-wide", "--images", 12, "--out", tmp_path / "data")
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
