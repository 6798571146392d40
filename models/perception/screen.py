"""From a detector's proposals to slots: which proposals are worth a look, and how each lies among the others.

A detector that does not know the classes gets a linear classifier of its features. That is fitted in folds,
each without some of the images, so that the random layer can learn from scores as fallible as a new image's.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from jaxtyping import Bool, Float, Int
from PIL import ImageColor
from torch import Tensor, nn
from torch.nn.functional import pad

from cbns.domains.boxes.geometry import middles, overlaps, sides
from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import UNLABELLED, SceneLabels
from cbns.executors.domain import Domain
from cbns.models.parameters import module
from cbns.models.perception.detectors import within
from cbns.models.perception.proposals import Proposals, Proposer
from cbns.models.perception.slots import EMPTY

FOLDS = 5
CONTEXT = 20  # features of a slot, before those of its colours
# Overlaps: with a label, with one that no proposal fits better, and of a detector's duplicates.
_FOUND, _LOOSELY, _SAME = 0.5, 0.3, 0.7
_WEIGHT_SCALE = 0.04
_MISSED_SHARE = 6  # one slot in so many is for an object that has no proposal
_SWATCH_SCALE, _FAINT = 0.12, 0.03  # in `_perceptual` units; the share of a box that any colour is given
_SMALL = 1e-4


class BoxSlots(NamedTuple):
    """The first slots are proposals. The others are for missed objects, for which each class has a row."""

    features: Float[Tensor, "images rows features"]  # of the proposals, and then of the classes
    log_odds: Float[Tensor, "images rows"]  # of an object; for a class, the logarithm of its expected number
    classes: Float[Tensor, "images proposals classes"]  # log probabilities, given an object
    looks: Float[Tensor, "images rows values"]  # the log share of each later attribute's swatches
    boxes: Float[Tensor, "images proposals 4"]
    attributes: Int[Tensor, "images slots attributes"] | None = None  # labels; UNLABELLED in an empty slot
    centres: Float[Tensor, "images proposals 2"] | None = None  # of the labelled boxes
    known: Bool[Tensor, "images slots"] | None = None  # whether the labels say if it holds an object

    @classmethod
    def joined(cls, slots: Sequence["BoxSlots"]) -> "BoxSlots":
        columns = zip(*slots, strict=True)
        return cls(*(None if column[0] is None else torch.cat(column) for column in columns))  # type: ignore[arg-type]

    def to(self, device: torch.device) -> "BoxSlots":
        return BoxSlots(*(None if field is None else field.to(device) for field in self))  # type: ignore[arg-type]


def proposal_slots(domain: Domain) -> int:
    return domain.layout.slots - max(domain.layout.slots // _MISSED_SHARE, 1)


class Screen(nn.Module):
    swatches: Float[Tensor, "swatches 3"]
    value_of: Float[Tensor, "swatches values"]

    def __init__(self, domain: Domain, proposer: Proposer, features: int) -> None:
        super().__init__()
        self.domain, self.proposer, self.held_out = domain, proposer, False
        classes, later = len(domain.classes), domain.values[len(domain.classes) :]
        # The first column is for any object, and each other for one class.
        self.weight = nn.Parameter(torch.zeros(features, FOLDS, 1 + classes)) if features else None
        self.bias = nn.Parameter(torch.zeros(FOLDS, 1 + classes)) if features else None
        # How far the detector's own scores count.
        self.trust = nn.Parameter(torch.full((FOLDS, 1), 0.5)) if features else None
        pairs = [(value, swatch) for value in later for swatch in domain.swatches.get(value, ())]
        colours = torch.tensor([ImageColor.getrgb(swatch) for _, swatch in pairs]).view(-1, 3)
        value_of = torch.tensor([[value == one for one in later] for value, _ in pairs]).view(
            len(pairs), len(later)
        )
        self.register_buffer("swatches", _perceptual(colours), persistent=False)
        self.register_buffer("value_of", value_of.float(), persistent=False)

    @property
    def features(self) -> int:
        return CONTEXT + 2 * self.value_of.shape[1]

    @contextmanager
    def cross_validated(self) -> Iterator[None]:
        """Each image meets only the fold that has not learned from it."""
        self.held_out = True
        try:
            yield
        finally:
            self.held_out = False

    def forward(self, found: Proposals) -> Float[Tensor, "folds proposals classes"]:
        """The log odds of each class against no object."""
        if self.weight is None or self.trust is None:
            return found.log_odds.expand(FOLDS, -1, -1)
        scores = (found.features.float() @ self.weight.flatten(1)).unflatten(-1, (FOLDS, -1)) + self.bias
        return (scores[..., :1] + scores[..., 1:] + self.trust * found.log_odds[:, None]).transpose(0, 1)

    def observe(self, batch: Batch) -> None:
        """The Pyro model of the folds' weights. The batch's `features` are proposals with their labels."""
        screen, share = module("screen", self), (batch.total_images or batch.scenes) / batch.scenes
        assert screen.weight is not None
        pyro.factor("screen.prior", dist.Normal(0, _WEIGHT_SCALE).log_prob(screen.weight).sum() / FOLDS)
        for number, (found, labels) in enumerate(batch.features):
            found, labels = found.to(screen.weight.device), labels.to(screen.weight.device)
            learns = torch.arange(FOLDS, device=labels.device) != found.lot % FOLDS
            kinds = dist.Categorical(logits=pad(screen(found), (1, 0)))
            log_probs = kinds.log_prob(labels.clamp(min=0)) * (learns[:, None] & (labels != UNLABELLED))
            pyro.factor(f"screen.image_{number}", share * log_probs.sum() / FOLDS)

    @torch.no_grad()
    def slots(self, batch: Batch) -> BoxSlots:
        if batch.features is not None:
            return batch.features
        assert batch.images is not None and batch.sizes is not None
        slots = []
        for row, (pixels, size) in enumerate(zip(batch.images, batch.sizes.tolist(), strict=True)):
            slots.append(self.of_image(self.proposer(pixels, size)))
            if batch.objects is not None and batch.boxes is not None:
                present = batch.objects.exists[row]
                slots[-1] = self.labelled(
                    slots[-1], batch.objects.attributes[row, present], batch.boxes[row, present]
                )
        return BoxSlots.joined(slots)

    @torch.no_grad()
    def of_image(self, found: Proposals) -> BoxSlots:
        from torchvision.ops import batched_nms  # slow to import

        found, room = found.to(self.swatches.device), proposal_slots(self.domain)
        log_odds = self(found)[found.lot % FOLDS] if self.held_out else self(found).mean(0)
        chances, score = pad(log_odds, (1, 0)).softmax(-1)[:, 1:], log_odds.logsumexp(-1)
        # The folds learn to accept every proposal that overlaps an object enough, and so make duplicates.
        distinct = batched_nms(
            found.boxes, score, log_odds.argmax(-1), _SAME if self.weight is None else _FOUND
        )
        kept, spare = distinct[:room], max(room - len(distinct), 0)
        boxes, classes = found.boxes[kept], log_odds[kept].log_softmax(-1)
        inside, around = self._colours(found.thumbnail, boxes)
        of_boxes = torch.cat([_context(boxes, score[kept], classes.exp()), inside, around], -1)
        expected, left_out = chances[distinct].sum(0), chances[distinct[room:]].sum(0)
        of_classes = _class_context(expected, left_out, chances)
        features = [
            pad(of_boxes, (0, 0, 0, spare)),
            pad(of_classes, (0, self.features - of_classes.shape[1])),
        ]
        looks = (inside + _FAINT).log() * self.value_of.any(0)
        fields = (
            torch.cat(features),
            torch.cat([pad(score[kept], (0, spare), value=EMPTY), (left_out + expected / 10 + _SMALL).log()]),
            pad(classes, (0, 0, 0, spare), value=-np.log(classes.shape[1])),
            pad(looks, (0, 0, 0, spare + len(expected))),
            pad(boxes, (0, 0, 0, spare)),
        )
        return BoxSlots(*(field[None] for field in fields))

    def labelled(
        self,
        slots: BoxSlots,
        attributes: Int[Tensor, "objects attributes"],
        boxes: Float[Tensor, "objects 4"],
        crowds: Collection[int] = (),
    ) -> BoxSlots:
        """Of one image. A labelled object takes the slot that most likely shows it, or else was missed."""
        from scipy.optimize import linear_sum_assignment  # slow to import

        attributes, boxes, room = (
            attributes.to(slots.boxes.device),
            boxes.to(slots.boxes),
            slots.boxes.shape[1],
        )
        overlap = overlaps(boxes, slots.boxes[0])[1]
        chance = slots.log_odds[0, :room].sigmoid() * slots.classes[0].exp().T[attributes[:, 0]]
        merit = (chance + _SMALL) * overlap * (overlap >= _LOOSELY)
        label, slot = (
            merit.new_tensor(one).long() for one in linear_sum_assignment(merit.cpu(), maximize=True)
        )
        label, slot = label[real := merit[label, slot] > 0], slot[real]
        labels = attributes.new_full((self.domain.layout.slots, attributes.shape[1]), UNLABELLED)
        missed = attributes[~torch.isin(torch.arange(len(boxes), device=label.device), label)][
            : len(labels) - room
        ]
        labels[slot], labels[room : room + len(missed)] = attributes[label], missed
        centres = middles(slots.boxes[0]).index_put((slot,), middles(boxes[label]))
        in_crowd = torch.isin(slots.classes[0].argmax(-1), labels.new_tensor([*crowds]))
        known = pad(~in_crowd, (0, len(labels) - room), value=not crowds)
        return slots._replace(attributes=labels[None], centres=centres[None], known=known[None])

    def _colours(self, thumbnail: Tensor, boxes: Float[Tensor, "boxes 4"]) -> tuple[Tensor, Tensor]:
        """Each value's share of the pixels in each box, and in one twice as wide and as high."""
        if not len(self.swatches):
            return (boxes.new_zeros(len(boxes), self.value_of.shape[1]),) * 2
        distance = torch.cdist(_perceptual(thumbnail.flatten(1).T), self.swatches)
        shares = (-0.5 * (distance / _SWATCH_SCALE) ** 2).softmax(-1) @ self.value_of
        side, wider = thumbnail.shape[-1], 2 * boxes - middles(boxes).repeat(1, 2)
        inside, around = (
            (within(top, bottom, side) @ shares.view(side, -1)).view(len(boxes), side, -1).mT
            @ within(left, right, side)[..., None]
            for left, top, right, bottom in (boxes.T, wider.T)
        )
        return inside[..., 0], around[..., 0]


