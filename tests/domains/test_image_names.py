import pytest
import toys
from PIL import Image

import cbns
from cbns import CLEVR

COMPOSED, DECOMPOSED = "caf\u00e9", "cafe\u0301"


@pytest.mark.parametrize("questions", ["questions.csv", "CLEVR_questions.json"])
@pytest.mark.parametrize(
    ("files", "asked", "reported"),
    [
        (["a/1.bmp", "a/1.png"], {"a\\1.bmp": 0, "./a//1.png": 1, "A\\1.BMP": 0, "a/1": None}, None),
        ([f"{DECOMPOSED}.bmp", f"{DECOMPOSED}.png"], {f"{COMPOSED}.bmp": 0, f"{COMPOSED}.png": 1}, None),
        (["scene.1.png", "scene.2.png"], {"scene.2": 1, "scene.1": 0, "scene.3": None}, "scene.2.png for"),
        (["scene.png"], {"scene.1": None, "scene.2": None}, None),
        (["2.png"], {"day2/2.png": 0}, "2.png for day2/2.png"),
        (["2.png"], {"day1/2.png": None, "day2/2.png": None}, None),
        (["2.png"], {"2.png": 0, "2.jpg": None}, None),
        (["2.png", "old/2.png"], {"2.jpg": 0}, "2.png for 2.jpg"),
        (["day1/2.png", "day2/2.png"], {"2.png": None, "day3/2.png": None}, None),
    ],
)
def test_a_name_gives_its_image_or_a_reported_one_or_none(
    tmp_path, caplog, questions, files, asked, reported
):
    for shade, name in enumerate(files):
        (path := tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), shade).save(path)
    toys.write(tmp_path / questions, [{"image": name, "question": "Any?"} for name in asked])
    split = cbns.load(tmp_path, domain=CLEVR)["train"]
    shades = [int(split.picture(q.image).pixels.max()) if q.image in split.images else None for q in split]
    assert shades == list(asked.values())
    assert [reported in message for message in caplog.messages] == [True] * bool(reported)


def test_an_image_never_gets_the_scene_of_another_file(tmp_path):
    toys.write(tmp_path / "CLEVR_questions.json", [{"image": "toys.bmp", "question": "Any?"}])
    toys.write(tmp_path / "CLEVR_scenes.json", [toys.SCENE])
    Image.new("L", (2, 2)).save(tmp_path / "toys.bmp")
    assert "toys.bmp" in cbns.load(tmp_path)["train"].scenes
    Image.new("L", (2, 2)).save(tmp_path / "toys.png")
    assert "toys.bmp" not in cbns.load(tmp_path)["train"].scenes


def test_the_objects_of_two_images_are_never_joined(tmp_path):
    toys.write(tmp_path / "questions.csv", toys.asked(("Any?", None)))
    toys.write(tmp_path / "objects.csv", [*toys.OBJECTS[:2], toys.OBJECTS[2] | {"image": "toys.jpg"}])
    assert len(cbns.load(tmp_path, domain=CLEVR)["train"].scenes["toys.png"].attributes) == 2
