import numpy as np
import pytest
import torch

from cbns import CLEVR
from cbns.domains.augment.images import Occluder, random_crops
from cbns.domains.data.batch import Objects
from cbns.domains.data.usable import UsableImages

CHANNEL = {
    CLEVR.attributes["color"].index(name): channel for channel, name in enumerate(("red", "green", "blue"))
}


@pytest.fixture
def images(clevr):
    return UsableImages(clevr["train"])


def test_labels_follow_crops_and_mirrors(images):
    scenes = images.labels()
    whole = Objects.of(CLEVR, list(scenes.values()))
    batch = random_crops([images.pixels(name) for name in scenes], whole, np.random.default_rng(0))
    assert set(batch.view[:, 0, 0].tolist()) == {-1, 1}
    torch.testing.assert_close(
        batch.objects.centres * batch.view[:, None, 0] + batch.view[:, None, 1], whole.centres
    )
    for image, slot in batch.objects.exists.nonzero().tolist():
        x, y = (batch.objects.centres[image, slot] - 0.5).int().tolist()
        assert batch.images[image, :, y, x].argmax() == CHANNEL[int(whole.attributes[image, slot, 1])]


def test_pasted_objects_go_behind_and_are_labelled(images):
    scenes, rng, added = images.labels(), np.random.default_rng(0), 0
    occlude = Occluder(images.pixels, scenes)
    for name, scene in scenes.items():
        before = images.pixels(name).clone()
        pixels, labels = occlude(name, rng)
        changed = (pixels != before).any(0)
        assert torch.equal(images.pixels(name), before)
        assert not changed[occlude.covered[name]].any()
        assert torch.equal(labels.attributes[:2], scene.attributes) and not labels.relations[:, 2:].any()
        for color in labels.attributes[2:, 1].tolist():
            assert (pixels[:, changed].argmax(0) == CHANNEL[color]).sum() > 100
            added += 1
    assert added > len(scenes) / 2
