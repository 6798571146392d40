"""p(frame | image): how much of a scene an image shows, so that perception can see it at its usual scale.

An image is either the whole scene, perhaps stretched, or keeps its proportions at some scale, as a crop or a
padded copy does. Its frame is its width and height in the scene's pixels, and the place of its middle.
"""

from collections.abc import Callable
from functools import partial

import pyro
import pyro.distributions as dist
import torch
from jaxtyping import Float, UInt8
from pyro import poutine
from torch import Tensor, nn
from torch.nn.functional import interpolate

from cbns.domains.data.batch import Batch
from cbns.domains.data.images import with_outlines
from cbns.executors.domain import Domain
from cbns.models.parameters import module
from cbns.models.perception.slots import FEATURES, Frames, GlimpseNetwork, Slots
from cbns.models.perception.trunks import small_trunk

THUMBNAIL = 128  # pixels each way
_REACH, _SCALES, _KNOTS = 0.9, 37, 19  # of a side's logarithm; the candidates, and the network's scores
_PRECISION, _NEAR_ENOUGH = 0.03, 0.15  # in that logarithm: of a candidate, and what perception can bear
_IMAGES_AT_ONCE = 4  # as floats, since fresh memory for all of them takes longer than the work
_SHIFT_SCALE = 0.05  # of the scene's sides


class Framing(nn.Module):
    whole: Float[Tensor, "2"]

    def __init__(self, domain: Domain) -> None:
        super().__init__()
        self.register_buffer("whole", torch.tensor(domain.layout.image_size).float(), persistent=False)
        self.summary = GlimpseNetwork(small_trunk(first_stride=2, blocks=1), THUMBNAIL)
        self.output = nn.Linear(FEATURES, 2 * _KNOTS + 3)
        self.not_resized = nn.Parameter(torch.tensor(2.0))  # the log odds for the image's own size

    def forward(
        self, images: UInt8[Tensor, "images 3 height width"], sizes: Float[Tensor, "images 2"]
    ) -> tuple[Float[Tensor, "images candidates 2"], Float[Tensor, "images candidates"], Tensor]:
        """Candidates for the logarithm of each side over the scene's, with their logits, and the shift."""
        shrunk = partial(interpolate, size=(THUMBNAIL, THUMBNAIL), mode="bilinear", antialias=True)
        small = torch.cat([shrunk(some.float()) for some in images.split(_IMAGES_AT_ONCE)])
        knots, whole, shift = self.output(self.summary(with_outlines(small.to(torch.uint8)))).split(
            [2 * _KNOTS, 1, 2], -1
        )
        own = (sizes / self.whole).log()[:, None]
        scales = torch.linspace(-_REACH, _REACH, _SCALES, device=own.device)[:, None]
        candidates = torch.cat([0 * own, own, own - own.mean(-1, keepdim=True) + scales], 1)
        places = (candidates / _REACH + 1) / 2 * (_KNOTS - 1)
        weights = (1 - (places[..., None] - torch.arange(_KNOTS, device=own.device)).abs()).clamp(min=0)
        logits = (weights * knots.view(-1, 1, 2, _KNOTS)).sum((-2, -1))
        logits = torch.cat([logits[:, :1] + whole, logits[:, 1:2] + self.not_resized, logits[:, 2:]], 1)
        return candidates, logits.masked_fill(candidates.abs().amax(-1) > _REACH, -1e4), shift

    def observe(self, batch: Batch) -> None:
        """The Pyro model of labelled frames, which are the batch's `view`."""
        assert batch.view is not None
        candidates, logits, shift = module("framing", self)(batch.images, batch.sizes)
        sides = dist.MixtureSameFamily(
            dist.Categorical(logits=logits), dist.Normal(candidates, _PRECISION).to_event(1)
        )
        share = (batch.total_images or batch.scenes) / batch.scenes  # of several processes, each has some
        with pyro.plate("frames", batch.scenes), poutine.scale(scale=share):
            pyro.sample("frame.sides", sides, obs=batch.view[:, 0].log())
            pyro.sample("frame.shift", dist.Laplace(shift, _SHIFT_SCALE).to_event(1), obs=batch.view[:, 1])

    def slots(self, look: Callable[[Batch], Slots], batch: Batch) -> Slots:
        """`look` meets each image in its likeliest frame."""
        assert batch.images is not None
        with torch.no_grad():
            candidates, logits, shift = self(batch.images, batch.sizes)
        apart = (candidates[:, :, None] - candidates[:, None]).abs().amax(-1)
        chances, each = logits.softmax(-1)[:, None], torch.arange(batch.scenes, device=apart.device)
        best = (chances * (1 - apart / _NEAR_ENOUGH).clamp(min=0)).sum(-1).argmax(-1)
        sides = (candidates[each, best].exp() * self.whole).round()
        doubt = (chances[:, 0] * (apart[each, best] > _NEAR_ENOUGH)).sum(-1)
        # A frame can move only as far as it is larger or smaller than the scene.
        room = (sides - self.whole).abs() / 2
        frames = Frames(self.whole / 2, sides / self.whole, (shift * self.whole).clamp(-room, room), doubt)
        distinct, kind = sides.unique(dim=0, return_inverse=True)
        found = []
        for number, size in enumerate(distinct):
            images = batch.images[kind == number]
            if not torch.equal(size, self.whole):
                images = interpolate(
                    images.float(), size.flip(0).long().tolist(), mode="bicubic", antialias=True
                )
            found.append(look(Batch(images=images.clamp(0, 255).to(torch.uint8)))[:3])
        place = kind.argsort(stable=True).argsort()
        features, log_odds, anchors = (torch.cat(column)[place] for column in zip(*found, strict=True))
        return Slots(features, log_odds, anchors / frames.scale[:, None], frames=frames)
