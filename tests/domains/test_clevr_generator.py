import json
import math
from collections import Counter, defaultdict

import interpreter
import numpy as np
import pytest
import torch

import cbns
from cbns.domains.clevr import renderer
from cbns.domains.clevr.renderer import Arrangement, Camera, Solid

CAMERA = Camera((7.48, -6.51, 5.34))


def solid(shape, x=0, y=0, size="large", color="red", rotation=0):
    return Solid(size, color, "rubber", shape, x, y, rotation)


@pytest.mark.parametrize(
    ("shape", "rotation", "beside", "front"),
    [
        ("sphere", 0, 0.42, 0.56),
        ("cylinder", 0, 0.42, 0.56),
        ("cube", 0, 0.42, 0.7),
        ("cube", 45, 0.42, 0.7 * math.sqrt(2) - 0.42),
    ],
)
def test_a_ray_meets_a_solid_where_geometry_says(shape, rotation, beside, front):
    origins = torch.tensor([[5, beside, 0.7], [5, 1, 0.7], [5, beside, 1.5], [-5, beside, 0.7], [0, 0, 5]])
    rays = torch.tensor([[-1.0, 0, 0]] * 4 + [[0, 0, -1]])
    hits = renderer.cast([solid("cube", x=-3, size="small"), solid(shape, rotation=rotation)], origins, rays)
    assert hits.solid.tolist() == [1, -1, -1, -1, 1]
    assert hits.points[[0, 4]].flatten().tolist() == pytest.approx([front, beside, 0.7, 0, 0, 1.4], abs=1e-4)


def test_a_solid_is_drawn_where_its_scene_says_and_hides_what_is_behind_it():
    scene = Arrangement(CAMERA, (solid("cube", 1, 2, color="blue"), solid("sphere", -2, -2, color="red")))
    pixels = renderer.render(scene).float()
    for thing, channel in zip(scene.record()["objects"], (2, 0), strict=True):
        colored = (pixels[channel] > pixels[1] + 15).nonzero().float().mean(0).flip(0) + 0.5
        assert colored.tolist() == pytest.approx(thing["pixel_coords"][:2], abs=3)
    hidden = Arrangement(CAMERA, (solid("cube", rotation=49), solid("sphere", -1, 0.87, "small")))
    assert renderer.visible_shares(hidden).tolist() == [1, 0]


def test_the_camera_sees_published_scenes_as_clevrs_does(real_data):
    scenes = json.loads((real_data / "clevr/scenes/CLEVR_train_scenes.json").read_text())["scenes"][:50]
    things = [thing for scene in scenes for thing in scene["objects"]]
    errors = np.array([CAMERA.pixel(thing["3d_coords"]) for thing in things]) - [
        t["pixel_coords"] for t in things
    ]
    assert np.abs(errors.mean(0)).max() < 1  # each scene's camera is jittered about this one


def test_what_is_written_is_what_was_generated_and_its_answers_are_right(tmp_path, cli):
    cli("generate", "CLEVR", "--out", tmp_path, "--images", 2, "--seed", 3)
    written, made = cbns.load(tmp_path), cbns.generate("clevr", images=2, seed=3)
    assert {name: len(split) for name, split in written.items()} == {"train": 20, "val": 10, "test": 10}
    read, generated = written["train"], made["train"]
    assert [(q.text, q.answer, q.program) for q in read] == [(q.text, q.answer, q.program) for q in generated]
    assert torch.equal(read.picture(read[0].image).pixels, generated.picture(read[0].image).pixels)
    scenes = json.loads((tmp_path / "scenes/CLEVR_train_scenes.json").read_text())["scenes"]
    for question in read:
        [scene] = (scene for scene in scenes if scene["image_filename"] == question.image)
        related = {name: list(map(set, table)) for name, table in scene["relationships"].items()}
        *_, result = interpreter.run([token.text for token in question.program], scene["objects"], related)
        assert question.answer == (("no", "yes")[result] if isinstance(result, bool) else str(result))


def test_every_operation_is_asked_and_answers_are_balanced():
    train, answers = cbns.generate("clevr", images=40)["train"], defaultdict(Counter)
    assert {token for question in train for token in question.program} == set(cbns.CLEVR.tokens)
    for question in train:
        answers[question.program[-1].output][question.answer] += 1
    assert 0.45 < answers["boolean"]["yes"] / answers["boolean"].total() < 0.55
    assert max(answers["integer"].values()) < 0.25 * answers["integer"].total()


def test_each_shift_changes_only_the_held_out_splits():
    def scenes(shift):
        data = cbns.generate("clevr", images=9, shift=shift)
        return [list(data[name].images.arrangements.values()) for name in ("train", "val")]

    seen, unseen = (
        {(s.color, s.shape) for scene in split for s in scene.solids} for split in scenes("pairs")
    )
    assert {shape for _, shape in seen & unseen} <= {"sphere"} < {shape for _, shape in unseen}
    usual, crowded = ([len(scene.solids) for scene in split] for split in scenes("Objects"))
    assert max(usual) <= 10 < min(crowded)
    usual, hidden = (
        [renderer.visible_shares(scene).min() for scene in split] for split in scenes("occlusion")
    )
    assert 0.1 <= min(hidden) <= max(hidden) <= 0.4 <= min(usual)
    with pytest.raises(cbns.InputError, match="only for clevr"):
        cbns.generate("shapes", shift="pairs")
