"""The parts that the shipped model adds, in a fit of a few steps."""

import sys

import numpy as np
import pytest
import torch
from pyro import poutine

import cbns
from cbns.domains.augment.edits import reframed
from cbns.domains.data import stand_ins
from cbns.domains.data.batch import Batch
from cbns.domains.data.vocabulary import Vocabulary
from cbns.models.perception.framing import Framing
from cbns.models.perception.slots import Slots

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PARTS = dict.fromkeys(["corpus", "checking", "readings", "unknown_objects", "framing"], True)


@pytest.mark.slow
def test_one_fit_trains_them_all_and_the_run_gives_the_same_answers(tmp_path, monkeypatch):
    monkeypatch.setattr(stand_ins, "_CANDIDATES", 1500)
    train = cbns.generate("clevr-wide", images=4)["train"]
    model = cbns.CBNS(
        train.domain,
        parts=PARTS,
        guide={"parser": "mixture:components=2", "perception": "point"},
        encoder=ENCODER,
    )
    model.fit(train, parser_steps=4, perception_steps=2, out=tmp_path)
    assert {"checker", "framing"} <= model._state.stages.keys()
    assert model._guides()[0].model.checker is model._guides()[1].model.checker
    loaded = cbns.CBNS.load(tmp_path)
    assert (
        loaded._guides()[0].model.vocabulary.stand_ins == model._guides()[0].model.vocabulary.stand_ins != {}
    )
    first, again = ([one.to_dict() for one in m.predict(train[:5], draws=6)] for m in (model, loaded))
    assert first == again
    sites = poutine.trace(loaded.predict).get_trace(train[:2], draws=4).nodes
    assert {"salience", "unknown", "unknown_as"} <= sites.keys()


@pytest.mark.slow
def test_an_encoder_gives_a_synonym_its_stand_in_and_a_foreign_noun_none(monkeypatch):
    monkeypatch.setattr(stand_ins, "common_words", lambda count: ["gigantic", "puppy", "sofa", "invisible"])
    found = stand_ins.stand_ins(
        stand_ins.load_encoder(ENCODER), Vocabulary(["huge", "cube", "visible"]), ["dog"]
    )
    assert {word: one.word for word, one in found.items()} == {"gigantic": "huge"}


def test_without_transformers_an_encoder_is_refused_before_any_training(monkeypatch, shapes):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(cbns.InputError, match=r"pip install 'cbns\[words\]'"):
        cbns.CBNS(shapes.domain, encoder=ENCODER).fit(shapes["train"])


@pytest.mark.parametrize(("method", "domain"), [(cbns.CBNS, cbns.SHAPES), (cbns.CBNSCL, cbns.CLEVR)])
def test_the_parts_for_images_say_what_they_need(method, domain):
    with pytest.raises(cbns.InputError, match="need a free layout"):
        method(domain, parts={"framing": True})


def test_each_image_is_looked_at_in_its_own_frame_and_keeps_its_place():
    framing = Framing(cbns.CLEVR).eval()
    framing.not_resized.data.fill_(50)
    sizes = torch.tensor([[600.0, 320], [480, 320], [320, 300], [480, 320]])

    def look(batch):
        corner = torch.tensor(batch.images.shape[:1:-1]).float().expand(batch.scenes, 1, 2)
        return Slots(batch.images.float().mean((1, 2, 3))[:, None, None], corner[..., 0], corner)

    images = torch.arange(4, dtype=torch.uint8)[:, None, None, None].expand(4, 3, 320, 480) * 50
    slots = framing.slots(look, Batch(images=images, sizes=sizes))
    assert slots.features.flatten().tolist() == pytest.approx([0, 50, 100, 150], abs=1)
    assert slots.log_odds.flatten().tolist() == sizes[:, 0].tolist()
    torch.testing.assert_close(slots.anchors[:, 0], torch.tensor([480.0, 320]).expand(4, 2))
    torch.testing.assert_close(
        slots.undistorted(slots.anchors)[0][:, 0], (sizes + torch.tensor([480, 320])) / 2
    )


@pytest.mark.parametrize("seed", range(8))
def test_a_reframed_picture_says_where_the_scene_lies_in_it(seed):
    image = torch.zeros(3, 320, 480, dtype=torch.uint8)
    image[0, 110:210, 170:310], image[1, 159:161, 239:241] = 7, 201
    picture, _, shift = reframed(image, np.random.default_rng(seed))
    places = np.argwhere((np.array(picture) == (7, 201, 0)).all(-1))[:, ::-1] + 0.5
    expected = np.divide(picture.size, 2) - shift
    inside = ((expected > 1) & (expected < np.subtract(picture.size, 1))).all()
    assert np.allclose(places.mean(0), expected) if inside else len(places) < 4
