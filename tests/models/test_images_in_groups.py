from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import avg_pool2d, interpolate

import cbns
from cbns.domains.data.batch import Batch
from cbns.domains.data.images import GivenImages
from cbns.inference.predictive import novelty
from cbns.inference.predictive.batches import in_batches
from cbns.models.perception import slots


@torch.no_grad()
def test_slots_are_the_same_in_folded_groups_and_under_many_draws(monkeypatch):
    guide, split = cbns.CBNS.pretrained(device="cpu")._guides()[0], cbns.generate("clevr", images=3)["train"]
    images = torch.stack([split.picture(name).pixels for name in dict.fromkeys(q.image for q in split)])
    perception, weights = guide.model.perception, guide.sample("perception", 3)
    whole = perception.slots._found(Batch(images=images), views=True)
    monkeypatch.setattr(slots, "_PIXELS_AT_ONCE", 1)
    torch.testing.assert_close(perception.slots(Batch(images=images))[:3], whole[:3], atol=1e-3, rtol=1e-4)
    each = torch.stack([perception.read(whole, weight)[2] for weight in weights])
    torch.testing.assert_close(perception.read(whole, weights[:, None])[2], each, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [(8, 12), (9, 13)])
def test_images_shrink_as_torch_shrinks_them(size):
    images = torch.randint(256, (2, 4, *size), dtype=torch.uint8)
    halved = interpolate(images.float(), scale_factor=0.5, mode="bilinear")
    assert torch.equal(slots._halved(images.float()), halved)
    assert torch.equal(novelty._cells(images[:, :3]), avg_pool2d(images[:, :3].float(), 4, ceil_mode=True))


@pytest.mark.parametrize("shuffled", [False, True])
def test_several_threads_decode_the_same_batches_and_faults(shapes, monkeypatch, shuffled):
    val, rng = shapes["val"], np.random.default_rng(0)
    sources = {str(number): val.picture(question.image).pixels for number, question in enumerate(val[:40])}
    sources["7"] = np.full((30, 30, 3), -1)
    names = rng.integers(42, size=120) if shuffled else np.arange(120) * 42 // 120
    questions = [replace(val[0], image=str(name)) for name in names]
    split = replace(val, questions=questions, images=GivenImages(sources))

    def seen(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        return [
            (b.questions, list(b.pictures), b.fingerprints, b.faults) for b in in_batches(split, False, 5)
        ]

    assert seen(1) == seen(3)
    assert {name for *_, faults in seen(3) for name in faults} == {"7", "40", "41"}