def proposal_labels(found: Proposals, scene: SceneLabels) -> Int[Tensor, "proposals"]:
    """0 for no object, and else 1 more than the class. Each object labels at least its best proposal.

    Beside a crowd, a proposal that fits no box is unlabelled.
    """
    assert scene.boxes is not None
    overlap = pad(overlaps(found.boxes, scene.boxes)[1], (1, 0))
    enough = overlap.amax(0).clamp(_LOOSELY, _FOUND)
    labels = pad(scene.attributes[:, 0] + 1, (1, 0), value=UNLABELLED if scene.crowds else 0)
    return labels[(overlap * (overlap >= enough)).argmax(-1)]


def _context(
    boxes: Float[Tensor, "boxes 4"], score: Float[Tensor, "boxes"], classes: Float[Tensor, "boxes classes"]
) -> Float[Tensor, "boxes features"]:
    """What tells an object from a duplicate, a part or a speck. The boxes come with the best first."""
    chance, area, size = score.sigmoid(), sides(boxes).prod(-1), sides(boxes).prod(-1).log()
    (shared, overlap), alike = overlaps(boxes, boxes), classes @ classes.T * chance
    better: Bool[Tensor, "boxes boxes"] = torch.ones_like(shared, dtype=torch.bool).tril(-1)
    others = alike * (better | better.T)
    columns = [
        score.clamp(-8, 8) / 4,
        chance,
        classes.amax(-1),
        size / 4 + 1,
        sides(boxes).log().diff()[:, 0].abs(),
        2 * (overlap * alike * better).amax(-1),
        2 * (overlap * chance * better).amax(-1),
        (shared / area[:, None] * alike * better).amax(-1),  # it lies within a better one
        (shared / area * others).sum(-1).log1p(),  # it holds others
        (overlap * others).sum(-1).log1p(),
        ((size - size[:, None]).clamp(min=0) * alike).amax(-1) / 2,  # one of its class is larger
        ((size - size[:, None]).clamp(min=0) * chance).amax(-1) / 4,
        (alike * better).sum(-1).log1p() / 2,
        others.sum(-1).log1p() / 2,
        others.amax(-1),
        chance.sum().log1p().expand_as(chance) / 3,
        2 * (middles(boxes) - 0.5).norm(dim=-1),
        (-50 * torch.cat([boxes[:, :2], 1 - boxes[:, 2:]], -1).amin(-1)).exp(),  # it is cut off by the frame
        middles(boxes)[:, 1],
    ]
    return pad(torch.stack(columns, -1), (0, 1))


def _class_context(
    expected: Float[Tensor, "classes"],
    left_out: Float[Tensor, "classes"],
    chances: Float[Tensor, "boxes classes"],
) -> Float[Tensor, "classes features"]:
    """What tells how many of a class were missed. The last feature marks the row as a class's."""
    columns = [
        (expected + _SMALL).log() / 4,
        chances.amax(0),
        expected.log1p(),
        left_out.log1p(),
        (chances * (1 - chances)).sum(0).log1p(),
        expected.sum().log1p().expand_as(expected) / 3,
    ]
    return pad(pad(torch.stack(columns, -1), (0, CONTEXT - len(columns) - 1)), (0, 1), value=2)


def _perceptual(rgb: Tensor) -> Float[Tensor, "colours 3"]:
    """Lightness and two opponent colours. Shade weakens a hue, so that is taken against lightness."""
    red, green, blue = (rgb / 255).unbind(-1)
    lightness = (red + green + blue) / 3
    opponents = torch.stack([red - green, (red + green) / 2 - blue], -1) / (lightness[..., None] + 0.4)
    return torch.cat([lightness[..., None], opponents], -1)
