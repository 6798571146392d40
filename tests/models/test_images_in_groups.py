import pytest
import torch
from torch.nn.functional import avg_pool2d, interpolate

import cbns
from cbns.domains.data.batch import Batch
from cbns.inference.predictive import novelty
from cbns.inference.predictive.batches import in_batches, read_ahead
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


def test_reading_ahead_gives_the_same_batches_and_errors(shapes, monkeypatch):
    def batches():
        yield from in_batches(shapes["val"][:20], False, 6)
        raise OSError("unplugged")

    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    found = []
    with pytest.raises(OSError, match="unplugged"):
        for asked in read_ahead(batches()):
            found += asked.questions
    assert found == list(shapes["val"][:20])
