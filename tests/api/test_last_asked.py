"""What `ask` keeps must never show in an answer. A copy of a model keeps nothing, so it is the oracle."""

import copy
import os
import pickle
from pathlib import Path

import numpy as np
import pyro
import pytest
import torch
from PIL import ExifTags, Image
from pyro import poutine

import cbns
from cbns.domains.data import images
from cbns.domains.data.images import LastPicture, read_image
from cbns.guides.model_guides import RandomLayers
from cbns.models.cbns import CBNSModel

SCENE = Path(__file__).parents[2] / "docs" / "scene.png"
FIRST, SECOND = "How many cubes are there?", "What color is the leftmost thing?"


@pytest.fixture
def model():
    model = cbns.CBNS.pretrained(device="cpu")
    model.ask(SCENE, FIRST, draws=10)
    return model


def asked(model, image=SCENE, question=SECOND, **options):
    prediction = model.ask(image, question, **{"draws": 10} | options)
    return prediction.to_dict(), prediction.draws.tolist()


def test_a_second_question_decodes_sees_and_draws_nothing_again(model, monkeypatch):
    expected = asked(copy.copy(model))
    for owner, name in ((images, "_picture"), (CBNSModel, "features"), (CBNSModel, "_scene")):
        monkeypatch.setattr(owner, name, None)
    monkeypatch.setattr(RandomLayers, "sample", None)
    assert asked(model) == expected


@pytest.mark.parametrize("options", [{"seed": 1}, {"draws": 7}], ids=str)
def test_other_options_are_heeded(model, options):
    assert asked(model) != asked(model, **options) == asked(copy.copy(model), **options)


def test_another_image_is_seen_anew(model):
    pixels = np.array(Image.open(SCENE).convert("RGB"))
    before = asked(model, pixels)
    pixels[:] = pixels[:, ::-1].copy()
    assert before != asked(model, pixels) == asked(copy.copy(model), pixels)


def step(model):
    svi = pyro.infer.SVI(model.model, model.guide, pyro.optim.Adam({"lr": 0.01}), pyro.infer.Trace_ELBO())
    svi.step(model.batch(cbns.generate("clevr", images=2)["train"][:2]))


def load(model):
    state = model._networks.state_dict()
    model._networks.load_state_dict({n: 1.1 * one if "running_var" in n else one for n, one in state.items()})


def through_data(model):
    model._guides()[0].posterior("perception").loc.data.mul_(0.5)


@pytest.mark.parametrize("change", [step, load, through_data])
def test_changed_weights_are_heeded(model, change):
    before = asked(model)
    change(model)
    assert before != asked(model) == asked(copy.copy(model))


def test_a_new_fit_and_a_refit_are_heeded(shapes):
    train, question = shapes["train"][::256], "Is a red shape above a circle?"
    image, short = train.picture(train[0].image).pixels, {"parser_steps": 2, "perception_steps": 2}
    model = cbns.MLE(train.domain, guide="mean-field", prior="normal").fit(train, **short)
    before = asked(model, image, question)
    for new in (model.refit(train, steps=2), model.fit(train, seed=1, **short)):
        assert before != asked(new, image, question) == asked(copy.copy(new), image, question)


def test_a_handler_meets_every_site_and_leaves_nothing_behind(model):
    before, sites = asked(model), []
    for one in (model, copy.copy(model)):
        with poutine.trace() as seen:
            asked(one)
        sites.append([*seen.trace.nodes])
    assert sites[0] == sites[1] and "scene.color" in sites[0]
    with poutine.condition(data={"scene.exists": torch.zeros(model.domain.layout.slots)}):
        assert not model.ask(SCENE, FIRST, draws=10).objects
    assert asked(model) == before


def test_a_prediction_shares_nothing_with_the_next(model):
    before = copy.deepcopy(asked(model))
    spoiled = model.ask(SCENE, SECOND, draws=10)
    spoiled.draws[:] = 0
    for part in (spoiled.objects[0].attributes, spoiled.paper_scores.objects[0]):
        part.clear()
    assert asked(model) == before


def test_nothing_of_it_is_pickled(model):
    assert len(stored := pickle.dumps(model)) < len(pickle.dumps(copy.copy(model))) + 1000
    assert asked(pickle.loads(stored)) == asked(model)


def is_fresh(last, source, size=(4, 4)):
    kept, new = last(source, size), read_image(source, size)
    return torch.equal(kept.pixels, new.pixels) and kept.source_size == new.source_size


def test_a_file_is_known_by_its_content_and_not_by_its_time(tmp_path):
    last, file = LastPicture(), tmp_path / "image.bmp"
    for colour in ("red", "blue"):
        Image.new("RGB", (4, 4), colour).save(file)
        os.utime(file, (0, 0))
        assert is_fresh(last, file) and is_fresh(last, file, (2, 2)) and is_fresh(last, file)
    file.write_text("words")
    with pytest.raises(cbns.InputError, match=r"image\.bmp: not an image"):
        last(file, (4, 4))
    file.unlink()
    with pytest.raises(cbns.InputError, match=r"image\.bmp: No such file"):
        last(file, (4, 4))


def test_the_same_bytes_may_be_another_picture():
    last, pixels = LastPicture(), np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    views = [pixels, pixels.transpose(1, 0, 2), pixels[::-1], pixels.reshape(2, 8, 3), pixels.reshape(4, 12)]
    assert all(is_fresh(last, one) for one in [*views, torch.from_numpy(pixels).permute(2, 1, 0)])
    image = Image.fromarray(pixels[..., 0]).convert("P")
    for change in (
        lambda: None,
        lambda: image.putpalette([*range(255, -1, -1)] * 3),
        lambda: image.putpixel((0, 0), 9),
        lambda: image.getexif().update({ExifTags.Base.Orientation: 6}),
    ):
        change()
        assert is_fresh(last, image)
